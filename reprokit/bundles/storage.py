"""A bundle as files: a manifest, the program, and each tensor once under its digest. See `docs/bundles.md`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from reprokit.bundles.bundle import Bundle, Feed, policy_record, without_widths
from reprokit.bundles.containers import Container, open_container, write_zip
from reprokit.bundles.names import FORMAT, MANIFEST, PROGRAM, README, README_OPENING, SUFFIX, TENSORS
from reprokit.bundles.policy import Policy, Tolerance
from reprokit.errors import FormatError, InputError
from reprokit.files import PathLike, replacing
from reprokit.formats import json_format
from reprokit.formats.document import check_format, describe_tensor, expect, expect_keys, from_document, tensor_header
from reprokit.ir.equality import structural_digest
from reprokit.ir.mapped_files import release_mapped_pages
from reprokit.ir.program import Program
from reprokit.ir.tensors import map_tensors, tensor_bytes, tensor_digest, tensor_from_bytes
from reprokit.ir.types import DType, tensor_type
from reprokit.runtimes.outcome import Digested, Outcome

VERSION = 2
"""Version 2 adds the policy's precision and options in a backend's name, so one reader serves both versions."""
_DIGEST = re.compile("[0-9a-f]{64}")
_FUNCTIONS = "functions.json"
_PLAIN_FIELDS = {"title": str, "notes": str, "tags": [str], "numerics": int}
_MAPPING_FIELDS = {"known_failures": str, "failures": str, "runtime_options": dict, "environment": str}
_README = f"""{README_OPENING}: a tensor program, its inputs, and the outputs that it should give.

    reprokit show BUNDLE                     what is in it
    reprokit replay BUNDLE                   run it, and compare bit for bit
    reprokit replay BUNDLE -b onnxruntime    run it on another runtime, and compare within a tolerance

BUNDLE is the zip file, or the folder that it was unzipped to. Replaying executes nothing that the bundle names.
Install reprokit from its repository. The package of that name on the public index is an unrelated one.
"""


def _manifest_digest(manifest: dict[str, Any]) -> str:
    return structural_digest(without_widths({key: value for key, value in manifest.items() if key != "digest"})).hex()


def _tensor_file(digest: Any) -> str:
    if not (isinstance(digest, str) and _DIGEST.fullmatch(digest)):
        raise FormatError(f"{digest!r} is not a tensor's digest.")
    return f"{TENSORS}/{digest}.bin"


def bundle_members(bundle: Bundle) -> dict[str, Any]:
    """The content of each file of a bundle, by its name."""
    if bundle.edited:
        raise InputError(
            f"The expected output {bundle.edited[0]!r} was changed after recording. "
            "Record it anew with replay --update."
        )
    members: dict[str, Any] = {README: _README.encode()}

    def store(array: np.ndarray) -> str:
        digest = tensor_digest(array).hex()
        members[_tensor_file(digest)] = tensor_bytes(array)
        return digest

    def tensor(value: Any) -> dict[str, Any]:
        if isinstance(value, Digested):
            return {
                "dtype": str(value.type.dtype),
                "shape": list(value.type.shape or ()),
                "digest": value.digest,
                "stored": False,
            }
        return describe_tensor(value) | {"digest": store(value), "stored": True}

    def outcome(own: Outcome) -> dict[str, Any]:
        return {
            "source": own.source,
            "exact": own.is_exact,
            "status": own.status,
            "message": own.message,
            "outputs": map_tensors(tensor, own.outputs),
        }

    spelling = replace(json_format.SPELLING, write_tensor=store)
    documents = {PROGRAM: bundle.program} | (
        {_FUNCTIONS: dict(sorted(bundle.functions.items()))} if bundle.functions else {}
    )
    members |= {name: b"".join(json_format.json_pieces(value, spelling)) for name, value in documents.items()}
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "digest": "",
        "identity": bundle.identity(),
        **{name: getattr(bundle, name) for name in _PLAIN_FIELDS},
        "seed": str(bundle.seed),
        "policy": policy_record(bundle.policy),
        **{name: getattr(bundle, name) for name in _MAPPING_FIELDS},
        "documents": {name: structural_digest(value).hex() for name, value in documents.items()},
        "feeds": [
            {
                "inputs": map_tensors(tensor, f.inputs),
                "expected": list(map(outcome, f.expected)),
                "observed": list(map(outcome, f.observed)),
            }
            for f in bundle.feeds
        ],
    }
    manifest["digest"] = _manifest_digest(manifest)
    return members | {MANIFEST: orjson.dumps(manifest, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)}


def require_bundle_name(path: PathLike) -> None:
    """A file is told to be a bundle by its last suffix."""
    if not os.fspath(path).lower().endswith(".zip"):
        raise InputError(f"{path}: a bundle's name must end in {SUFFIX}.")


def write_bundle(bundle: Bundle, path: PathLike) -> None:
    members = bundle_members(bundle)
    with replacing(path) as stream:
        write_zip(stream, members)


def read_manifest(container: Container) -> dict[str, Any]:
    manifest = json_format.parse_json(container.read(MANIFEST).tobytes())
    check_format(manifest, FORMAT, VERSION)
    others = ("format", "version", "identity", "seed", "policy", *_MAPPING_FIELDS, "documents", "feeds")
    expect_keys(manifest, "the manifest", (*_PLAIN_FIELDS, *others), ("digest",))
    if "digest" in manifest and manifest["digest"] != _manifest_digest(manifest):
        raise FormatError(
            "its manifest does not match its digest, so it is damaged or was edited. "
            'If you edited it on purpose, delete the "digest" entry.'
        )
    for name, kind in _PLAIN_FIELDS.items():
        expect(manifest[name], kind, repr(name))
    for name, kind in (*_MAPPING_FIELDS.items(), ("documents", str)):
        expect(list(expect(manifest[name], dict, repr(name)).values()), [kind], f"the values of {name!r}")
    return manifest


class TensorReader:
    """Reads a bundle's tensors, and holds each to its digest.

    With `may_map`, large ones are views of the file, and so are valid only while nothing writes to that.
    """

    def __init__(self, container: Container, may_map: bool = False) -> None:
        self.container, self._may_map = container, may_map
        self.arrays: dict[tuple[str, tuple[int, ...], str], np.ndarray] = {}
        """Those read so far, by dtype, shape and digest."""
        self.edited: list[str] = []
        # Each file is read once. A hostile manifest could otherwise fill the memory by listing it under many shapes.
        self._files: dict[str, np.ndarray] = {}

    def read(self, dtype: DType, shape: Sequence[int], digest: Any, expected_output: str | None = None) -> np.ndarray:
        """Only an `expected_output` may have been edited. Its name is then added to `edited`."""
        file = _tensor_file(digest)
        key = (dtype.name, tuple(shape), digest)
        if file not in self._files:
            self._files[file] = self.container.read(file, may_map=self._may_map)
        if key not in self.arrays:
            self.arrays[key] = tensor_from_bytes(dtype, shape, self._files[file])
        if tensor_digest(self.arrays[key]).hex() != digest:
            if expected_output is None:
                raise FormatError(f"it is damaged: {file} does not match its digest.")
            # This read checks the zip's checksum, which damage breaks and a deliberate edit does not.
            self.container.read(file)
            self.edited.append(expected_output)
        release_mapped_pages()
        return self.arrays[key]


class BundleReader:
    def __init__(self, tensors: TensorReader) -> None:
        self._tensors, self._container = tensors, tensors.container
        self._manifest = read_manifest(self._container)
        self._spelling = replace(json_format.SPELLING, read_tensor=tensors.read)

    def program(self) -> Program:
        return self._document(PROGRAM, Program)

    def bundle(self) -> Bundle:
        manifest, program = self._manifest, self.program()
        if not re.fullmatch(r"\d{1,19}", expect(manifest["seed"], str, "'seed'"), re.ASCII):
            raise FormatError("its seed is not a whole number.")
        return Bundle(
            program,
            [self._feed(record, program) for record in expect(manifest["feeds"], list, "'feeds'")],
            _policy(manifest["policy"]),
            int(manifest["seed"]),
            functions=self._document(_FUNCTIONS, dict) if _FUNCTIONS in manifest["documents"] else {},
            edited=self._tensors.edited,
            **{name: manifest[name] for name in (*_PLAIN_FIELDS, *_MAPPING_FIELDS)},
        )

    def _document(self, name: str, kind: type) -> Any:
        manifest, document = self._manifest, json_format.parse_json(self._container.read(name).tobytes())
        value = expect(from_document(document, self._spelling), kind, name)
        if "digest" in manifest and manifest["documents"].get(name) != structural_digest(value).hex():
            raise FormatError(
                f"its {name} is not the one that was recorded. "
                f'If you changed it on purpose, delete the "digest" entry of {MANIFEST}.'
            )
        return value

    def _values(self, records: Any, role: str) -> dict[str, Any]:
        def value(name: str, record: Any) -> Any:
            if record is None or isinstance(record, list):
                return record and [value(name, item) for item in record]
            dtype, shape = tensor_header(
                expect_keys(record, f"the tensor {name!r}", ("dtype", "shape", "digest", "stored"))
            )
            if expect(record["stored"], bool, "'stored'") or role != "expected":
                return self._tensors.read(dtype, shape, record["digest"], name if role == "expected" else None)
            return Digested(tensor_type(dtype, shape), expect(record["digest"], str, "a digest"))

        return {name: value(name, record) for name, record in expect(records, dict, role).items()}

    def _outcome(self, record: Any, role: str, program: Program) -> Outcome:
        expect_keys(record, "an outcome", ("source", "exact", "status", "message", "outputs"))
        source, status, message = expect(
            [record[key] for key in ("source", "status", "message")], [str], "an outcome's texts"
        )
        outcome = Outcome(
            source, status, self._values(record["outputs"], role), message, expect(record["exact"], bool, "'exact'")
        )
        names = set(outcome.outputs)
        is_complete = (
            names == set(program.output_names)
            if outcome.is_exact
            else bool(names) and names <= set(program.output_names)
        )
        if status not in ("ok", "error", "crash", "timeout") or (status == "ok" and not is_complete):
            raise FormatError(f"the outputs recorded from {source!r} are not those of its program.")
        return outcome

    def _feed(self, record: Any, program: Program) -> Feed:
        expect_keys(record, "a feed", ("inputs", "expected", "observed"))
        outcomes = (
            [self._outcome(own, role, program) for own in expect(record[role], list, repr(role))]
            for role in ("expected", "observed")
        )
        return Feed(self._values(record["inputs"], "inputs"), *outcomes)


def _policy(record: Any) -> Policy:
    def tolerance(own: Any) -> Tolerance:
        return Tolerance(**expect_keys(own, "a tolerance", (), ("rtol", "atol", "ulps")))

    expect_keys(record, "the policy", ("default", "outputs"), ("precision",))
    try:
        return Policy(
            tolerance(record["default"]),
            {name: tolerance(own) for name, own in expect(record["outputs"], dict, "'outputs'").items()},
            record.get("precision"),
        )
    except InputError as error:
        raise FormatError(str(error)) from None


def read_program(path: PathLike) -> Program:
    with open_container(path) as container:
        return BundleReader(TensorReader(container)).program()


def read_bundle(path: PathLike) -> Bundle:
    """Every digest is checked. An edited expected output is kept and flagged, so that replay can show where."""
    with open_container(path) as container:
        return BundleReader(TensorReader(container)).bundle()

"""The zip of a `.pt2` file: the program's JSON, raw storages, and sample inputs."""

import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import orjson

from reprokit.dialects.torch.layouts import Layout, gathered, layout_from
from reprokit.dialects.torch.schema import STRIDED, dtype_from
from reprokit.errors import FormatError, InputError, ProgramError, ReprokitError, suggestion
from reprokit.files import require_size
from reprokit.formats.json_format import parse_any_json
from reprokit.formats.zips import ZIP_ERRORS, is_content, open_zip
from reprokit.limits import JSON_LIMIT

WEIGHTS, CONSTANTS = "weights", "constants"
_MODEL = "model"
_FAULTS = (*ZIP_ERRORS, LookupError, TypeError, AttributeError)


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """A file may have anything in the place of a field, which shows as one of Python's own errors."""
    try:
        yield
    except ProgramError as error:
        raise FormatError(f"it is not a valid {what}: {error}") from None
    except (ReprokitError, RecursionError):
        raise
    except _FAULTS as error:
        fact = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise FormatError(f"it is damaged, or is not a {what}: {fact}.") from None


class Members:
    """The files of a zip that torch wrote. They are under one folder, of any name."""

    def __init__(self, stream: BinaryIO, what: str) -> None:
        self._archive = open_zip(stream, what)
        self.entries = {own.filename.partition("/")[2]: own for own in filter(is_content, self._archive.infolist())}
        self.read = cache(self._read)
        if "byteorder" in self.entries and self.read("byteorder") != b"little":
            raise FormatError("it was saved on a big-endian machine, and cannot be read.")

    def _read(self, name: str) -> bytes:
        if name not in self.entries:
            raise FormatError(f"it lacks the member {name!r}.")
        return self._archive.read(self.entries[name])

    def json(self, name: str) -> Any:
        require_size(self.entries[name].file_size if name in self.entries else 0, "its JSON has", JSON_LIMIT)
        return parse_any_json(self._read(name))


class Weight(NamedTuple):
    array: np.ndarray
    layout: Layout
    file: str


class Package:
    """One program of a `.pt2` file."""

    def __init__(self, stream: BinaryIO, part: str = "") -> None:
        self.members = Members(stream, "a .pt2 file")
        files = [name for name in self.members.entries if name.startswith("models/") and name.endswith(".json")]
        names = [name.removeprefix("models/").removesuffix(".json") for name in files]
        if not names:
            raise FormatError(
                "it holds no exported program that can be read. Save one with torch.export.save, of torch 2.9 or later."
            )
        self.name = part or (names[0] if len(names) == 1 else _MODEL)
        if self.name not in names:
            fact = f"It has no program {part!r}.{suggestion(part, names)}" if part else "It has several programs."
            raise InputError(f"{fact} Name one as FILE::NAME. There are: {', '.join(names)}.")
        self.document = self.members.json(f"models/{self.name}.json")
        self._config = cache(lambda group: self.members.json(_config_file(group, self.name))["config"])

    def weight(self, group: str, name: str) -> Weight:
        if f"data/{group}/{self.name}.pt" in self.members.entries:
            raise FormatError("its weights are pickled, as in old releases. Save it again with torch 2.9 or later.")
        entry = self._config(group)[name]
        if entry["use_pickle"]:
            raise FormatError(f"{name!r} is a pickled object, such as a tensor subclass. Nothing is unpickled.")
        meta, file = entry["tensor_meta"], f"data/{group}/{entry['path_name']}"
        if meta["layout"] != STRIDED or (layout := layout_from(meta)) is None:
            raise FormatError(f"{name!r} is not a dense tensor of a fixed shape.")
        storage = self.members.read(file)
        if not storage and 0 not in layout.shape:
            raise FormatError(f"{name!r} has no data. The model was exported with fake or meta tensors.")
        return Weight(gathered(storage, dtype_from(meta["dtype"]), layout), layout, file)

    def sample_inputs(self) -> bytes:
        name = f"data/sample_inputs/{self.name}.pt"
        return self.members.read(name) if name in self.members.entries else b""


def _config_file(group: str, name: str) -> str:
    return f"data/{group}/{name}_{group}_config.json"


def write_package(
    stream: BinaryIO, document: Any, configs: Mapping[str, Any], storages: Mapping[str, memoryview]
) -> None:
    """`configs` is by group, and `storages` by the path below `data/`."""
    members: dict[str, bytes | memoryview] = {
        "archive_format": b"pt2",
        "archive_version": b"0",
        "byteorder": b"little",
        ".data/version": b"6\n",
        f"models/{_MODEL}.json": orjson.dumps(document),
        f"data/sample_inputs/{_MODEL}.pt": b"",
        **{_config_file(group, _MODEL): orjson.dumps({"config": config}) for group, config in configs.items()},
        **{f"data/{name}": data for name, data in storages.items()},
    }
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"{_MODEL}/{name}"), data)

"""Coverage-guided fuzzing of the document readers. Only a ReprokitError may come out. Needs atheris.

python -m tools.fuzz_readers json|msgpack [libFuzzer options, such as -max_total_time=600]
"""

import sys
import tempfile
import warnings
from pathlib import Path

import atheris
import msgpack
import orjson

with atheris.instrument_imports(include=["reprokit.formats", "reprokit.ir", "reprokit.loops"]):
    import reprokit as rk

    CODECS = {"json": rk.load_json, "msgpack": rk.load_msgpack}

FIXTURES = Path(__file__).parent.parent / "fixtures"


def without_digest(path):
    """Or else nearly every mutation would stop at the digest."""
    document = orjson.loads(path.read_bytes()) if path.suffix == ".json" else msgpack.unpackb(path.read_bytes())
    (document if path.suffix == ".json" else document[0]).pop("digest", None)
    return orjson.dumps(document) if path.suffix == ".json" else msgpack.packb(document)


def main(codec, *options):
    def check(data):
        try:
            value = CODECS[codec](data)
            if isinstance(value, rk.Program):
                rk.to_text(value)
            saved = rk.save_msgpack(value)
        except rk.ReprokitError:
            return
        assert rk.structural_equal(rk.load_msgpack(saved), value)

    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as corpus:
        seeds = [*FIXTURES.glob(f"formats/*/[op]*.{codec}"), *FIXTURES.glob(f"tvm/*.{codec}")]
        for number, path in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(without_digest(path))
        atheris.Setup([sys.argv[0], corpus, "-timeout=20", *options], check)
        atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])

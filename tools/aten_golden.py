"""One small call of each PyTorch rule, with eager's results, and digests that pin our bits. It needs no torch.

    python -m tools.aten_golden [BACKEND]...

This pins the digests of new cases, which `tools.aten_cases --write` records. It refuses to change a digest unless the
numerics version has changed too. With the names of backends as arguments, it then holds those to the digests.
"""

import sys
from functools import cache

import reprokit as rk
from reprokit.ir.equality import structural_digest
from reprokit.ir.graph import Region
from reprokit.ir.program import Program
from reprokit.rewriting.surgery import Example
from tools.golden import FIXTURES, pin

CASES, DIGESTS = FIXTURES / "golden" / "aten-calls.msgpack", FIXTURES / "golden" / "aten.json"


def one_op_example(op, arrays):
    """`arrays` has the value of each operand."""
    operands = tuple(value for value in op.operands if value is not None)
    program = Program(Region(operands, (op,), op.results), [f"y{place}" for place in range(len(op.results))])
    return Example(program, {value.name: array for value, array in zip(operands, arrays, strict=True)})


@cache
def cases():
    """By name, an example of one op and eager's results. The file is a program that holds them all as attributes."""
    stored = rk.load(CASES).attributes if CASES.exists() else {}
    return {
        name: (one_op_example(case["program"].ops[0], case["inputs"]), list(case["results"]))
        for name, case in stored.items()
    }


def save(found):
    attributes = {
        name: {"program": example.program, "inputs": list(example.inputs.values()), "results": results}
        for name, (example, results) in sorted(found.items())
    }
    rk.save(Program(Region((), (), ()), [], attributes), CASES)
    cases.cache_clear()


def digest(name, backend):
    return structural_digest(rk.run(*cases()[name][0], backend))[:8].hex()


def main(*backends):
    digests = {name: digest(name, "reference") for name in cases()}
    pin(DIGESTS, digests)
    if differing := [f"{name} on {own}" for own in backends for name in digests if digest(name, own) != digests[name]]:
        raise SystemExit(f"These have other bits than on reference: {', '.join(differing)}.")


if __name__ == "__main__":
    main(*sys.argv[1:])

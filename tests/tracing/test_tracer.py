"""How a function's signature becomes that of a program."""

import reprokit as rk


def test_types_come_from_annotations_and_names_from_a_dictionary():
    @rk.trace
    def program(x: rk.tensor_type("float32", ["N"]), scale=2):
        return {"doubled": x * scale}

    assert (program.inputs, program.outputs) == (
        {"x": rk.tensor_type("float32", ["N"])},
        {"doubled": rk.tensor_type("float32", ["N"])},
    )

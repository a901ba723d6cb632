"""The rules against PyTorch itself. `tools.opinfo_cases` and `tools.aten_cases` run all of its suite."""

import itertools

import numpy as np
import pytest

import reprokit as rk
from reprokit.ir.registry import find_op, registered_ops
from tools import opinfo_cases
from tools.aten_verdicts import PASSES, REFUSED

pytestmark = pytest.mark.outside_runtime


def test_each_rule_has_the_arguments_and_the_defaults_of_its_schema():
    import torch

    from reprokit.dialects.torch.rules.registration import parameter_name

    def spelled(name, default):
        """A schema repeats a number for each axis, and has a code for a dtype."""
        if isinstance(default, list | tuple):
            return default[0] if len(set(default)) == 1 else tuple(default)
        return {"valid": 0, 4 if name == "dtype" else "": "int64"}.get(default, getattr(default, "name", default))

    for op in [*registered_ops("aten"), *registered_ops("prims")]:
        space, name, overload = op.kind.split(".")
        schema = getattr(getattr(getattr(torch.ops, space), name), overload)._schema
        arguments = {parameter_name(argument.name): argument for argument in schema.arguments}
        assert set(arguments) <= {*op.lower.parameters, *op.lower.ignored, "out"}, op.kind
        for own, parameter in op.lower.parameters.items():
            assert own in arguments or parameter.default is not parameter.empty, (op.kind, own)
            if own in arguments and arguments[own].has_default_value():
                assert spelled(own, parameter.default) == spelled(own, arguments[own].default_value), (op.kind, own)


def test_all_of_core_aten_has_rules_but_for_complex_numbers_and_memory():
    import torch

    names = [name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    overloads = [
        getattr(getattr(torch.ops.aten, name.partition(".")[0]), name.partition(".")[2] or "default") for name in names
    ]
    core = [str(overload) for overload in overloads if torch.Tag.core in overload.tags]
    assert len(core) > 180
    assert {kind.split(".")[1] for kind in core if find_op(kind) is None} <= set(opinfo_cases.CORE_WITHOUT_RULES)


def test_types_are_promoted_as_torch_promotes_them():
    import torch

    from tests.dialects.torch.rules.support import run
    from tools.aten_calls import as_array

    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int64, torch.float16, torch.bfloat16, torch.float64]
    tensors = [torch.ones(shape, dtype=dtype) for dtype in dtypes for shape in ((), (2,))]
    for first, second in itertools.product(tensors, [*tensors, True, 2, 2.5]):
        other = as_array(second) if isinstance(second, torch.Tensor) else second
        assert run("aten.mul.Tensor", self=as_array(first), other=other).dtype == as_array(first * second).dtype


def test_a_share_of_the_operator_suite_passes_or_is_refused(tmp_path):
    from tools import opinfo_export

    share = dict(list(opinfo_export.infos().items())[::24])
    found = {name: status for name, status, _ in opinfo_cases.check_all(tmp_path, share)}
    assert opinfo_cases.WRONG not in found.values(), found
    assert list(found.values()).count(PASSES) >= 18 and REFUSED in found.values()


def test_layers_and_gradients_outside_the_suite_pass():
    from tools import aten_cases
    from tools.aten_verdicts import WRONG, verdict

    calls = aten_cases.recorded_calls(aten_cases.own_sources())
    assert {"aten.lstm.input", "aten._foreach_add_.List", "aten._upsample_bicubic2d_aa_backward.default"} <= set(calls)
    assert [kind for kind, own in calls.items() if own and verdict(*own[0])[0] == WRONG] == []


def test_a_half_logsumexp_that_cancels_passes_on_eager_and_can_still_fail(tmp_path):
    import torch

    def function(x):
        return torch.logsumexp(x, 1)

    x = torch.log_softmax(torch.randn(200, 2, generator=torch.Generator().manual_seed(0)), 1).half()
    for error, holds in ((0, True), (0.05, False)):
        path = tmp_path / f"{holds}.repro.zip"
        np.save(tmp_path / "expected.npy", (function(x) + error).numpy())
        rk.record(function, (x,), path, expect=tmp_path / "expected.npy")
        assert rk.replay(path, "cpu").ok == holds

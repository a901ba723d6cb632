"""reprokit as an `onnx.backend`, so that the standard's own test runner can drive it. Pass it this module."""

from collections.abc import Mapping
from typing import Any

from onnx.backend.base import Backend, BackendRep, namedtupledict

from reprokit.backends.cuda.gpu import find_gpu
from reprokit.dialects.onnx.protos import onnx, read_text
from reprokit.dialects.onnx.reader import from_model
from reprokit.errors import UnsupportedError
from reprokit.plan.support import require_support
from reprokit.runtimes.compiling import compile_program


class PreparedModel(BackendRep):
    def __init__(self, model: Any, backend: str) -> None:
        self._program = from_model(model)
        self._output_names = [read_text(output.name) for output in model.graph.output]
        self._run = compile_program(self._program, backend)

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        program = self._program
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            required = [name for name in program.input_names if name not in program.defaults]
            inputs = dict(zip(required if len(given) == len(required) else program.input_names, given, strict=True))
        outputs = self._run(inputs)
        return namedtupledict("Outputs", self._output_names)(*(outputs[name] for name in self._output_names))


class ReprokitBackend(Backend):
    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **options: Any) -> PreparedModel:
        """`backend=` may name any of ours in place of the device's own."""
        return PreparedModel(model, options.get("backend", device.partition(":")[0].lower()))

    @classmethod
    def run_node(
        cls, node: Any, inputs: Any, device: str = "CPU", outputs_info: Any = None, **options: Any
    ) -> tuple[Any, ...]:
        untyped = (
            [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]
            for names in (node.input, node.output)
        )
        opset = onnx.helper.make_opsetid(node.domain, options.pop("opset_version", onnx.defs.onnx_opset_version()))
        model = onnx.helper.make_model(onnx.helper.make_graph([node], "node", *untyped), opset_imports=[opset])
        return cls.prepare(model, device, **options).run(dict(zip(filter(None, node.input), inputs, strict=True)))

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **_: Any) -> bool:
        try:
            require_support(from_model(model))
        except UnsupportedError:
            return False
        return True

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.startswith("CPU") or (device.startswith("CUDA") and not isinstance(find_gpu(), str))


prepare, run_model, run_node = ReprokitBackend.prepare, ReprokitBackend.run_model, ReprokitBackend.run_node
is_compatible, supports_device = ReprokitBackend.is_compatible, ReprokitBackend.supports_device

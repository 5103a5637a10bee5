"""Where ONNX Runtime really put a model's nodes. It leaves to the CPU whatever its GPU providers cannot run."""

from collections import Counter
from typing import Any

from msgspec import Struct

from edge.core.errors import LoadError
from edge.runtime.providers import CPU, TENSORRT

#: ONNX Runtime moves these to the CPU on purpose, where they only work out a shape.
_SHAPE_ARITHMETIC = frozenset({
    "Add", "And", "Cast", "Ceil", "Concat", "ConstantOfShape", "Div", "Equal", "Expand", "Flatten", "Floor", "Gather",
    "Greater", "Identity", "Less", "Max", "Min", "Mod", "Mul", "Neg", "Not", "Or", "Range", "ReduceProd", "Reshape",
    "Shape", "Size", "Slice", "Split", "Sqrt", "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where",
})  # fmt: skip
#: Parts of the names of the operators that a GPU is worth having for.
_HEAVY = ("MatMul", "Gemm", "Conv", "Attention", "Einsum", "LSTM", "GRU", "RNN")


class BetterOnCpu(LoadError):
    """The GPU works, but this model gains nothing from it."""


class NodePlacement(Struct, frozen=True):
    #: Counts by operator. Shape arithmetic is left out of those on the CPU.
    on_gpu: Counter[str]
    on_cpu: Counter[str]
    uses_tensorrt: bool

    @property
    def summary(self) -> str:
        """Empty if all the work is done on the GPU."""
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.on_cpu.most_common(4))
        counts = f"{self.on_cpu.total()} of its {self.on_cpu.total() + self.on_gpu.total()} nodes"
        return f"{counts} have no GPU kernel ({kinds})" if self.on_cpu else ""

    def check(self, *, is_required: bool) -> None:
        """Each node on the CPU costs copies both ways. Where they outnumber the GPU's heavy ones, the CPU is chosen."""
        if not self.on_gpu or (self.on_cpu and self.on_gpu.keys() <= {"Cast", "Identity"}):
            raise BetterOnCpu(self.summary or "none of its nodes runs on the GPU")
        heavy = sum(count for kind, count in self.on_gpu.items() if any(part in kind for part in _HEAVY))
        if not is_required and self.on_cpu.total() > heavy:
            raise BetterOnCpu(self.summary)


def read_placement(session: Any) -> NodePlacement | None:
    """None where this ONNX Runtime cannot tell."""
    if not hasattr(session, "get_provider_graph_assignment_info"):
        return None
    nodes = [
        (part.ep_name, node.op_type)
        for part in session.get_provider_graph_assignment_info()
        for node in part.get_nodes()
    ]
    return NodePlacement(
        Counter(kind for provider, kind in nodes if provider != CPU),
        Counter(kind for provider, kind in nodes if provider == CPU and kind not in _SHAPE_ARITHMETIC),
        any(provider == TENSORRT for provider, _ in nodes),
    )


def why_not_all_on_gpu(session: Any) -> str:
    """Names an input or output that ONNX Runtime wants on the host. It would copy that once, when it is bound."""
    if not hasattr(session, "get_input_memory_infos"):
        return "it needs ONNX Runtime 1.23 or newer"
    tensors = [*session.get_inputs(), *session.get_outputs()]
    places = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
    name = next((tensor.name for tensor, place in zip(tensors, places, strict=False) if place.name != "Cuda"), None)
    return f"{name!r} is used on the CPU, or not at all" if name else ""

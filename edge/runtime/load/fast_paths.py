"""Which fast paths a load may try, and why it may not try the others."""

from edge.runtime.load.source import Source
from edge.runtime.providers import Backend

BINDING, PAGE_LOCKING, SHARED_WEIGHTS, PROFILE = "binding", "pageLocking", "sharedWeights", "tensorrtProfile"
#: These are on only where the model's settings ask for them.
OVERLAP, GRAPHS, FP16, OPENVINO = OPT_IN = "overlapCopies", "cudaGraphs", "fp16", "openvino"

#: Smaller weights are not worth a second form on disk.
_LEAST_SHARED_BYTES = 8 << 20
_NEEDS = {PAGE_LOCKING: BINDING, OVERLAP: PAGE_LOCKING, GRAPHS: PAGE_LOCKING}


class Unfit(Exception):
    """A fast path has failed in a way that may have spoiled the session, so the load starts again without it."""

    def __init__(self, path: str, reason: str) -> None:
        super().__init__(reason)
        self.path = path


class FastPaths:
    """Those that apply to one model on one backend. `name in paths` says that it is on."""

    def __init__(self, source: Source, backend: Backend, *, has_siblings: bool) -> None:
        settings = source.spec.settings
        asked = {
            BINDING: True,
            PAGE_LOCKING: backend != "cpu",
            OVERLAP: settings.overlap_copies,
            GRAPHS: settings.cuda_graphs,
            FP16: settings.precision == "fp16",
            OPENVINO: backend == "cpu" and settings.cpu_accelerator == "openvino",
            PROFILE: backend == "tensorrt",
            SHARED_WEIGHTS: backend == "cpu" and has_siblings and not settings.cpu_accelerator
            and source.size_bytes >= _LEAST_SHARED_BYTES,
        }  # fmt: skip
        #: As in `Loaded`.
        self.states = {name: "" for name, is_asked in asked.items() if is_asked}
        for name in (OVERLAP, GRAPHS, FP16) if backend != "cuda" else ():
            self.turn_off(name, f"it needs CUDA, and the model runs on {'the CPU' if backend == 'cpu' else 'TensorRT'}")
        if source.snapshot is None:
            self.turn_off(SHARED_WEIGHTS, "Edge has no copy of the model's files")
        if source.spec.session.run_entries:
            self.turn_off(GRAPHS, "a graph's memory must stay where it is, and the arena is set to shrink")
        if reason := _why_not_bound(source):
            self.turn_off(BINDING, reason)

    def __contains__(self, name: str) -> bool:
        return self.states.get(name) == ""

    def turn_off(self, name: str, reason: str) -> None:
        """With those that are built on it."""
        if name in self:
            self.states[name] = reason
        for other, needed in _NEEDS.items():
            if needed == name:
                self.turn_off(other, reason)

    def warnings(self) -> list[str]:
        return [
            f"{name} is off: {reason}" for name, reason in self.states.items() if reason and name in (*OPT_IN, PROFILE)
        ]


def _why_not_bound(source: Source) -> str:
    if source.spec.settings.handler:
        return "the handler makes the tensors, so they are not in a slot"
    if any(tensor.datatype == "BYTES" for tensor in (*source.signature.inputs, *source.signature.outputs)):
        return "text cannot be bound to an address"
    if kind := source.traits.shaping_node:
        return f"its {kind} node can make a shape depend on the values of an input"
    return ""

from edge._native.batcher import Job
from edge.core.tensors import TensorSpec
from edge.ipc.messages import Placement
from edge.ipc.slot import Slot

def gather(
    batch: list[Job], slot: Slot, later: list[tuple[memoryview, memoryview]] | None = None
) -> tuple[list[Placement], int]: ...
def scatter(
    batch: list[Job],
    slot: Slot,
    placements: list[Placement],
    specs: tuple[TensorSpec, ...],
    later: list[tuple[memoryview, memoryview]] | None = None,
) -> bool: ...
def complete(batch: list[Job], run_s: float, held_s: float = 0.0) -> list[Job]: ...

from collections.abc import Callable, Iterable
from typing import Any, Final, final

from edge._native.account import Charge
from edge.core.errors import EdgeError
from edge.core.inference import InferRequest, ModelFacts, Partial
from edge.core.tensors import Tensor

__pyx_capi__: dict[str, Any]
BACKGROUND_LEVEL: Final[int]

@final
class Budget:
    requests: Final[int]
    size_bytes: Final[int]
    background_requests: Final[int]
    background_bytes: Final[int]
    def __init__(self, max_requests: int, max_bytes: int) -> None: ...

@final
class Job:
    on_done: Callable[[Job], None] | None
    owner: Any
    counters: Any
    error: EdgeError | None
    facts: ModelFacts | None
    version: str
    outputs: list[Tensor]
    deadline: float
    queue_s: float
    input_s: float
    run_s: float
    output_s: float
    answered: float
    preprocess_s: float
    postprocess_s: float
    decode_s: float
    encode_s: float
    batch_rows: int
    worker: int
    trace: Any
    crashes: int
    hangs: int
    shortages: int
    charge: Charge | None
    true_length: int
    is_held: bool
    done: bool
    group: int
    parent: Job | None
    is_counted: bool
    on_partial: Callable[[Partial], None] | None
    level: int
    delays: bool
    request: Final[InferRequest]
    arrived: Final[float]
    rows: Final[int]
    size_bytes: Final[int]
    tensors: Final[list[Tensor] | None]
    whole: Final[Job | None]
    def __init__(self, request: InferRequest, on_done: Callable[[Job], None] | None, arrived: float) -> None: ...
    @property
    def wanted(self) -> bool: ...
    def take_times(self, part: Job) -> None: ...

@final
class Batcher:
    size: Final[int]
    waiting: Final[int]
    own: Final[Budget]
    next_deadline: Final[float]
    next_due: Final[float]
    def __init__(
        self, own: Budget, shared: Budget, delay_s: float = 0, preferred: Iterable[int] = (), has_levels: bool = False
    ) -> None: ...
    def configure(self, size: int, splits: bool = False, max_elements: int = 0) -> None: ...
    def add(self, job: Job, tensors: list[Tensor], alone: bool = False, level_size: int = 0) -> bool: ...
    def take(self, now: float, only_if_full: bool = False, is_early: bool = False) -> list[Job] | None: ...
    def retry(self, batches: list[list[Job]]) -> None: ...
    def unsplit(self, job: Job) -> None: ...
    def fail(self, job: Job, error: EdgeError) -> Job | None: ...
    def withdraw(self, job: Job) -> bool: ...
    def expire(self, now: float) -> list[Job]: ...
    def all_waiting(self) -> list[Job]: ...
    def drain(self) -> list[Job]: ...

@final
class Lane: ...

@final
class Split: ...

@final
class Buffer: ...

"""The one request type that every protocol decodes into, and the outcome that it gets back."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Protocol, overload

from msgspec import Struct, structs

from edge.core.errors import EdgeError
from edge.core.task import Task
from edge.core.tensors import Signature, Tensor


class Headers(Protocol):
    """A request's headers by their lower-case names: a dict, or text that is read only as far as it is asked for."""

    @overload
    def get(self, name: bytes, /) -> bytes | None: ...

    @overload
    def get(self, name: bytes, default: bytes, /) -> bytes: ...

    def items(self) -> Iterable[tuple[bytes, bytes]]: ...

    def __contains__(self, name: object, /) -> bool: ...


HTTP_INFER = "infer"
HTTP_PREDICTIONS = "predictions"
GRPC_INFER = "inference.GRPCInferenceService/ModelInfer"
GRPC_STREAM_INFER = "inference.GRPCInferenceService/ModelStreamInfer"

#: `edge replay` sends this header, so that its calls are not captured again.
REPLAY_HEADER = b"edge-replay"
#: Among the headers when `x-request-id` is the server's own. No caller can send a name with a colon.
MADE_UP_ID = b":made-up-id"
#: The priority of work that nobody waits for. It is below every level, on a model with no levels too.
BACKGROUND = -1


class RequestedOutput(Struct, frozen=True, gc=False):
    name: str
    binary: bool = False
    #: How many top classes to return in place of the tensor; 0 for the tensor itself.
    classification: int = 0


class SequenceStep(Struct, frozen=True, gc=False):
    """A request's place in a sequence. An id of 0 or "" is none."""

    id: int | str
    is_start: bool = False
    is_end: bool = False
    #: Its place in every batch, for a Python model with Triton's `direct` strategy; else -1.
    row: int = -1

    def packable(self) -> "SequenceStep":
        """MessagePack has no integer of over 64 bits, so such an id becomes text."""
        is_long = isinstance(self.id, int) and self.id >= 2**64
        return structs.replace(self, id=str(self.id)) if is_long else self


class InferRequest(Struct, gc=False):
    model: str
    #: Empty for the default version.
    version: str
    #: In the caller's order. Empty when the call could not be decoded.
    inputs: list[Tensor]
    id: str = ""
    #: Empty for all of them.
    outputs: Sequence[RequestedOutput] = ()
    #: The encoding of the reply's tensors when `outputs` is empty.
    binary_outputs: bool = False
    #: Longest wait in the queue, where it is shorter than the model's own limit; 0 for none.
    timeout_s: float = 0.0
    #: The transport sets these two. Keys and cookies are still among the headers.
    method: str = HTTP_INFER
    headers: Headers = MappingProxyType({})
    #: 1 is served first. 0 is the model's default level.
    priority: int = 0
    sequence: SequenceStep | None = None
    #: The caller's own, which mean nothing to the server. A Python model can read them.
    parameters: Mapping[str, str | int | float | bool] = MappingProxyType({})


class Batching(Struct, frozen=True):
    #: Most rows in one run; 0 when requests run one at a time.
    size: int
    #: One line for the operator: why it is on or off.
    reason: str
    #: The size was configured, so a larger request is split instead of being run whole.
    splits: bool = False
    #: `padding` is configured and the probe found that answers hold under it.
    pads: bool = False
    #: Its rows cannot share a run, so each goes to a worker by itself and is answered as soon as it is done.
    is_serial: bool = False


class PythonTraits(Struct, frozen=True):
    """What a Python model's configuration says, once the model has completed it."""

    #: The `ModelConfig` message, serialised.
    config: bytes
    max_batch_size: int
    #: Requests whose shapes differ in these may share a batch.
    ragged_inputs: tuple[str, ...]
    is_decoupled: bool


class GraphTraits(Struct, frozen=True):
    """What a graph's operators say about how it may be run."""

    #: The least and greatest value of each input that is looked up in a constant table.
    index_ranges: dict[str, tuple[int, int]] = {}
    #: A kind of node through which the values of an input decide a shape, if there is one.
    shaping_node: str = ""
    #: "fp16" or "bf16" where it has such weights, whatever its inputs and outputs are.
    precision: str = "fp32"
    #: Of a Python model, which has no graph.
    python: PythonTraits | None = None

    @property
    def is_decoupled(self) -> bool:
        """A request has any number of responses, which go to its job's `on_partial`, and ends with no outputs."""
        return self.python is not None and self.python.is_decoupled


class ModelFacts(Struct, frozen=True):
    """What a deployment's first worker finds out about its model."""

    signature: Signature
    #: SHA-256, in hex, of the model file followed by its external weight files.
    content_hash: str
    batching: Batching
    #: The files that the hash covers, relative to the model file's folder.
    files: tuple[str, ...] = ()
    #: By path, the other files that a load reads, such as a handler and its labels.
    sidecar_hashes: dict[str, str] = {}
    traits: GraphTraits = GraphTraits()
    #: The graph is rewritten before it runs, so every worker must parse it.
    is_rewritten: bool = False
    task: Task | None = None

    @property
    def working_task(self) -> str:
        """The name of its task, unless that has a problem."""
        return self.task.name if self.task and not self.task.problem else ""


class Partial(Struct, frozen=True):
    """One response of a decoupled model. While many are kept, the model is held back, so drop each once it has gone."""

    outputs: list[Tensor]
    #: In place of outputs. Further responses may follow it.
    error: EdgeError | None
    is_final: bool
    #: Counts it against the request's window and the account of memory, for as long as it lives.
    lease: object


class Outcome(Protocol):
    """How one request ended. Its tensors never point into a worker's slot, so anyone may keep them."""

    @property
    def request(self) -> InferRequest: ...

    @property
    def error(self) -> EdgeError | None: ...

    @property
    def outputs(self) -> list[Tensor]:
        """In signature order: all of the model's, unless some that were not asked for failed. Empty after an error."""

    @property
    def version(self) -> str:
        """The version that the request was routed to; empty if the model or version is unknown."""

    @property
    def facts(self) -> ModelFacts | None:
        """None only after an error."""

    @property
    def arrived(self) -> float:
        """On the clock of `time.monotonic`."""

    @property
    def queue_s(self) -> float: ...

    @property
    def run_s(self) -> float: ...


#: The finished-request hook. It is called on the event loop, once the replies have been made, with outcomes that
#: ended together. Every inference call appears exactly once, those that were never decoded included.
Observer = Callable[[Sequence[Outcome]], None]

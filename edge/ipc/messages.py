"""The messages between the front and a model worker. Tensors travel in slots, never in a message.

A batch and its answer go through the channel, unless they are too long for it. The rest go on the socket.
"""

from typing import Literal

from msgspec import Struct, msgpack

from edge.core.inference import ModelFacts
from edge.core.spec import ModelSpec
from edge.core.tensors import Shape

#: Where a tensor lies in a slot: name, shape, offset and size in bytes. Its datatype is the signature's.
Placement = tuple[str, Shape, int, int]
DEFAULT_MAX_OUTPUT_BYTES = 512 << 20
#: A worker may go this far over its allowance, so that small requests go on when nothing is free.
ALLOWANCE_MARGIN_BYTES = 16 << 20


class Start(Struct, frozen=True, tag=True):
    """The first message to a worker. It is answered with `Loaded` or `LoadFailed`."""

    spec: ModelSpec
    #: From the deployment's first worker. Later ones must load the same files, and do not probe them again.
    facts: ModelFacts | None
    #: The GPU to use, if one is used. With `deviceIds: all`, the worker takes it modulo the number of GPUs.
    device_id: int
    threads: int
    #: The threads have their cores to themselves, so they may spin while they wait.
    may_spin: bool
    #: For TensorRT engines. It may not exist yet, or be read-only.
    cache_dir: str
    #: Of one run. The front copies outputs, and a few bytes of input can ask some models for any amount.
    max_output_bytes: int = DEFAULT_MAX_OUTPUT_BYTES
    #: Where the deployment's copy of its files is, or is to be made. Empty if there is no place for one.
    snapshot_dir: str = ""
    #: The deployment has other workers now.
    has_siblings: bool = False
    #: That the server may use.
    cores: int = 1
    #: Among its deployment's workers, from 0.
    worker_number: int = 0
    #: Why the task that the model's files suggest is to be left out of this load, if it is.
    task_problem: str = ""


class Run(Struct, frozen=True, tag=True, array_like=True, gc=False):
    """One batch, in the input slot, in signature order. It is answered with `Done` or `Failed`."""

    inputs: list[Placement]
    #: Which of the worker's pairs of slots it uses.
    lane: int = 0
    #: It is one request, as was the batch before, and the worker held no other.
    is_lone: bool = False
    #: Where it is one whole request that asks for only some outputs: those, which are all it gets if others fail.
    wanted: list[str] | None = None


class Loaded(Struct, frozen=True, tag=True, array_like=True):
    facts: ModelFacts
    #: "cpu", "cuda:0" or "tensorrt:0": the one really in use.
    device: str
    #: Why `deviceType: auto` ended on the CPU.
    fallback_reason: str = ""
    #: `warmup.json` has expected outputs, and they held.
    known_answers_held: bool = False
    warnings: tuple[str, ...] = ()
    #: The inputs of a request that the model answered at load, if any: name, shape, and data unless it is large.
    sample: tuple[tuple[str, Shape, bytes | None], ...] = ()
    #: Each fast path that applies to this model and device: empty if it is on, or else why it is off.
    fast_paths: dict[str, str] = {}
    #: On a GPU, which nodes compute on the CPU all the same. Empty if none do.
    placement: str = ""
    #: Its memory at rest: its own, page-locked slots included, and the weights that it maps from a file.
    private_bytes: int = 0
    mapped_bytes: int = 0
    #: The start of each slot that is page-locked. Emptying it would leave the device with other pages than the front.
    locked_bytes: int = 0


class LoadFailed(Struct, frozen=True, tag=True, array_like=True):
    """The worker exits after sending this."""

    message: str


class RowFailure(Struct, frozen=True, array_like=True):
    """A handler could not answer one row. The outputs still hold an element for it."""

    row: int
    #: True for a 400, False for a 500.
    callers_fault: bool
    message: str


class Done(Struct, frozen=True, tag=True, array_like=True, gc=False):
    #: In the output slot: every output, or only those that were wanted, in signature order.
    outputs: list[Placement]
    run_s: float
    row_failures: tuple[RowFailure, ...] = ()
    #: How it was run: "copied", "bound", "overlapped" or "graph".
    path: str = "copied"
    #: A handler's parts of `run_s`.
    preprocess_s: float = 0.0
    postprocess_s: float = 0.0


class Failed(Struct, frozen=True, tag=True, array_like=True):
    """The batch failed as a whole, and the front finds out whose fault it was.

    `rejected`: the model refused the values. `out_of_memory`: fewer rows may fit. `unsplittable`, which only the
    front can find: the outputs cannot be shared out by rows. `no_room`, likewise: the front has no memory for the
    inputs' slot or for the outputs. `internal`: anything else that leaves the worker usable. `fatal`: the device is
    broken, and the worker exits.
    """

    kind: Literal["rejected", "out_of_memory", "unsplittable", "no_room", "internal", "fatal"]
    message: str
    #: For a lack of memory: the least that would have been needed, where that is known.
    needed_bytes: int = 0


encode = msgpack.Encoder().encode
decode_start = msgpack.Decoder(Start).decode
decode_run = msgpack.Decoder(Run).decode
decode_load_report = msgpack.Decoder(Loaded | LoadFailed).decode
decode_answer = msgpack.Decoder(Done | Failed).decode

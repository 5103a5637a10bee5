"""What to serve and how: the one description that every layout and config format is read into."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from edge.core.ensemble import EnsembleSpec
from edge.core.sequences import Sequencing
from edge.core.tensors import Datatype, Shape
from edge.core.traffic import Weight

#: For a model whose rows are independent, and whose settings give no batch size.
DEFAULT_BATCH_SIZE = 32
#: Timers and native counters overflow beyond this.
LARGEST_NUMBER = 2**31 - 1

OptionValue = str | bool | int | float
_Index = Annotated[int, Meta(ge=0, le=LARGEST_NUMBER)]
_Count = Annotated[int, Meta(ge=1, le=LARGEST_NUMBER)]
_Duration = Annotated[float, Meta(ge=0, le=LARGEST_NUMBER)]
_Timeout = Annotated[float, Meta(gt=0, le=LARGEST_NUMBER)]


class PaddedInput(Struct, frozen=True, forbid_unknown_fields=True):
    axis: _Count = 1
    value: int | float = 0


class PaddedOutput(Struct, frozen=True, forbid_unknown_fields=True):
    axis: _Count = 1


class Padding(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    """Lets requests of different lengths share a batch."""

    buckets: tuple[_Count, ...]
    inputs: dict[str, PaddedInput]
    outputs: dict[str, PaddedOutput] = {}
    #: Most elements of one input in a batch, padding included; 0 for no limit.
    max_elements: _Index = 0


class TensorRT(Struct, frozen=True, forbid_unknown_fields=True, rename="camel"):
    precision: Literal["fp32", "fp16", "bf16", "int8"] = "fp32"
    #: `trt_*` provider options.
    options: dict[str, OptionValue] = {}


class ModelSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, rename="camel"):
    """The keys of `model-config.yaml`. The configuration page is generated from the descriptions."""

    min_workers: Annotated[int, Meta(ge=0, le=256, description="Processes kept running; 0 loads on demand.")] = 1
    max_workers: Annotated[
        Annotated[int, Meta(ge=1, le=256)] | None,
        Meta(description="Most processes under a standing queue. Default: `minWorkers`, and at least 1."),
    ] = None
    idle_timeout_s: Annotated[
        _Timeout, Meta(description="Seconds without work before a worker above `minWorkers` stops.")
    ] = field(default=300, name="idleTimeout")
    batch_size: Annotated[
        Annotated[int, Meta(ge=0, le=65536)] | None,
        Meta(description="Most rows in one run; 0 turns batching off. Default: 32 if rows are independent."),
    ] = None
    max_batch_delay_ms: Annotated[
        _Duration, Meta(description="Milliseconds that a partial batch may wait, from its oldest request.")
    ] = field(default=0, name="maxBatchDelay")
    preferred_batch_sizes: Annotated[
        tuple[_Count, ...], Meta(description="Row counts that run without waiting out the delay.")
    ] = ()
    job_queue_size: Annotated[_Count, Meta(description="Most waiting requests.")] = 1024
    client_timeout_ms: Annotated[
        _Duration | None,
        Meta(
            description="Longest wait in the queue, in milliseconds; 0 for no limit. "
            "Default: twice `responseTimeout` and a minute, which outlasts a request that hangs."
        ),
    ] = field(default=None, name="clientTimeoutInMills")
    response_cache: Annotated[
        bool, Meta(description="Answer a repeated request from the cache, which `--cache-config` provides.")
    ] = False
    response_timeout_s: Annotated[_Timeout, Meta(description="Seconds that one run may take.")] = field(
        default=120, name="responseTimeout"
    )
    startup_timeout_s: Annotated[
        _Timeout | None,
        Meta(description="Seconds that loading may take. Default: 120, or 1800 with TensorRT."),
    ] = field(default=None, name="startupTimeout")
    max_retry_timeout_s: Annotated[
        _Duration, Meta(description="Seconds for which a recovering worker still counts for `/ping`.")
    ] = field(default=300, name="maxRetryTimeoutInSec")
    memory_limit_mb: Annotated[
        _Count | None,
        Meta(description="Cap on each worker's host memory, in MiB. Default: what `--memory-limit` has to spare."),
    ] = field(default=None, name="memoryLimitMB")
    device_type: Annotated[
        Literal["auto", "cpu", "gpu"], Meta(description="`auto` falls back to the CPU and says so; `gpu` never does.")
    ] = "auto"
    device_ids: Annotated[
        tuple[_Index, ...] | Literal["all"],
        Meta(description="GPUs, dealt to workers in turn: a list, or `all`. Default: GPU 0."),
    ] = ()
    gpu_memory_limit_mb: Annotated[_Count | None, Meta(description="Cap on each worker's CUDA arena, in MiB.")] = field(
        default=None, name="gpuMemoryLimitMB"
    )
    cuda_options: Annotated[dict[str, OptionValue], Meta(description="CUDA provider options.")] = {}
    precision: Annotated[
        Literal["fp32", "fp16"], Meta(description="`fp16` converts the graph at load, on CUDA. It changes answers.")
    ] = "fp32"
    overlap_copies: Annotated[bool, Meta(description="On CUDA, copy one batch while another is computed.")] = False
    cuda_graphs: Annotated[bool, Meta(description="On CUDA, replay a captured graph for each batch size.")] = False
    tensorrt: Annotated[TensorRT | None, Meta(description="Run on TensorRT: `precision` and `options`.")] = None
    cpu_accelerator: Annotated[
        Literal["openvino"] | None, Meta(description="On the CPU, run with `openvino`, from the extra of that name.")
    ] = None
    intra_op_threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Meta(description="Threads per worker. Default: the usable cores, shared out among all workers."),
    ] = None
    custom_ops: Annotated[
        tuple[str, ...],
        Meta(description="Operator libraries: `.so` files beside the model, or `extensions`, from that extra."),
    ] = ()
    handler: Annotated[
        str | None, Meta(description="The name of a built-in handler, or a `.py` file beside the model.")
    ] = None
    handler_options: Annotated[dict[str, Any], Meta(description="Free-form values for the handler.")] = {}
    columns: Annotated[
        tuple[str, ...], Meta(description="Names for the columns of a model with one input, so that it takes tables.")
    ] = ()
    detect_task: Annotated[
        bool, Meta(description="Without a `handler`, also do the task that the files beside the model suggest.")
    ] = True
    padding: Annotated[Padding | None, Meta(description="Pad inputs to length buckets so that they batch.")] = None
    pad_batch_to: Annotated[
        tuple[_Count, ...], Meta(description="Fill each batch up to the next of these row counts.")
    ] = ()
    batch_axis: Annotated[
        dict[str, _Index], Meta(description="Inputs and outputs whose batch axis is not the first, each with its axis.")
    ] = {}
    state: Annotated[
        dict[str, str], Meta(description="Inputs that are fed from these outputs of a sequence's previous step.")
    ] = {}
    sequence_idle_timeout_s: Annotated[
        _Timeout, Meta(description="Seconds without a step before a sequence is forgotten.")
    ] = field(default=60, name="sequenceIdleTimeout")
    max_sequences: Annotated[_Count, Meta(description="Most open sequences.")] = 4096

    @property
    def moved_axes(self) -> dict[str, int]:
        """The batch axes that are not first. Both ends of a state have the same, so one may be left out."""
        pairs = [*self.state.items(), *((kept, fed) for fed, kept in self.state.items())]
        implied = {other: self.batch_axis[name] for name, other in pairs if name in self.batch_axis}
        return {name: axis for name, axis in (implied | self.batch_axis).items() if axis}

    default_version: Annotated[
        str | None,
        Meta(description="The version that gets the requests that name none. Default: the highest that is live."),
    ] = None
    traffic: Annotated[
        dict[str, Weight], Meta(description="Shares those requests among versions, by weight: `{1: 90, 2: 10}`.")
    ] = {}
    shadow: Annotated[str | None, Meta(description="A version that gets copies of them, to be compared.")] = None

    @property
    def worker_limit(self) -> int:
        return self.max_workers or max(self.min_workers, 1)

    @property
    def queue_timeout_ms(self) -> float:
        """A request that hangs holds a worker twice: once in its batch, and once alone."""
        if self.client_timeout_ms is None:
            return min((2 * self.response_timeout_s + 60) * 1000, LARGEST_NUMBER)
        return self.client_timeout_ms

    @property
    def load_timeout_s(self) -> float:
        return self.startup_timeout_s or (1800 if self.tensorrt else 120)


class DeclaredTensor(Struct, frozen=True):
    """An input or output that `config.pbtxt` declares. Both shapes are whole: they include the batch axis."""

    name: str
    datatype: Datatype
    #: As clients see it.
    shape: Shape
    #: As the graph takes or gives it, where that differs.
    reshape: Shape | None = None
    optional: bool = False
    labels: tuple[str, ...] | None = None


class WarmupInput(Struct, frozen=True):
    name: str
    datatype: Datatype
    #: As clients see it, with the batch axis.
    shape: Shape
    #: "zeros", "random", or the path of a file with the raw data of one row (all of it, without a batch axis).
    source: str


class Warmup(Struct, frozen=True):
    """A `model_warmup` entry of `config.pbtxt`. It must succeed."""

    name: str
    inputs: tuple[WarmupInput, ...]
    count: int = 1


class Checksum(Struct, frozen=True):
    """A parameter of the `checksum` agent of `config.pbtxt`."""

    #: As the config has it, such as `MD5:1/model.onnx`.
    key: str
    algorithm: str
    #: Absolute. It names the original even where a worker loads a copy.
    path: str
    digest: str


class SessionOptions(Struct, frozen=True):
    graph_level: Literal["all", "extended", "basic", "disabled"] = "all"
    inter_op_threads: int | None = None
    parallel: bool = False
    memory_arena: bool = True
    memory_pattern: bool = True
    session_entries: dict[str, str] = {}
    run_entries: dict[str, str] = {}


class QueuePolicy(Struct, frozen=True):
    """How the requests of one priority level wait."""

    size: int
    #: 0 for no limit.
    timeout_ms: float
    #: A request whose time is up goes behind the others of its level, and is not refused.
    delays: bool = False
    #: A request's own `timeout` may shorten the limit.
    allows_override: bool = True


class QueueLevels(Struct, frozen=True):
    """The priority levels of `config.pbtxt`, from 1 to `count`. That is 0 for a lone queue that delays."""

    count: int
    default_level: int
    default_policy: QueuePolicy
    policies: dict[int, QueuePolicy] = {}

    def default_under(self, settings: ModelSettings) -> QueuePolicy:
        """The policy of the levels that have none. Its limits are settings too, which other files can change."""
        policy = self.default_policy
        delays = policy.delays and not settings.queue_timeout_ms
        timeout_ms = policy.timeout_ms if delays else settings.queue_timeout_ms
        return QueuePolicy(settings.job_queue_size, timeout_ms, delays, policy.allows_override)


class ModelSpec(Struct, frozen=True, kw_only=True):
    """One version of one model. Two specs are equal exactly when serving one in place of the other changes nothing."""

    name: str
    version: str
    #: The absolute path of the graph's file. Symbolic links are kept, so that external weights are found beside it.
    #: Of a Python model it is `model.py`, and of an ensemble the version's folder.
    path: str
    backend: Literal["onnxruntime", "python", "ensemble"] = "onnxruntime"
    ensemble: EnsembleSpec | None = None
    #: What the user gave to name its folder, file or archive.
    origin: str = ""
    #: Where files that go with the model (`warmup.json`, `tokenizer.json`, a handler) are looked for, in order.
    folders: tuple[str, ...] = ()
    settings: ModelSettings = ModelSettings()
    #: The built-in handler that `handler` names. With no handler, the one that the files suggest, which then works
    #: beside the model's own tensors. Empty if there is neither.
    task: str = ""
    inputs: tuple[DeclaredTensor, ...] = ()
    outputs: tuple[DeclaredTensor, ...] = ()
    #: `max_batch_size` of `config.pbtxt`, where it is given. It decides how `/config` writes shapes.
    declared_batch_size: int | None = None
    #: Why `batchSize` is 0, where the user wrote something else that implies it.
    unbatched_reason: str = ""
    warmups: tuple[Warmup, ...] = ()
    #: Set if requests are steps of sequences. It includes the `state` of its settings.
    sequencing: Sequencing | None = None
    session: SessionOptions = SessionOptions()
    levels: QueueLevels | None = None
    #: The absolute paths of the files that `customOps` names.
    op_libraries: tuple[str, ...] = ()
    checksums: tuple[Checksum, ...] = ()
    #: What the names of external weight files start from. Only a worker sets it.
    weights_folder: str = ""
    #: The `ModelConfig` message that was read, serialised, so that `/config` can give back what clients rely on.
    triton_config: bytes = b""
    #: Changes whenever one of this version's files does (names, sizes and times, not contents).
    stamp: str = ""
    #: Of the graph and the weight files that are named after it, from which its memory is estimated.
    size_bytes: int = 0
    #: Settings that were understood and ignored, for the log.
    warnings: tuple[str, ...] = ()

    @property
    def pins_sequences(self) -> bool:
        """Its code may keep state in its process, so a sequence must stay with one worker."""
        return self.sequencing is not None and self.backend == "python"

    @property
    def shares_scalars(self) -> bool:
        """Requests that agree on their scalar inputs may share a batch. For other models a scalar rules that out."""
        return bool(self.sequencing or self.settings.batch_axis)

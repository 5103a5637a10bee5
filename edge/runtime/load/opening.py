"""Opens a model's session on one backend, with those fast paths that are part of a session."""

import contextlib
import functools
import importlib
from typing import Any

import onnxruntime
from msgspec import Struct, json
from msgspec.structs import replace

from edge.core.errors import LoadError
from edge.ipc.messages import Start
from edge.runtime.building import Build, create
from edge.runtime.comparison import CPU_TOLERANCE, GPU_TOLERANCES, first_difference
from edge.runtime.cuda import tensorrt
from edge.runtime.cuda.driver import CudaError, Driver
from edge.runtime.cuda.libraries import Gpu
from edge.runtime.cuda.placement import read_placement, why_not_all_on_gpu
from edge.runtime.failures import describe
from edge.runtime.limits import Limits
from edge.runtime.load import weights
from edge.runtime.load.fast_paths import FP16, GRAPHS, OPENVINO, OVERLAP, PROFILE, SHARED_WEIGHTS, FastPaths, Unfit
from edge.runtime.load.proving import find_canary
from edge.runtime.load.source import Source
from edge.runtime.model import Arrays, RunFailure
from edge.runtime.providers import PROFILE_OPTIONS, Backend, choose_providers, read_profiles
from edge.runtime.samples import varied_inputs
from edge.runtime.session import Session


class Opened(Struct):
    session: Session
    #: As in `Loaded`.
    device: str = "cpu"
    placement: str = ""
    #: Where the session computes on a stream of Edge's: the driver, and that stream.
    own_stream: tuple[Driver, int] | None = None


class Opener:
    """One try. What it takes on a device, and its turn at building an engine, are in `held` and `building`."""

    def __init__(self, start: Start, source: Source, paths: FastPaths, warnings: list[str]) -> None:
        self.held, self.building = contextlib.ExitStack(), contextlib.ExitStack()
        self._start = start
        self._source = source
        self._paths = paths
        self._warnings = warnings

    def open(self, backend: Backend, gpu: Gpu | None) -> Opened:
        """Raises LoadError, RunFailure or Unfit."""
        if gpu is None:
            return Opened(self._on_cpu())
        return self._on_tensorrt(gpu) if backend == "tensorrt" else self._on_cuda(gpu)

    def _on_cpu(self) -> Session:
        source = self._source
        plain = Build(choose_providers("cpu", source.spec.settings), source.rewritten)
        if OPENVINO in self._paths:
            if build := _openvino_build(self._start.threads, source.rewritten):
                answers = self._answers(OPENVINO, self._session(create(self._start, plain), plain))
                inner = self._create(OPENVINO, build)
                if (placement := read_placement(inner)) and not placement.on_gpu:
                    raise Unfit(OPENVINO, "it can run none of the model's nodes")
                return self._matching(OPENVINO, self._session(inner, build), answers)
            self._paths.turn_off(OPENVINO, "its plug-in offers no device here; it takes only Intel's CPUs")
        if SHARED_WEIGHTS in self._paths and source.snapshot:
            try:
                path = weights.shared_model(
                    source.snapshot, source.size_bytes, lambda path: create(self._start, replace(plain, save_to=path))
                )
                return self._session(create(self._start, replace(plain, model=str(path), optimizes=False)), plain)
            except (OSError, LoadError) as error:
                self._paths.turn_off(SHARED_WEIGHTS, getattr(error, "strerror", None) or str(error))
        return self._session(create(self._start, plain), plain)

    def _on_cuda(self, gpu: Gpu) -> Opened:
        source, paths = self._source, self._paths
        build = Build(choose_providers("cuda", source.spec.settings, gpu.device_id), source.rewritten)
        answers, precision = [], source.traits.precision
        if FP16 in paths:
            answers, precision = self._answers(FP16, self._placed(create(self._start, build), build, gpu).session), FP16
            try:
                build = replace(build, model=convert_to_fp16(source.read_model(), source.spec.weights_folder))
            except Exception as error:
                raise Unfit(FP16, f"the graph cannot be converted: {describe(error)}") from None
        own_stream = None
        if streamed := next((name for name in (GRAPHS, OVERLAP) if name in paths), None):
            try:
                driver = Driver(gpu.device_id, self.held)
                own_stream = driver, driver.new_stream()
            except CudaError as error:
                raise Unfit(streamed, str(error)) from None
            more = {"user_compute_stream": str(own_stream[1]), "enable_cuda_graph": int(GRAPHS in paths)}
            (name, options), *others = build.providers
            build = replace(build, providers=[(name, options | more), *others])
        inner = self._create(streamed or (FP16 if FP16 in paths else None), build)
        opened = self._placed(inner, build, gpu, precision)
        if streamed and (reason := why_not_all_on_gpu(inner)):
            raise Unfit(streamed, reason)
        self._matching(FP16, opened.session, answers)
        opened.own_stream = own_stream
        return opened

    def _on_tensorrt(self, gpu: Gpu) -> Opened:
        source, spec = self._source, self._source.spec
        settings, table_hash = tensorrt.locate_calibration_table(spec)
        assert settings.tensorrt
        derived = {}
        if PROFILE in self._paths and PROFILE_OPTIONS[0] not in settings.tensorrt.options:
            try:
                derived = tensorrt.derive_profile(spec, source.signature)
            except ValueError as error:
                advice = "so a new shape builds the engine again inside a request; give `padding` or trt_profile_*"
                self._paths.turn_off(PROFILE, f"{error}, {advice}")
        settings = replace(settings, tensorrt=replace(settings.tensorrt, options=settings.tensorrt.options | derived))
        key = tensorrt.engine_key(source.content_hash + table_hash, settings, spec.session.graph_level, gpu.platform)
        folder = self.building.enter_context(tensorrt.engine_folder(self._start.cache_dir, key))
        if folder is None:
            self._warnings.append("the cache folder is not writable, so every start builds TensorRT engines anew")
        build = Build(choose_providers("tensorrt", settings, gpu.device_id, folder), source.rewritten)
        options = build.providers[0][1]
        precision = next((each for each in ("int8", "bf16", "fp16") if options.get(f"trt_{each}_enable")), None)
        # TensorRT may cut the graph at a tensor that a derived profile says nothing of.
        return self._placed(self._create(PROFILE if derived else None, build), build, gpu, precision, "tensorrt")

    def _create(self, blamed_path: str | None, build: Build) -> Any:
        try:
            return create(self._start, build)
        except LoadError as error:
            if blamed_path is None:
                raise
            raise Unfit(blamed_path, str(error)) from None

    def _placed(
        self, inner: Any, build: Build, gpu: Gpu, precision: str | None = None, backend: Backend = "cuda"
    ) -> Opened:
        if placement := read_placement(inner):
            placement.check(is_required=self._source.spec.settings.device_type == "gpu")
            backend = backend if placement.uses_tensorrt else "cuda"
        session = self._session(inner, build, GPU_TOLERANCES[precision or self._source.traits.precision])
        return Opened(session, f"{backend}:{gpu.device_id}", placement.summary if placement else "")

    def _session(self, inner: Any, build: Build, tolerance: float = CPU_TOLERANCE) -> Session:
        source = self._source
        if source.snapshot is None:
            weights.detach(source.paths[1:])
        limits = Limits(source.traits.index_ranges, read_profiles(build.providers[0][1]))
        return Session(inner, source.spec, source.signature, limits, tolerance)

    def _answers(self, path: str, plain: Session) -> list[tuple[Arrays, Arrays]]:
        """Inputs, each with its answer from a session without the fast path. Only one session exists at a time."""
        find_canary(plain, self._source.spec)
        if not (samples := varied_inputs(plain)):
            raise Unfit(path, "the model accepts no made-up input to check it with; add a warmup.json")
        return [(inputs, plain.run(inputs)) for inputs in samples]

    def _matching(self, path: str, session: Session, answers: list[tuple[Arrays, Arrays]]) -> Session:
        for inputs, expected in answers:
            if isinstance(got := session.attempt(inputs), RunFailure):
                raise Unfit(path, f"the model fails with it: {got.message}")
            if change := first_difference(expected, got, session.tolerance):
                raise Unfit(path, f"{change} with it")
        return session


def _openvino_build(threads: int, rewritten: bytes | None) -> Build | None:
    """OpenVINO comes as a plug-in. None if it offers nothing for this CPU. Raises LoadError if it is not installed."""
    name, devices = _register_openvino()
    # Each device has a twin whose name ends in .AUTO, which may choose another.
    cpus = [each for each in devices if each.ep_name == name and each.ep_metadata.get("ov_device") == "CPU"]
    # Left to itself, it uses every core, and computes in BF16 where the CPU can.
    config = {"INFERENCE_NUM_THREADS": str(threads), "NUM_STREAMS": "1", "INFERENCE_PRECISION_HINT": "f32"}
    options = json.encode({"CPU": config | {"ENABLE_CPU_PINNING": "NO"}}).decode()
    return Build([(name, {"load_config": options})], rewritten, cpus[0], optimizes=False) if cpus else None


@functools.cache
def _register_openvino() -> tuple[str, list[Any]]:
    """The provider's name, and every provider's devices. A library may be registered only once."""
    try:
        package = importlib.import_module("onnxruntime_ep_openvino")
    except ModuleNotFoundError:
        raise LoadError("cpuAccelerator openvino needs an extra: pip install 'edge-infer[openvino]'") from None
    if not hasattr(onnxruntime, "register_execution_provider_library"):
        raise LoadError("cpuAccelerator openvino needs ONNX Runtime 1.23 or newer")
    onnxruntime.register_execution_provider_library(package.get_ep_name(), package.get_library_path())
    return package.get_ep_name(), onnxruntime.get_ep_devices()


def convert_to_fp16(model: Any, weights_folder: str) -> bytes:
    """Converts a `ModelProto`'s arithmetic to FP16, and keeps the types of its inputs and outputs."""
    # Both imports are slow, and few models need them.
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.load_external_data_for_model(model, weights_folder)
    return bytes(convert_float_to_float16(model, keep_io_types=True).SerializeToString())

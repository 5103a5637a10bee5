"""Takes a worker from its `Start` message to a Python model that has been initialised and warmed up."""

import contextlib
import importlib.machinery
import importlib.util
import json
import os
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from google.protobuf import json_format
from msgspec.structs import fields, replace

from edge.core.errors import EdgeError, LoadError, quoted
from edge.core.inference import Batching, GraphTraits, InferRequest, ModelFacts, PythonTraits
from edge.core.spec import DeclaredTensor, ModelSettings, ModelSpec
from edge.core.tensors import Signature, Tensor, TensorSpec
from edge.ipc.messages import Loaded, Start
from edge.ipc.python_messages import Request
from edge.repository.config.triton_config import declared_tensors
from edge.repository.config.triton_view import as_json
from edge.runtime.comparison import CPU_TOLERANCE
from edge.runtime.cuda.libraries import NoGpu, find_gpu
from edge.runtime.load.loading import sample_of
from edge.runtime.load.source import HandlerFiles, open_source, sidecar_hashes
from edge.runtime.load.stateful import as_first_step, declare_sequence_tensors
from edge.runtime.load.warmup import declared_tensor, pass_warmup_file, read_warmup_file
from edge.runtime.python import backend_utils
from edge.runtime.python.config import ModelConfig
from edge.runtime.python.front import Front
from edge.runtime.python.model import PythonModel
from edge.wire.triton_messages import model_config_pb2
from edge.wire.validate import check_request

_CLASS = "TritonPythonModel"
#: Settings that act on a graph or a session.
_ONNX_KEYS = (
    "handler", "padding", "padBatchTo", "customOps", "tensorrt", "precision", "cudaGraphs", "overlapCopies",
    "cudaOptions", "gpuMemoryLimitMB", "cpuAccelerator",
)  # fmt: skip


def load(start: Start, front: Front) -> tuple[PythonModel, Loaded]:
    """Raises LoadError."""
    _refuse_onnx_settings(start.spec.settings)
    source = open_source(start)
    spec, own_files, device = source.spec, HandlerFiles(source.snapshot), _device(start)
    with _described_failures(spec):
        model_class = _import(spec)
        known = start.facts and start.facts.traits.python
        config = model_config_pb2.ModelConfig.FromString(known.config if known else spec.triton_config)
        config.name = spec.name
        if not known and hasattr(model_class, "auto_complete_config"):
            config = _auto_completed(model_class, config)
        inputs, outputs = declared_tensors(config, Path(spec.folders[-1]))
        if spec.sequencing:
            inputs, outputs = declare_sequence_tensors(inputs, outputs, spec.sequencing, config.max_batch_size > 0)
        facts = ModelFacts(
            _signature(config, inputs, outputs),
            source.content_hash,
            _batching(config, spec),
            source.files,
            traits=GraphTraits(python=_traits(config)),
        )
        front.is_decoupled = facts.traits.is_decoupled
        instance = model_class()
        if hasattr(instance, "initialize"):
            instance.initialize(_arguments(start, spec, config, device))
        model = PythonModel(instance, spec.name, inputs, outputs, front.is_decoupled)
        answered, known_answers_held = _warm_up(model, spec, facts.signature)
    files_read = own_files.files_read()
    hashes = start.facts.sidecar_hashes if start.facts else sidecar_hashes(source, files_read)
    facts = replace(facts, sidecar_hashes=hashes)
    return model, Loaded(facts, device, "", known_answers_held, source.warnings, sample_of(answered))


def describe(error: BaseException, spec: ModelSpec) -> str:
    """The exception, and the last line of the model's own files that it passed. It names no folder of the server."""
    root = spec.folders[-1]
    frames = [each for each in traceback.extract_tb(error.__traceback__) if f"{root}/" in each.filename]
    place = f" (at {frames[-1].filename.partition(f'{root}/')[2]}, line {frames[-1].lineno})" if frames else ""
    words = [word if f"{root}/" not in word else word.partition(f"{root}/")[2] for word in str(error)[:2000].split(" ")]
    return f"{type(error).__name__}: {' '.join(words)}{place}".encode(errors="backslashreplace").decode()


@contextlib.contextmanager
def _described_failures(spec: ModelSpec) -> Iterator[None]:
    try:
        yield
    except LoadError:
        raise
    except (Exception, SystemExit) as error:
        traceback.print_exception(error)
        raise LoadError(describe(error, spec)) from None


def _refuse_onnx_settings(settings: ModelSettings) -> None:
    for field in fields(settings):
        if field.encode_name in _ONNX_KEYS and getattr(settings, field.name) != getattr(ModelSettings(), field.name):
            raise LoadError(f"{field.encode_name} is for ONNX models, and this is a Python model; remove it")


def _device(start: Start) -> str:
    """The one that the model is told to use."""
    settings = start.spec.settings
    if settings.device_type != "cpu":
        try:
            return f"cuda:{find_gpu(start.device_id, wraps=settings.device_ids == 'all')[1]}"
        except NoGpu:
            if settings.device_type == "gpu":
                raise
    return "cpu"


def _import(spec: ModelSpec) -> Any:
    """As in Triton, the version's folder is a package, and both it and the model's folder are on the path."""
    path = Path(spec.path)
    # A __pycache__ would look like a change to the model.
    sys.dont_write_bytecode = True
    sys.path += dict.fromkeys([str(path.parent), *spec.folders])
    # Code that began as a script may parse its arguments, and must not find the worker's.
    sys.argv[1:] = []
    sys.modules.update(dict.fromkeys(backend_utils.NAMES, backend_utils))
    backend_utils.model_dir = str(path.parent)
    name = spec.version.replace(".", "_")
    package = sys.modules[name] = ModuleType(name)
    package.__path__ = [str(path.parent)]
    loader = importlib.machinery.SourceFileLoader(f"{name}.{path.stem}", str(path))
    found = importlib.util.spec_from_file_location(loader.name, path, loader=loader)
    assert found
    module = sys.modules[loader.name] = importlib.util.module_from_spec(found)
    loader.exec_module(module)
    if not hasattr(getattr(module, _CLASS, None), "execute"):
        raise LoadError(f"{path.name} must define a class {_CLASS} with an execute method")
    return getattr(module, _CLASS)


def _auto_completed(model_class: Any, config: Any) -> Any:
    completed = model_class.auto_complete_config(ModelConfig(json.dumps(as_json(config))))
    if not isinstance(completed, ModelConfig):
        raise LoadError("auto_complete_config must return the pb_utils.ModelConfig that it was given")
    try:
        return json_format.ParseDict(completed.as_dict(), type(config)())
    except json_format.ParseError as error:
        raise LoadError(f"auto_complete_config: {str(error).splitlines()[0]}") from None


def _signature(config: Any, inputs: tuple[DeclaredTensor, ...], outputs: tuple[DeclaredTensor, ...]) -> Signature:
    if not (inputs or outputs):
        raise LoadError("it has no inputs and no outputs; declare them in config.pbtxt or in auto_complete_config")
    return Signature(
        tuple(TensorSpec(each.name, each.datatype, each.shape, each.optional) for each in inputs),
        tuple(TensorSpec(each.name, each.datatype, each.shape, classes=each.labels) for each in outputs),
        shares_rows=config.max_batch_size > 0,
        text_only=False,
        denies_batch_axis=config.max_batch_size == 0,
    )


def _traits(config: Any) -> PythonTraits:
    return PythonTraits(
        config.SerializeToString(deterministic=True),
        config.max_batch_size,
        tuple(each.name for each in config.input if each.allow_ragged_batch),
        config.model_transaction_policy.decoupled,
    )


def _batching(config: Any, spec: ModelSpec) -> Batching:
    most_rows, asked = config.max_batch_size, spec.settings.batch_size
    if not most_rows:
        return Batching(0, "the Triton config has a max_batch_size of 0, or none")
    if asked == 0:
        return Batching(0, spec.unbatched_reason or "batchSize is 0")
    if asked is None and config.WhichOneof("scheduling_choice") is None:
        return Batching(0, f"the Triton config has max_batch_size {most_rows} but no dynamic_batching")
    return Batching(min(asked or most_rows, most_rows), "the model is given a list of requests, as configured")


def _arguments(start: Start, spec: ModelSpec, config: Any, device: str) -> dict[str, str]:
    shown, kind = type(config)(), "CPU" if device == "cpu" else "GPU"
    shown.CopyFrom(config)
    if not shown.instance_group:
        shown.instance_group.add(name=spec.name, kind=f"KIND_{kind}", count=max(spec.settings.min_workers, 1))
    for index, group in enumerate(shown.instance_group):
        group.name, group.count = group.name or f"{spec.name}_{index}", group.count or 1
    if shown.HasField("dynamic_batching") and shown.max_batch_size and not shown.dynamic_batching.preferred_batch_size:
        shown.dynamic_batching.preferred_batch_size.append(shown.max_batch_size)
    return {
        "model_config": json.dumps(as_json(shown)),
        "model_instance_kind": kind,
        "model_instance_name": f"{shown.instance_group[0].name}_{start.worker_number}",
        "model_instance_device_id": device.partition(":")[2] or "0",
        "model_repository": os.fspath(spec.folders[-1]),
        "model_version": spec.version,
        "model_name": spec.name,
    }


def _warm_up(model: PythonModel, spec: ModelSpec, signature: Signature) -> tuple[list[Tensor], bool]:
    """Gives the inputs of the last request that it answered, and whether there were known answers."""
    answered: list[Tensor] = []

    def answer(inputs: list[Tensor]) -> list[Tensor]:
        given = Request(0, spec.name, spec.version, [], "", [], None, 0, {})
        request = model.request(given, [replace(each, data=memoryview(bytearray(each.data))) for each in inputs], None)
        sender = request.get_response_sender()
        if (response := model.execute([request])[0]) is None and sender.ended and sender.ended.wait():
            response = sender.kept[0] if sender.kept else None
        if response and (error := response.error()):
            raise LoadError(error.message())
        answered[:] = inputs
        return model.selector(given)(response) if response else []

    for warmup in spec.warmups:
        try:
            request = InferRequest(
                spec.name, "", as_first_step(list(map(declared_tensor, warmup.inputs)), spec, signature)
            )
            for _ in range(warmup.count):
                answer(check_request(request, signature))
        except EdgeError as error:
            raise LoadError(f"config.pbtxt: model_warmup {quoted(warmup.name)}: {error}") from None
    if file := read_warmup_file(spec, signature):
        file = replace(file, inputs=as_first_step(file.inputs, spec, signature))
        pass_warmup_file(file, spec.name, signature, answer, CPU_TOLERANCE)
    return answered, bool(file and file.expected)

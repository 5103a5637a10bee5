"""The Open Inference Protocol's routes other than inference: metadata, and Triton's extensions."""

from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import msgspec
from litestar import Response
from litestar.params import FromPath
from msgspec import Struct

from edge import __version__
from edge.api.responses import HttpRequest, headers_of
from edge.catalog.catalog import IndexEntry
from edge.core.errors import BadRequest, TooLarge, Unsupported, quoted
from edge.core.inference import ModelFacts
from edge.core.spec import ModelSpec
from edge.core.tensors import TensorSpec
from edge.front.context import Context
from edge.serving.engine import Engine
from edge.telemetry.statistics import Statistics, statistics
from edge.wire.compression import inflate
from edge.wire.framing import read_envelope
from edge.wire.schemas import ModelMetadata, ServerMetadata, TensorMetadata, TensorMetadataParameters

EXTENSIONS = [
    "classification",
    "sequence",
    "model_repository",
    "model_repository(unload_dependents)",
    "schedule_policy",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
    "trace",
]
#: What to tell a caller of each extension that Edge lacks.
UNSUPPORTED = {
    "cuda_shared_memory": "the cuda_shared_memory extension is not supported; send tensors in the request",
    "logging": "the logging extension is not supported; use --log-level and --log-format",
    "generate": "the generate extension is not supported; use /infer or /predictions",
}
_T = TypeVar("_T")
#: These bodies are decoded on the event loop.
_MAX_BODY_BYTES = 1 << 20


class IndexRequest(Struct, frozen=True):
    ready: bool = False


class ControlRequest(Struct, frozen=True):
    parameters: dict[str, Any] = {}


class Metadata:
    """The routes that only read. gRPC's methods of the same names use them too."""

    def __init__(self, context: Context) -> None:
        self._context = context

    async def server(self) -> ServerMetadata:
        settings = self._context.settings
        optional = ["system_shared_memory"] if settings.allow_client_shm else []
        return ServerMetadata(settings.id, __version__, EXTENSIONS + optional)

    async def model(self, model: FromPath[str], version: FromPath[str] = "") -> ModelMetadata:
        return await model_metadata(self._context.engine, model, version)

    async def config(self, model: FromPath[str], version: FromPath[str] = "") -> dict[str, Any]:
        """The settings in effect, as Triton's `ModelConfig`."""
        deployment, facts = await self._context.engine.describe(model, version)
        return await self._context.codec_threads.run(lambda: _config_json(deployment.spec, facts))

    async def all_statistics(self) -> Statistics:
        return statistics(self._context.engine)

    async def statistics(self, model: FromPath[str], version: FromPath[str] = "") -> Statistics:
        return statistics(self._context.engine, model, version)


class Repository:
    """Triton's model repository routes."""

    def __init__(self, context: Context) -> None:
        self._catalog = context.catalog

    async def index(self, request: HttpRequest) -> list[IndexEntry]:
        """The body is empty, or `{"ready": true}` for only those that can infer."""
        return await self._catalog.index((await decode_body(request, IndexRequest)).ready)

    async def load(self, request: HttpRequest, model: FromPath[str]) -> Response[bytes]:
        """The body is empty, or `{"parameters": {"config": "<JSON>", "force": true}}`. A failure changes nothing."""
        parameters = (await decode_body(request, ControlRequest)).parameters
        if not isinstance(force := parameters.get("force"), bool | None):
            raise BadRequest("parameters.force: expected true or false")
        await self._catalog.load(model, _config_override(parameters), force=bool(force))
        return Response(b"")

    async def unload(self, request: HttpRequest, model: FromPath[str]) -> Response[bytes]:
        """Cancels its pending loads, and returns once its workers have answered what they hold and exited."""
        with_members = (await decode_body(request, ControlRequest)).parameters.get("unload_dependents", False)
        if not isinstance(with_members, bool):
            raise BadRequest("parameters.unload_dependents: expected true or false")
        await self._catalog.unload(model, with_members=with_members)
        return Response(b"")


def refusal(extension: str) -> Callable[[], Awaitable[None]]:
    async def refuse() -> None:
        raise Unsupported(UNSUPPORTED[extension])

    return refuse


async def model_metadata(engine: Engine, name: str, version: str) -> ModelMetadata:
    servable, facts = await engine.describe(name, version)
    devices = servable.status().devices
    return ModelMetadata(
        name=name,
        versions=[version] if version else list(engine.versions(name)),
        platform="onnxruntime_onnx" if servable.spec.backend == "onnxruntime" else servable.spec.backend,
        inputs=[
            _tensor(spec, () if spec.optional else servable.spec.settings.columns) for spec in facts.signature.inputs
        ],
        outputs=[_tensor(spec) for spec in facts.signature.outputs],
        properties={
            "version": servable.spec.version,
            "content_hash": facts.content_hash,
            "device": devices,
            "batching": facts.batching.reason,
        },
    )


def _tensor(spec: TensorSpec, columns: tuple[str, ...] = ()) -> TensorMetadata:
    # The protocol has no way to say "any rank".
    shape = (-1,) if spec.shape is None else spec.shape
    parameters = TensorMetadataParameters(spec.classes, columns) if spec.classes or columns else None
    return TensorMetadata(spec.name, spec.datatype, shape, parameters)


def _config_json(spec: ModelSpec, facts: ModelFacts) -> dict[str, Any]:
    # protobuf is slow to import, which is why this runs on a thread.
    from edge.repository.config.triton_view import model_config_json

    return model_config_json(spec, facts)


async def decode_body(request: HttpRequest, kind: type[_T], topic: str = "repository") -> _T:
    try:
        body = inflate(await request.body(), headers_of(request).get(b"content-encoding", b""), _MAX_BODY_BYTES)
        return read_envelope(body if body.strip() else b"{}", msgspec.json.Decoder(kind))
    except TooLarge:
        raise TooLarge(f"the body of a {topic} call is over {_MAX_BODY_BYTES} bytes; files cannot be sent") from None
    except BadRequest as error:
        raise BadRequest(f"the body is not a valid {topic} request: {error}") from None


def _config_override(parameters: dict[str, Any]) -> str | None:
    for key in parameters:
        if key.startswith("file:"):
            raise Unsupported("sending model files with a load call is not supported; copy them to the repository")
        if key not in ("config", "force"):
            raise BadRequest(f"unknown load parameter {quoted(key)}; there are config and force")
    config = parameters.get("config")
    if config is not None and not isinstance(config, str):
        raise BadRequest("parameters.config: expected the model's config as a string of JSON")
    return config or None

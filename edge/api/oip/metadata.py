"""Server and model metadata."""

from litestar import get
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath

from edge import __version__
from edge.api.context import Context
from edge.api.oip.inference import MODEL_PATHS
from edge.core.tensors import TensorSpec
from edge.serving.engine import Engine
from edge.wire.schemas import ModelMetadata, ServerMetadata, TensorMetadata, TensorMetadataParameters

EXTENSIONS = [
    "classification",
    "model_repository",
    "model_configuration",
    "binary_tensor_data",
    "parameters",
    "statistics",
]


def server_metadata(context: Context) -> ServerMetadata:
    return ServerMetadata(context.settings.id, __version__, EXTENSIONS)


async def model_metadata(engine: Engine, name: str, version: str) -> ModelMetadata:
    deployment, facts = await engine.describe(name, version)
    devices = sorted({worker.row.device for worker in deployment.pool.workers} - {""})
    return ModelMetadata(
        name=name,
        versions=[version] if version else list(engine.versions(name)),
        platform="onnxruntime_onnx",
        inputs=[_tensor(spec) for spec in facts.signature.inputs],
        outputs=[_tensor(spec) for spec in facts.signature.outputs],
        properties={"content_hash": facts.content_hash, "device": ",".join(devices), "batching": facts.batching.reason},
    )


def _tensor(spec: TensorSpec) -> TensorMetadata:
    # The protocol has no way to say "any rank".
    shape = (-1,) if spec.shape is None else spec.shape
    return TensorMetadata(
        spec.name, spec.datatype, shape, (spec.classes and TensorMetadataParameters(spec.classes)) or None
    )


def routes(context: Context) -> list[HTTPRouteHandler]:
    @get("/v2", tags=["Metadata"], summary="Server metadata")
    async def server() -> ServerMetadata:
        return server_metadata(context)

    @get(list(MODEL_PATHS), tags=["Metadata"], summary="Model metadata")
    async def describe_model(model: FromPath[str], version: FromPath[str] = "") -> ModelMetadata:
        return await model_metadata(context.engine, model, version)

    return [server, describe_model]

"""Triton's extensions that only read (model configuration, statistics), and the refusal of those that Edge lacks."""

from typing import Any

from litestar import get, route
from litestar.handlers import HTTPRouteHandler
from litestar.params import FromPath

from edge.api.context import Context
from edge.api.oip.inference import MODEL_PATHS
from edge.core.errors import Unsupported
from edge.core.inference import ModelFacts
from edge.core.spec import ModelSpec
from edge.telemetry.statistics import Statistics, statistics

#: What to tell a caller of each extension that Edge lacks.
UNSUPPORTED = {
    "system_shared_memory": "the system_shared_memory extension is not supported; send tensors in the request",
    "cuda_shared_memory": "the cuda_shared_memory extension is not supported; send tensors in the request",
    "trace": "the trace extension is not supported; timings are in the statistics and the Server-Timing header",
    "logging": "the logging extension is not supported; use --log-level and --log-format",
    "generate": "the generate extension is not supported; use /infer or /predictions",
}
_REGION_PATHS = (
    "status",
    "unregister",
    *(f"region/{{region:str}}/{act}" for act in ("status", "register", "unregister")),
)
_UNSUPPORTED_PATHS = {
    "system_shared_memory": [f"/v2/systemsharedmemory/{path}" for path in _REGION_PATHS],
    "cuda_shared_memory": [f"/v2/cudasharedmemory/{path}" for path in _REGION_PATHS],
    "trace": ["/v2/trace/setting", f"{MODEL_PATHS[0]}/trace/setting"],
    "logging": ["/v2/logging"],
    "generate": [f"{path}/{verb}" for path in MODEL_PATHS for verb in ("generate", "generate_stream")],
}


def routes(context: Context) -> list[HTTPRouteHandler]:
    engine = context.engine

    @get([f"{path}/config" for path in MODEL_PATHS], tags=["Metadata"], summary="Model configuration")
    async def config(model: FromPath[str], version: FromPath[str] = "") -> dict[str, Any]:
        """The settings in effect, as Triton's `ModelConfig`."""
        deployment, facts = await engine.describe(model, version)
        return await context.codec_threads.run(lambda: _config_json(deployment.spec, facts))

    @get("/v2/models/stats", tags=["Metadata"], summary="Statistics of all models")
    async def all_statistics() -> Statistics:
        return statistics(engine)

    @get([f"{path}/stats" for path in MODEL_PATHS], tags=["Metadata"], summary="Model statistics")
    async def model_statistics(model: FromPath[str], version: FromPath[str] = "") -> Statistics:
        return statistics(engine, model, version)

    return [config, all_statistics, model_statistics, *map(_refusal, _UNSUPPORTED_PATHS)]


def _refusal(extension: str) -> HTTPRouteHandler:
    @route(_UNSUPPORTED_PATHS[extension], http_method=["GET", "POST"], include_in_schema=False)
    async def refuse() -> None:
        raise Unsupported(UNSUPPORTED[extension])

    return refuse


def _config_json(spec: ModelSpec, facts: ModelFacts) -> dict[str, Any]:
    # protobuf is slow to import, which is why this runs on a thread.
    from edge.repository.config.triton_view import model_config_json

    return model_config_json(spec, facts)

"""The methods of Triton's gRPC service other than inference."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec

from edge.api.grpc.inference import check_version
from edge.api.oip import UNSUPPORTED, Metadata, model_metadata
from edge.api.trace_settings import TraceRoutes
from edge.core.errors import BadRequest, Unsupported, quoted
from edge.core.inference import ModelFacts
from edge.core.spec import ModelSpec
from edge.front.client_memory import RegionStatus
from edge.front.context import Context
from edge.serving.health import why_model_not_ready, why_not_ready
from edge.telemetry.statistics import statistics
from edge.wire.triton_messages import service_pb2

SERVICE = "inference.GRPCInferenceService"
#: From a parsed message to its reply.
Answer = Callable[[Any], Awaitable[Any]]

_REGION_ACTS = ("Status", "Register", "Unregister")
_EXTENSION_OF = {
    **{f"CudaSharedMemory{act}": "cuda_shared_memory" for act in _REGION_ACTS},
    "LogSettings": "logging",
}


def control_methods(context: Context) -> dict[str, tuple[Answer, str]]:
    """By name, each method and the key that it needs."""
    control = _Control(context)
    return {
        "ServerLive": (control.server_live, "none"),
        "ServerReady": (control.server_ready, "none"),
        "ModelReady": (control.model_ready, "none"),
        "ServerMetadata": (control.server_metadata, "use"),
        "ModelMetadata": (control.model_metadata, "use"),
        "ModelConfig": (control.model_config, "use"),
        "ModelStatistics": (control.model_statistics, "use"),
        "RepositoryIndex": (control.repository_index, "use"),
        "RepositoryModelLoad": (control.load, "change"),
        "RepositoryModelUnload": (control.unload, "change"),
        "SystemSharedMemoryStatus": (control.region_status, "use"),
        "SystemSharedMemoryRegister": (control.register_region, "change"),
        "SystemSharedMemoryUnregister": (control.unregister_region, "change"),
        "TraceSetting": (control.trace_setting, "change"),
        **{name: (_refusal(extension), "use") for name, extension in _EXTENSION_OF.items()},
    }


class _Control:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._engine = context.engine

    async def server_live(self, request: Any) -> Any:
        return service_pb2.ServerLiveResponse(live=True)

    async def server_ready(self, request: Any) -> Any:
        reason = why_not_ready(self._engine, self._context.settings.strict_readiness)
        return service_pb2.ServerReadyResponse(ready=not reason)

    async def model_ready(self, request: Any) -> Any:
        reason = why_model_not_ready(self._engine, request.name, request.version)
        return service_pb2.ModelReadyResponse(ready=not reason)

    async def server_metadata(self, request: Any) -> Any:
        return service_pb2.ServerMetadataResponse(**msgspec.to_builtins(await Metadata(self._context).server()))

    async def model_metadata(self, request: Any) -> Any:
        check_version(self._engine, request.name, request.version)
        metadata = await model_metadata(self._engine, request.name, request.version)
        inputs, outputs = (
            [{"name": tensor.name, "datatype": tensor.datatype, "shape": tensor.shape} for tensor in tensors]
            for tensors in (metadata.inputs, metadata.outputs)
        )
        return service_pb2.ModelMetadataResponse(
            name=metadata.name, versions=metadata.versions, platform=metadata.platform, inputs=inputs, outputs=outputs
        )

    async def model_config(self, request: Any) -> Any:
        check_version(self._engine, request.name, request.version)
        deployment, facts = await self._engine.describe(request.name, request.version)
        return await self._context.codec_threads.run(lambda: _config_response(deployment.spec, facts))

    async def model_statistics(self, request: Any) -> Any:
        check_version(self._engine, request.name, request.version)
        found = statistics(self._engine, request.name, request.version)
        return service_pb2.ModelStatisticsResponse(**msgspec.to_builtins(found))

    async def repository_index(self, request: Any) -> Any:
        _refuse_repository_name(request)
        response = service_pb2.RepositoryIndexResponse()
        for entry in await self._context.catalog.index(request.ready):
            response.models.add(name=entry.name, version=entry.version, state=entry.state, reason=entry.reason)
        return response

    async def load(self, request: Any) -> Any:
        _refuse_repository_name(request)
        for name in request.parameters:
            if name.startswith("file:"):
                raise Unsupported(f"parameter {quoted(name)} is not supported; copy model files to the repository")
            if name not in ("config", "force"):
                raise BadRequest(f"unknown load parameter {quoted(name)}; there are config and force")
        config_json = None
        if "config" in request.parameters:
            if not request.parameters["config"].HasField("string_param"):
                raise BadRequest("parameter 'config' must be a string_param that holds JSON")
            config_json = request.parameters["config"].string_param or None
        force = request.parameters.get("force")
        if force is not None and not force.HasField("bool_param"):
            raise BadRequest("parameter 'force' must be a bool_param")
        await self._context.catalog.load(request.model_name, config_json, force=force is not None and force.bool_param)
        return service_pb2.RepositoryModelLoadResponse()

    async def unload(self, request: Any) -> Any:
        _refuse_repository_name(request)
        with_members = "unload_dependents" in request.parameters and request.parameters["unload_dependents"].bool_param
        await self._context.catalog.unload(request.model_name, with_members=with_members)
        return service_pb2.RepositoryModelUnloadResponse()

    async def trace_setting(self, request: Any) -> Any:
        changes = {name: list(setting.value) for name, setting in request.settings.items()}
        shown = TraceRoutes(self._context).apply(request.model_name, changes)
        settings = {name: {"value": [it] if isinstance(it, str) else it} for name, it in shown.items()}
        return service_pb2.TraceSettingResponse(settings=settings)

    async def region_status(self, request: Any) -> Any:
        regions = {each.name: msgspec.to_builtins(each) for each in self._context.client_memory.status(request.name)}
        return service_pb2.SystemSharedMemoryStatusResponse(regions=regions)

    async def register_region(self, request: Any) -> Any:
        self._context.client_memory.register(RegionStatus(request.name, request.key, request.offset, request.byte_size))
        return service_pb2.SystemSharedMemoryRegisterResponse()

    async def unregister_region(self, request: Any) -> Any:
        self._context.client_memory.unregister(request.name)
        return service_pb2.SystemSharedMemoryUnregisterResponse()


def _refusal(extension: str) -> Answer:
    async def refuse(request: Any) -> Any:
        raise Unsupported(UNSUPPORTED[extension])

    return refuse


def _refuse_repository_name(request: Any) -> None:
    if request.repository_name:
        raise Unsupported("'repository_name' is not supported; leave it empty")


def _config_response(spec: ModelSpec, facts: ModelFacts) -> Any:
    # The config reader is slow to import, which is why this runs on a thread.
    from edge.repository.config.triton_view import model_config

    return service_pb2.ModelConfigResponse(config=model_config(spec, facts))

"""The route table. HTTP connections, the Litestar app and the OpenAPI document are all built from it."""

from functools import partial
from typing import Annotated, Any

from msgspec import Meta, structs

from edge.api.health import Health
from edge.api.oip import UNSUPPORTED, ControlRequest, IndexRequest, Metadata, Repository, refusal
from edge.api.pages import Pages
from edge.api.shared_memory import RegisterRequest, SharedMemory
from edge.api.texts import text_routes
from edge.api.torchserve.management import ManagementRoutes
from edge.api.torchserve.management_forms import Registration, Scaling
from edge.api.trace_settings import TraceChanges, TraceRoutes
from edge.api.traffic import TrafficForm, TrafficRoutes
from edge.core.inference import HTTP_INFER, HTTP_PREDICTIONS
from edge.front.context import Context
from edge.front.routing import Doc, Route
from edge.wire import predictions
from edge.wire.framing import HEADER_LENGTH
from edge.wire.oip import InferEndpoint
from edge.wire.schemas import InferenceRequest, InferenceResponse

GET, READ, POST, PUT, DELETE = (b"GET",), (b"GET", b"HEAD"), (b"POST",), (b"PUT",), (b"DELETE",)
_JSON, _BINARY = "application/json", "application/octet-stream"

_INFER = Doc(
    "Inference",
    "Infer",
    f"With `{HEADER_LENGTH}`, that many bytes of JSON are followed by binary tensors.",
    body={_JSON: InferenceRequest, _BINARY: bytes},
    reply={_JSON: InferenceResponse, _BINARY: bytes},
    headers={HEADER_LENGTH: Annotated[int, Meta(ge=0, description="The size of the JSON before binary tensors.")]},
    errors={
        400: "The request is malformed, does not match the model, or has values that the model rejects.",
        404: "No such model or version.",
        413: "The body is over `--http-max-input-size`.",
        500: "This request crashes the model.",
        503: "The queue is full, the wait was too long, or the model is down. Try again.",
        504: "This request outruns `responseTimeout`.",
    },
)
_PREDICT = Doc(
    "Inference",
    "Predict",
    "Takes a file for a model with a handler, and JSON or a table for any other: raw, or in the form field `data`. "
    "GET is only for a handler that allows it.",
    body={
        _JSON: Any,
        _BINARY: bytes,
        "text/csv": str,
        "application/x-ndjson": str,
        "multipart/form-data": {"data": bytes},
    },
    reply={_JSON: Any, "*/*": bytes},
)
_TRAFFIC = ("/models/{model}/traffic",)
_SHARED_MEMORY = ("status", "unregister", *(f"region/{{region}}/{act}" for act in ("status", "register", "unregister")))
_TRACE_PATHS = ("/v2/trace/setting", "/v2/models/{model}/trace/setting")
_UNSUPPORTED_PATHS = {
    "cuda_shared_memory": [f"/v2/cudasharedmemory/{path}" for path in _SHARED_MEMORY],
    "logging": ["/v2/logging"],
    "generate": [
        f"/v2/models/{{model}}{version}/{verb}"
        for version in ("", "/versions/{version}")
        for verb in ("generate", "generate_stream")
    ],
}


def route_table(context: Context) -> list[Route]:
    """A path is judged by the first row that matches it."""
    routes: list[Route] = []
    health, metadata, repository = Health(context), Metadata(context), Repository(context)
    management, pages = ManagementRoutes(context), Pages(context, routes)
    shared, tracing = SharedMemory(context), TraceRoutes(context)
    traffic = TrafficRoutes(context)
    probe = partial(Route, READ, area="health", key="none")
    page = partial(Route, READ, area="page", key="none")
    torchserve = partial(Route, encode_error=predictions.encode_error)
    manage = partial(torchserve, area="management")
    control = partial(Route, POST, area="management")
    versions = ("/models/{model}", "/models/{model}/{version}")
    # fmt: off
    routes += [
        Route(POST, _model("/infer"), InferEndpoint(HTTP_INFER), _INFER, "inference"),
        torchserve(POST + PUT + GET, ("/predictions/{model}", "/predictions/{model}/{version}"),
                   predictions.PredictionsEndpoint(HTTP_PREDICTIONS), _PREDICT, "inference"),
        *text_routes(context),

        probe(("/v2/health/live",), health.live, Doc("Health", "The front is running")),
        probe(("/v2/health/ready",), health.ready, _question("The server can infer now", 503)),
        probe(_model("/ready"), health.model_ready, _question("A model can infer now", 503)),
        probe(("/ping",), health.ping, _question("Every model has its workers, or is recovering", 500),
              encode_error=predictions.encode_error),
        Route(GET, ("/metrics",), health.metrics, Doc("Health", "Prometheus metrics", reply={"text/plain": str},
              query={"name[]": list[str]}), "metrics", "none"),

        Route(GET, ("/v2",), metadata.server, Doc("Metadata", "Server metadata")),
        Route(GET, ("/v2/models/stats",), metadata.all_statistics, Doc("Metadata", "Statistics of all models")),
        Route(GET, _model(""), metadata.model, Doc("Metadata", "Model metadata")),
        Route(GET, _model("/config"), metadata.config, Doc("Metadata", "Model configuration")),
        Route(GET, _model("/stats"), metadata.statistics, Doc("Metadata", "Model statistics")),
        *(Route(GET + POST, tuple(_UNSUPPORTED_PATHS[name]), refusal(name)) for name in UNSUPPORTED),

        Route(GET, _TRACE_PATHS, tracing.read, Doc("Tracing", "Trace settings")),
        Route(POST, _TRACE_PATHS, tracing.change,
              Doc("Tracing", "Change trace settings", body={_JSON: TraceChanges}, is_body_optional=True), key="change"),

        Route(GET, _regions("status"), shared.status, Doc("Shared memory", "Registered regions")),
        Route(POST, _regions("register")[1:], shared.register,
              Doc("Shared memory", "Register a region", body={_JSON: RegisterRequest}, reply={}), key="change"),
        Route(POST, _regions("unregister"), shared.unregister,
              Doc("Shared memory", "Unregister regions", reply={}), key="change"),

        control(("/v2/repository/index",), repository.index, _control("List models and their states", IndexRequest)),
        control(("/v2/repository/models/{model}/load",), repository.load,
                _control("Load or reload a model", ControlRequest, reply={}), key="change"),
        control(("/v2/repository/models/{model}/unload",), repository.unload,
                _control("Unload a model", ControlRequest, reply={}), key="change"),

        manage(GET, ("/models",), management.list_models,
               Doc("Management", "List the models", query={"limit": str, "next_page_token": str})),
        manage(POST, ("/models",), management.register, _change("Register a model", Registration), key="change"),
        manage(GET, _TRAFFIC, traffic.show, Doc("Management", "Show a model's split and shadow")),
        manage(PUT, _TRAFFIC, traffic.change,
               Doc("Management", "Split or shadow a model's traffic", body={_JSON: TrafficForm}), key="change"),
        manage(DELETE, _TRAFFIC, traffic.forget, Doc("Management", "Forget a saved split"), key="change"),
        manage(GET, versions, management.describe, Doc("Management", "Describe a model")),
        manage(PUT, versions, management.scale, _change("Scale or tune a model", Scaling), key="change"),
        manage(DELETE, versions, management.unregister, Doc("Management", "Unregister a version"), key="change"),
        manage(PUT, ("/models/{model}/{version}/set-default",), management.set_default,
               Doc("Management", "Choose a model's default version"), key="change"),

        Route(GET, ("/status",), pages.status, Doc("Status", "Models, workers and running totals")),
        Route(GET, ("/openapi.json",), pages.openapi),
        page(("/",), pages.status_page),
        page(("/docs",), pages.reference_page),
        page(("/static/{name}",), pages.static_file),

        Route((), ("/v2/repository", "/v2/repository/*"), None, area="management"),
        manage((), ("/models/*",), None),
        torchserve((), ("/models*", "/ping*", "/predictions*"), None),
    ]
    # fmt: on
    return routes


def _model(ending: str) -> tuple[str, ...]:
    return f"/v2/models/{{model}}{ending}", f"/v2/models/{{model}}/versions/{{version}}{ending}"


def _regions(act: str) -> tuple[str, ...]:
    return f"/v2/systemsharedmemory/{act}", f"/v2/systemsharedmemory/region/{{region}}/{act}"


def _question(summary: str, status_for_no: int) -> Doc:
    return Doc("Health", summary, statuses={status_for_no: "No, with the reason."})


def _control(summary: str, body: type, reply: dict[str, Any] | None = None) -> Doc:
    return Doc("Repository", summary, body={_JSON: body}, is_body_optional=True, reply=reply)


def _change(summary: str, body: Any) -> Doc:
    """Each field of the body may be in the query instead, and `synchronous` chooses between two statuses."""
    fields = structs.fields(body)
    query = {each.name: Annotated[each.type, Meta(extra_json_schema={"default": each.default})] for each in fields}
    accepted = {202: "Accepted. Without `synchronous`, workers start afterwards."}
    return Doc("Management", summary, body={_JSON: body}, is_body_optional=True, query=query, statuses=accepted)

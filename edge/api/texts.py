"""The routes of OpenAI's, TEI's and Cohere's APIs: their rows, the choice of a model, and those that only describe."""

import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from litestar import Response
from litestar.params import FromPath
from msgspec import Meta, Struct

from edge import __version__
from edge.api.responses import HttpRequest, headers_of
from edge.core.errors import BadRequest, ModelNotFound, Unavailable, quoted
from edge.core.texts import EMBEDDER, MAX_TEXTS, TEXT_TASKS
from edge.front.context import Context
from edge.front.routing import Doc, Route
from edge.repository.sources import hub_address
from edge.serving.health import why_not_ready
from edge.serving.servable import Servable
from edge.wire import cohere, openai, tei

_JSON, _TAG = "application/json", "Text"
_MODEL = {"model": Annotated[str, Meta(description="Needed only where several models could answer.")]}
_ERRORS = {
    400: "The request is malformed or empty, or is for another kind of model.",
    404: "No such model.",
    413: f"Over {MAX_TEXTS} texts, or too large in another way.",
    503: "The queue is full, the wait was too long, or the model is down. Try again.",
}
_MOST_NAMES = 8
_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class OpenAIModel(Struct, frozen=True):
    id: str
    created: Annotated[int, Meta(description="When the server started.")]
    object: Literal["model"] = "model"
    owned_by: str = "edge"


class OpenAIModels(Struct, frozen=True):
    data: list[OpenAIModel]
    object: Literal["list"] = "list"


class TeiInfo(Struct, frozen=True):
    model_id: str
    served_model_name: str
    model_dtype: str
    model_type: dict[str, dict[str, Any]]
    max_concurrent_requests: int
    max_input_length: int
    max_batch_tokens: int
    max_batch_requests: int
    max_client_batch_size: int
    auto_truncate: bool
    tokenization_workers: int
    version: str
    model_sha: str | None = None


class TextModels:
    """The served models that have a text task."""

    def __init__(self, context: Context) -> None:
        self._context, self._engine = context, context.engine
        self._started = int(time.time())

    def choose(self, name: str, tasks: Sequence[str]) -> str:
        """A `ChooseModel`. It only reads the router, so any thread may call it."""
        if not name:
            return self._only(tasks)
        servable = self._named(name, tasks)
        spec = servable.spec
        if spec.task in tasks:
            return spec.name
        if spec.task or spec.settings.handler:
            why = f"it has the {'handler' if spec.settings.handler else 'task'} {spec.settings.handler or spec.task}"
        elif not spec.settings.detect_task:
            why = "its detectTask is false"
        else:
            why = "it has no handler, and no tokenizer and config.json beside it show that it is one"
        raise BadRequest(f"model '{spec.name}' is no {tasks[0]}: {why}")

    async def list_models(self) -> OpenAIModels:
        """The models that have a text task."""
        return OpenAIModels([OpenAIModel(each.spec.name, self._started) for each in self._able(TEXT_TASKS)])

    async def describe(self, model: FromPath[str], owner: FromPath[str] = "") -> OpenAIModel:
        return OpenAIModel(self.choose(f"{owner}/{model}" if owner else model, TEXT_TASKS), self._started)

    async def info(self, request: HttpRequest) -> TeiInfo:
        """Loads a model that loads on demand."""
        name = request.query_params.get("model", "")
        name = name or self._only_of(self._able(TEXT_TASKS) or self._doing(TEXT_TASKS), "text model")
        servable, facts = await self._engine.describe(self.choose(name, TEXT_TASKS))
        spec, task = servable.spec, facts.task
        if task is None or task.problem:
            raise BadRequest(f"model '{spec.name}' cannot work as {spec.task}: {task.problem if task else 'reloaded'}")
        labels = {"id2label": dict(enumerate(task.labels)), "label2id": {x: n for n, x in enumerate(task.labels)}}
        kind = task.name.removeprefix("text_")
        return TeiInfo(
            model_id=_repository(servable) or spec.name,
            served_model_name=spec.name,
            model_dtype=_DTYPES["fp16" if spec.settings.precision == "fp16" else facts.traits.precision],
            model_type={"embedding": {"pooling": task.pooling}} if task.name == EMBEDDER else {kind: labels},
            max_concurrent_requests=spec.settings.job_queue_size,
            max_input_length=task.max_tokens,
            max_batch_tokens=task.max_batch_tokens,
            max_batch_requests=facts.batching.size or 1,
            max_client_batch_size=MAX_TEXTS,
            auto_truncate=spec.settings.handler_options.get("truncate") is True,
            tokenization_workers=servable.status().loaded_workers,
            version=__version__,
        )

    async def health(self, request: HttpRequest) -> Response[tei.TeiError | None]:
        """As `/v2/health/ready`, in TEI's form."""
        if not (reason := why_not_ready(self._engine, self._context.settings.strict_readiness)):
            return Response(None)
        shown = reason if self._context.access.may_use(headers_of(request)) else "unhealthy"
        return Response(tei.TeiError(shown, "Unhealthy"), status_code=503, headers={"retry-after": "1"})

    def _named(self, name: str, tasks: Sequence[str]) -> Servable:
        """A model from the hub also answers to `owner/repo`."""
        try:
            return self._engine.find(name)
        except ModelNotFound:
            namesakes = [each for each in self._doing(TEXT_TASKS) if _repository(each) == name]
        if len(namesakes) == 1:
            return namesakes[0]
        raise ModelNotFound(f"there is no model {quoted(name)}; this route has {_names(self._able(tasks))}")

    def _only(self, tasks: Sequence[str]) -> str:
        for task in tasks:
            if able := self._able([task]):
                return self._only_of(able, task)
        # One with a problem will say what that is.
        return self._only_of(self._doing(tasks), tasks[0])

    def _only_of(self, candidates: list[Servable], kind: str) -> str:
        if len(candidates) == 1:
            return candidates[0].spec.name
        if candidates:
            raise BadRequest(f"several models could answer; name one with ?model=NAME, from {_names(candidates)}")
        raise ModelNotFound(f"no {kind} is served")

    def _able(self, tasks: Sequence[str]) -> list[Servable]:
        """Without those whose load has shown that they take only tensors."""
        return [each for each in self._doing(tasks) if each.facts is None or each.facts.working_task]

    def _doing(self, tasks: Sequence[str]) -> list[Servable]:
        found = []
        for name in self._engine.names():
            try:
                servable = self._engine.find(name)
            except (ModelNotFound, Unavailable):
                continue  # It was unloaded while a thread was here.
            if servable.spec.task in tasks:
                found.append(servable)
        return found


def text_routes(context: Context) -> list[Route]:
    models = TextModels(context)
    get, post = partial(Route, (b"GET",), area="inference"), partial(Route, (b"POST",), area="inference")
    errors = {openai: openai.OpenAIError, tei: tei.TeiError, cohere: cohere.CohereError}

    def infer(path: str, dialect: Any, endpoint: Any, summary: str, body: Any, reply: Any) -> Route:
        doc = Doc(
            _TAG, summary, body={_JSON: body}, reply={_JSON: reply}, query=_MODEL, errors=_ERRORS, error=errors[dialect]
        )
        return post((path,), endpoint(path[1:], models.choose), doc, encode_error=dialect.encode_error)

    # fmt: off
    return [
        infer("/v1/embeddings", openai, openai.EmbeddingsEndpoint, "Embed, as OpenAI",
              openai.EmbeddingsRequest, openai.Embeddings),
        infer("/embed", tei, tei.EmbedEndpoint, "Embed, as TEI", tei.EmbedRequest, list[list[float]]),
        infer("/rerank", tei, tei.RerankEndpoint, "Rerank, as TEI", tei.RerankRequest, list[tei.Rank]),
        infer("/predict", tei, tei.PredictEndpoint, "Classify, as TEI",
              tei.PredictRequest, list[tei.Prediction | list[tei.Prediction]]),
        infer("/v1/rerank", cohere, cohere.RerankV1Endpoint, "Rerank, as Cohere's v1",
              cohere.RerankV1Request, cohere.Reranking),
        infer("/v2/rerank", cohere, cohere.RerankV2Endpoint, "Rerank, as Cohere's v2",
              cohere.RerankV2Request, cohere.Reranking),

        get(("/v1/models",), models.list_models, Doc(_TAG, "List models, as OpenAI", error=openai.OpenAIError),
            encode_error=openai.encode_error),
        get(("/v1/models/{model}", "/v1/models/{owner}/{model}"), models.describe,
            Doc(_TAG, "One model, as OpenAI", error=openai.OpenAIError), encode_error=openai.encode_error),
        get(("/info",), models.info, Doc(_TAG, "Describe a model, as TEI", query=_MODEL, error=tei.TeiError),
            encode_error=tei.encode_error),
        Route((b"GET", b"HEAD"), ("/health",), models.health,
              Doc("Health", "The server can infer now, as TEI", statuses={503: "No, with the reason."}),
              "health", "none"),
        Route((), ("/v1/*",), None, encode_error=openai.encode_error),
    ]
    # fmt: on


def _repository(servable: Servable) -> str:
    origin = servable.spec.origin
    return hub_address.parse(origin).repo if origin.startswith(hub_address.SCHEME) else ""


def _names(servables: list[Servable]) -> str:
    names = ", ".join(f"'{each.spec.name}'" for each in servables[:_MOST_NAMES])
    return (names or "none") + ", ..." * (len(servables) > _MOST_NAMES)

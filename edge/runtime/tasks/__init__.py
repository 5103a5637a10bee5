"""Private: puts a handler around a model, so that it takes files and gives replies."""

from collections.abc import Iterator
from contextlib import contextmanager

from edge.core.errors import LoadError
from edge.core.spec import ModelSpec
from edge.handler import BadInput
from edge.runtime.model import Model, RunFailure
from edge.runtime.tasks.custom import load_custom
from edge.runtime.tasks.pipeline import HandledModel


def load(spec: ModelSpec, model: Model) -> HandledModel:
    """Raises `LoadError`. A built-in handler has answered a real file by the time this returns."""
    name = spec.settings.handler or ""
    try:
        if name == "image_classifier":
            with _needing(name, modules=("PIL",), extra="vision"):
                from edge.runtime.tasks.image_classifier import ImageClassifier
            classifier = ImageClassifier(spec, model)
            return _tried(HandledModel(spec, model, classifier), name, classifier.sample())
        if name == "object_detector":
            with _needing(name, modules=("PIL",), extra="vision"):
                from edge.runtime.tasks.object_detector import ObjectDetector
            detector = ObjectDetector(spec, model)
            return _tried(HandledModel(spec, model, detector), name, detector.sample())
        if name == "text_embedder":
            with _needing(name, modules=("safetensors", "tokenizers"), extra="text"):
                from edge.runtime.tasks.text_embedder import TextEmbedder
            embedder = TextEmbedder(spec, model)
            return _tried(HandledModel(spec, model, embedder), name, embedder.sample())
    except (RunFailure, BadInput) as failure:
        raise LoadError(f"handler {name} could not answer a sample: {failure}") from failure
    return HandledModel(spec, model, load_custom(spec))


@contextmanager
def _needing(handler: str, *, modules: tuple[str, ...], extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in modules:
            raise
        raise LoadError(f"handler {handler} needs an extra: pip install 'edge-infer[{extra}]'") from error


def _tried(handled: HandledModel, name: str, sample: bytes) -> HandledModel:
    _, failures = handled.answer_files([sample])
    if failures:
        raise LoadError(f"handler {name} could not answer a sample: {failures[0].message}")
    return handled

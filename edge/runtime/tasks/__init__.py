"""Private: puts a handler around a model, so that it takes files or texts and gives replies."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from msgspec import structs

from edge.core.errors import LoadError
from edge.core.spec import ModelSpec
from edge.core.task import TASK_INPUT, Task
from edge.core.texts import TEXT_TASKS
from edge.handler import BadInput
from edge.runtime.model import Model, RunFailure
from edge.runtime.runner import Handled
from edge.runtime.tasks.custom import load_custom
from edge.runtime.tasks.pipeline import HandledModel

_EXTRAS = {"PIL": "vision", "safetensors": "text", "tokenizers": "text"}


class WithTask(NamedTuple):
    #: Takes files.
    handled: HandledModel
    task: Task | None = None
    #: Takes the requests of the task's signature, if it has one.
    task_model: Handled | None = None


def load(spec: ModelSpec, model: Model, *, on_gpu: bool = False, overlaps: bool = False) -> WithTask:
    """For a model's `handler`. Raises LoadError. A built-in one has answered a real file by the time this returns."""
    name = spec.settings.handler or ""
    if name.endswith(".py"):
        handled = HandledModel(spec, model, load_custom(spec))
        return WithTask(handled, Task("", allows_get=True) if handled.allows_get else None)
    with _explained(name):
        handler = _built_in(name)(spec, model)
        handled = HandledModel(spec, model, handler)
        if failures := handled.answer_files([handler.sample()])[1]:
            raise BadInput(failures[0].message)
    if name not in TEXT_TASKS:
        return WithTask(handled, Task(name))
    from edge.runtime.tasks.text_batches import TextBatches

    texts = TextBatches(handler, on_gpu=on_gpu, overlaps=overlaps)
    return WithTask(handled, texts.task, texts)


def load_found(spec: ModelSpec, model: Model, *, on_gpu: bool, overlaps: bool = False) -> tuple[Task, Handled]:
    """For the task that the files of a model with no handler suggest. Whatever goes wrong, it raises LoadError.

    A handler of files keeps its signature, except that its first input is called TASK_INPUT.
    """
    # Without a handler, `batchSize` counts the graph's rows.
    settings = structs.replace(spec.settings, handler=spec.task, batch_size=None)
    try:
        handled, task, task_model = load(
            structs.replace(spec, settings=settings), model, on_gpu=on_gpu, overlaps=overlaps
        )
    except (LoadError, KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # A panic in a Rust library is no Exception.
        traceback.print_exc()
        raise LoadError(f"{spec.task} failed with {type(error).__name__}; see the server's log") from error
    if task and task_model:
        return task, task_model
    first, *others = handled.signature.inputs
    signature = structs.replace(handled.signature, inputs=(structs.replace(first, name=TASK_INPUT), *others))
    return Task(spec.task, signature=signature), handled


def _built_in(name: str) -> Callable[[ModelSpec, Model], Any]:
    """Each is imported only for a model that needs it, and by a statement, which is what packagers follow."""
    match name:
        case "image_classifier":
            from edge.runtime.tasks.image_classifier import ImageClassifier

            return ImageClassifier
        case "object_detector":
            from edge.runtime.tasks.object_detector import ObjectDetector

            return ObjectDetector
        case "text_embedder":
            from edge.runtime.tasks.text_embedder import TextEmbedder

            return TextEmbedder
        case "text_classifier" | "reranker":
            from edge.runtime.tasks.text_scorers import Reranker, TextClassifier

            return Reranker if name == "reranker" else TextClassifier
    raise LoadError(f"there is no built-in handler called {name}")


@contextmanager
def _explained(handler: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if (extra := _EXTRAS.get(error.name or "")) is None:
            raise
        raise LoadError(f"handler {handler} needs an extra: pip install 'edge-infer[{extra}]'") from error
    except (RunFailure, BadInput) as failure:
        raise LoadError(f"handler {handler} could not answer a sample: {failure}") from failure

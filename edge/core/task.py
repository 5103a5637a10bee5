"""What a model does, in the terms of the APIs that take texts or images in place of tensors."""

from msgspec import Struct

from edge.core.tensors import Signature

#: A request whose first input has this name is for the model's task, and has the task's signature.
TASK_INPUT = "edge.input"


class Task(Struct, frozen=True):
    #: The name of the built-in handler that does it; empty for a user's handler.
    name: str
    #: A user's handler answers GET on `/predictions`.
    allows_get: bool = False
    #: Why the task that the model's files suggest cannot be done. The model still serves its tensors.
    problem: str = ""
    #: Of the requests that its workers take besides those of the model's own signature, if they take any.
    signature: Signature | None = None
    #: Of a classifier, in the order of its scores.
    labels: tuple[str, ...] = ()
    #: Of a text model: the most tokens in one text, and in one run with its padding.
    max_tokens: int = 0
    max_batch_tokens: int = 0
    #: Of an embedder: how its tokens' vectors become one. Empty if the graph does that.
    pooling: str = ""

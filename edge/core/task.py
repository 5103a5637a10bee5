"""What a model does, in the terms of the APIs that take texts or images in place of tensors."""

from msgspec import Struct


class Task(Struct, frozen=True):
    #: The name of the built-in handler that does it; empty for a user's handler.
    name: str
    #: A user's handler answers GET on `/predictions`.
    allows_get: bool = False

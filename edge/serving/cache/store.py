"""The answers that the response cache holds, and the digest that tells one request from another."""

import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from edge.core.inference import InferRequest
from edge.core.task import TASK_INPUT
from edge.core.tensors import Tensor, to_keep

#: What an entry's own objects cost, and those of each tensor in it, besides the data.
_ENTRY_BYTES, _TENSOR_BYTES = 448, 256

#: The version that answered, and everything that decided its answer.
Key = tuple[object, Hashable]


class Store:
    """Outputs by key, within a size. The least recently used make room."""

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self.size_bytes = 0
        self._entries: OrderedDict[Key, tuple[Tensor, ...]] = OrderedDict()

    def get(self, key: Key) -> list[Tensor] | None:
        if (outputs := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return list(outputs)

    def put(self, key: Key, outputs: list[Tensor]) -> None:
        size_bytes = _size_bytes(outputs)
        if size_bytes > self.limit_bytes or key in self._entries:
            return
        self.size_bytes += size_bytes
        while self.size_bytes > self.limit_bytes:
            self.size_bytes -= _size_bytes(self._entries.popitem(last=False)[1])
        self._entries[key] = tuple(
            [Tensor(each.name, each.datatype, each.shape, to_keep(each.data)) for each in outputs]
        )


def input_bytes(request: InferRequest) -> int:
    """About how much `digest` has to read."""
    size_bytes = sum([len(tensor.data) + _TENSOR_BYTES for tensor in request.inputs])
    return size_bytes + sum([len(name) + len(str(value)) for name, value in request.parameters.items()])


def digest(request: InferRequest) -> bytes:
    """Of all that can change the outputs or get the request refused. Neither order nor encoding is part of it."""
    inputs = sorted(request.inputs, key=_name)
    outline = (
        [(tensor.name, tensor.datatype, tensor.shape, len(tensor.data)) for tensor in inputs],
        sorted([(output.name, output.classification > 0) for output in request.outputs]),
        sorted(request.parameters.items()),
        # In that place, it asks for the model's task.
        [tensor.name == TASK_INPUT for tensor in request.inputs[:1]],
    )
    # The outline is a literal, so it says where it ends, and then where each tensor does.
    hashed = hashlib.sha256(ascii(outline).encode())
    for tensor in inputs:
        hashed.update(tensor.data)
    return hashed.digest()


def _name(tensor: Tensor) -> str:
    return tensor.name


def _size_bytes(outputs: Sequence[Tensor]) -> int:
    return _ENTRY_BYTES + sum([len(tensor.data) + _TENSOR_BYTES for tensor in outputs])

"""`batchAxis`: a model runs with every batch axis first, and clients see each where the graph's file has it."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from edge.core.tensors import Shape, Signature, Tensor, from_array, to_array


def moved_shape(shape: Shape, source: int, target: int) -> Shape:
    rest = shape[:source] + shape[source + 1 :]
    return (*rest[:target], shape[source], *rest[target:])


def moved(tensors: Iterable[Tensor], axes: Mapping[str, int], *, to_front: bool) -> list[Tensor]:
    """With each batch axis moved to the front, or back from there."""
    result = []
    for tensor in tensors:
        if axis := axes.get(tensor.name):
            tensor = _moved(tensor, axis, 0) if to_front else _moved(tensor, 0, axis)
        result.append(tensor)
    return result


def moved_back(signature: Signature, axes: Mapping[str, int]) -> Signature:
    """The signature that clients see, from that of the model as it runs."""
    inputs, outputs = (
        tuple(
            replace(spec, shape=moved_shape(spec.shape, 0, axes[spec.name]))
            if spec.name in axes and spec.shape
            else spec
            for spec in specs
        )
        for specs in (signature.inputs, signature.outputs)
    )
    return replace(signature, inputs=inputs, outputs=outputs, shares_rows=False)


def _moved(tensor: Tensor, source: int, target: int) -> Tensor:
    # One of too low a rank is left for the check against the signature.
    if len(tensor.shape) <= max(source, target):
        return tensor
    if tensor.shape[source] == 1 or not len(tensor.data):
        return Tensor(tensor.name, tensor.datatype, moved_shape(tensor.shape, source, target), tensor.data)
    order = moved_shape(tuple(range(len(tensor.shape))), source, target)
    return from_array(tensor.name, tensor.datatype, to_array(tensor).transpose(order))

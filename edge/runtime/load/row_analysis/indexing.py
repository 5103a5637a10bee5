"""Rules for operators that read or write a tensor at given places."""

from msgspec.structs import replace

from edge.runtime.load.row_analysis.nodes import Node, Rule, bound_of, for_each, place
from edge.runtime.load.row_analysis.sizes import Product, Size, counts_rows, is_natural, unknown
from edge.runtime.load.row_analysis.values import (
    ACROSS_ROWS,
    ROWS,
    UNKNOWN_FORM,
    USES_BATCH_SIZE,
    USES_POSITION,
    Axis,
    RowNumber,
    Rows,
    Unproved,
    Value,
    length,
    same_axis,
    tensor,
    within_rows,
)

#: Exporters write "to the end" as the largest integer of 32 or 64 bits.
_TO_THE_END = 2**31 - 1


def slice_bounds(node: Node) -> list[tuple[int, Size, Size, Size]]:
    """The axis, start, end and step of each cut."""
    starts, ends = node.sizes(1, "starts"), node.sizes(2, "ends")
    axes = [place(axis, len(node[0].axes)) for axis in node.integers(3, "axes") or range(len(starts))]
    return list(zip(axes, starts, ends, node.sizes(4) or [1] * len(starts), strict=True))


def sliced_range(size: int, start: int, end: int, step: int) -> range | None:
    """None for the backward cuts on which runtimes and Python disagree."""
    return None if step < 0 and (start < -size or end >= _TO_THE_END) else range(size)[start:end:step]


def _slice(node: Node) -> Value:
    shape = list(node[0].axes)
    for index, start, end, step in slice_bounds(node):
        axis = shape[index]
        if (start, step) == (0, 1) and (end == length(axis) or (isinstance(end, int) and end >= _TO_THE_END)):
            continue
        within_rows([axis])
        if counts_rows(end):
            raise Unproved(USES_BATCH_SIZE)
        kept = None
        if isinstance(axis, int) and isinstance(start, int) and isinstance(end, int) and isinstance(step, int):
            kept = sliced_range(axis, start, end, step)
        cut_to = end if (start, step) == (0, 1) and isinstance(end, Product) and is_natural(end) else None
        shape[index] = replace(unknown("slice", axis, start, end, step), cut_to=cut_to) if kept is None else len(kept)
    return tensor(shape, below=bound_of(node[0]))


def _gather(node: Node) -> Value:
    data, indices = node[0], node[1]
    node.require_shared_from(2)
    index = place(node.attribute("axis", 0), len(data.axes))
    if isinstance(mark := indices.mark, RowNumber):
        if mark.leads or data.axes[index] != Rows(1, mark.stride):
            raise Unproved(USES_POSITION)
    else:
        within_rows([data.axes[index]])
    return tensor([*data.axes[:index], *indices.axes, *data.axes[index + 1 :]], below=bound_of(data))


def _require_aligned(data: Value, indices: Value, index: int) -> None:
    """Indices may be shorter than the data on any axis, so equal lengths cannot be taken for granted."""
    for at, (axis, other) in enumerate(zip(data.axes, indices.axes, strict=True)):
        if at == index:
            within_rows([axis])
        elif axis != other and (isinstance(axis, Rows) or isinstance(other, Rows)):
            raise Unproved(USES_POSITION)


def _gather_elements(node: Node) -> Value:
    _require_aligned(node[0], node[1], place(node.attribute("axis", 0), len(node[0].axes)))
    return tensor(node[1].axes)


def _scatter_elements(node: Node) -> Value:
    index = place(node.attribute("axis", 0), len(node[0].axes))
    for operand in (node[1], node[2]):
        _require_aligned(node[0], operand, index)
        within_rows([operand.axes[index]])
    return tensor(node[0].axes)


def _addressed(data: Value, indices: Value, skipped: int) -> list[Axis]:
    """The shape of what a list of coordinates picks out, after `skipped` axes that both tensors have."""
    *listed, depth = indices.axes
    if not isinstance(depth, int):
        raise Unproved(UNKNOWN_FORM)
    if indices.mark is None:
        within_rows(data.axes[skipped : skipped + depth])
    else:
        names_its_row = indices.mark == RowNumber(leads=True) or (indices.mark == RowNumber() and depth == 1)
        if skipped or data.axes[0] != ROWS or not names_its_row:
            raise Unproved(USES_POSITION)
    for axis, other in zip(data.axes[:skipped], listed, strict=False):
        if axis != other:
            within_rows([axis, other])
    return [*listed, *data.axes[skipped + depth :]]


def _scatter_nd(node: Node) -> Value:
    data, indices, updates = node[0], node[1], node[2]
    if indices.mark is None:
        node.require_shared(1)
    tensor(same_axis(*pair) for pair in zip(_addressed(data, indices, 0), updates.axes, strict=True))
    return tensor(data.axes)


def _one_hot(node: Node) -> Value:
    node.require_shared_from(1)
    shape, (depth,) = list(node[0].axes), node.sizes(1)
    shape.insert(place(node.attribute("axis", -1), len(shape) + 1), depth if isinstance(depth, int) else unknown())
    return tensor(shape)


def _compress(node: Node) -> Value:
    shape, axis = list(node[0].axes), node.attribute("axis")
    if not node[1].is_shared or (axis is None and not node[0].is_shared):
        raise Unproved(ACROSS_ROWS)
    if axis is None:
        return tensor([unknown()])
    within_rows([shape[axis]])
    shape[axis] = unknown()
    return tensor(shape)


def _reverse_sequence(node: Node) -> Value:
    within_rows([node[0].axes[node.attribute("time_axis", 0)]])
    same_axis(node[0].axes[node.attribute("batch_axis", 1)], node[1].axes[0])
    return tensor(node[0].axes)


def _quantized_gather(node: Node) -> Value:
    node.require_shared(0, 2, 3)
    node.require_unset("gather_axis")
    # Elements may be packed several to a byte.
    return tensor([*node[1].axes, *(unknown() for _ in node[0].axes[1:])])


RULES: dict[str, Rule] = {
    **for_each("Scatter ScatterElements", _scatter_elements),
    "Compress": _compress,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": lambda node: tensor(_addressed(node[0], node[1], node.attribute("batch_dims", 0))),
    "OneHot": _one_hot,
    "ReverseSequence": _reverse_sequence,
    "ScatterND": _scatter_nd,
    "Slice": _slice,
    "com.microsoft.GatherBlockQuantized": _quantized_gather,
}

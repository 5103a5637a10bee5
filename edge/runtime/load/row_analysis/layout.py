"""Rules for operators that make tensors, or lay the same elements out anew."""

from collections.abc import Iterable, Sequence
from functools import reduce

from edge.runtime.load.row_analysis.nodes import Node, Rule, bound_of, place, read_tensor
from edge.runtime.load.row_analysis.sizes import (
    BATCH_SIZE,
    Size,
    counts_rows,
    divide,
    is_natural,
    multiply,
    product,
    total,
    unknown,
)
from edge.runtime.load.row_analysis.values import (
    ACROSS_ROWS,
    MOST_ELEMENTS,
    ROWS,
    UNKNOWN_FORM,
    USES_BATCH_SIZE,
    USES_POSITION,
    Axis,
    BatchSize,
    Items,
    Ragged,
    RowNumber,
    Rows,
    Unproved,
    Value,
    axis_of_length,
    broadcast,
    length,
    literal,
    same_axis,
    tensor,
    within_rows,
)

_CUTS_ROWS = "may cut across the rows of a batch"


def moved(value: Value, shape: Iterable[Axis]) -> Value:
    """The same elements, each still in its own row."""
    if isinstance(value.mark, RowNumber) and value.mark.leads:
        raise Unproved(USES_POSITION)
    return tensor(shape, None if isinstance(value.mark, BatchSize) else value.mark, bound_of(value))


def reshaped(value: Value, target: Sequence[Size]) -> Value:
    """Finds the batch axis again. In row-major order, the data is some runs through the batch, of so much a row."""
    holders = [index for index, size in enumerate(target) if counts_rows(size)]
    if value.batch_axis is None:
        if holders:
            raise Unproved(USES_BATCH_SIZE)
        return moved(value, target)
    rows = value.axes[value.batch_axis]
    if len(holders) != 1 or not isinstance(merged := axis_of_length(target[holders[0]]), Rows):
        raise Unproved(_CUTS_ROWS)
    assert isinstance(rows, Rows)
    before, after = target[: holders[0]], target[holders[0] + 1 :]
    runs = product([*within_rows(value.axes[: value.batch_axis]), rows.outer])
    outer = divide(runs, product(before))
    inner = None if outer is None else divide(merged.inner, outer)
    if inner is None:
        inner = divide(product([rows.inner, *within_rows(value.axes[value.batch_axis + 1 :])]), product(after))
        outer = None if inner is None else divide(merged.inner, inner)
    if outer is None or inner is None:
        raise Unproved(_CUTS_ROWS)
    return moved(value, [*before, Rows(outer, inner), *after])


def filler(node: Node) -> Value:
    proto = node.attribute("value")
    return literal((1,), [0.0]) if proto is None else read_tensor(proto)


def _constant(node: Node) -> Value:
    name = node.proto.attribute[0].name
    content = node.attribute(name)
    if name == "value":
        return read_tensor(content)
    if name == "sparse_value":
        return Value(tuple(content.dims))
    shape, elements = ((len(content),), content) if name.endswith("s") else ((), [content])
    return Value(shape) if "string" in name or len(elements) > MOST_ELEMENTS else literal(shape, elements)


def _shape(node: Node) -> Value:
    axes = node[0].axes[node.attribute("start", 0) : node.attribute("end")]
    return literal((len(axes),), map(length, axes))


def _range(node: Node) -> Value:
    (start,), (limit,), (step,) = node.sizes(0), node.sizes(1), node.sizes(2)
    if counts_rows(limit):
        if (start, limit, step) != (0, BATCH_SIZE, 1):
            raise Unproved(USES_POSITION)
        return tensor([ROWS], RowNumber())
    if isinstance(start, int) and isinstance(limit, int) and isinstance(step, int):
        count: Size = len(steps := range(start, limit, step))
        if len(steps) <= MOST_ELEMENTS:
            return literal([len(steps)], steps)
    else:
        count = limit if (start, step) == (0, 1) and is_natural(limit) else unknown()
    return tensor([count], below=limit if is_natural(start) and is_natural(step) else None)


def _reshape(node: Node) -> Value:
    data, target, copies = node[0], node.sizes(1, "shape"), not node.attribute("allowzero", 0)
    for index, size in enumerate(target):
        if size == 0 and copies:
            target[index] = length(data.axes[index])
        elif size != -1 and not is_natural(size) and not counts_rows(size):
            # It may turn out to be -1 or 0, so it says nothing of the axis's length.
            target[index] = unknown()
    if -1 in target:
        rest = product(size for size in target if size != -1)
        left = None if data.shape is None else divide(product(map(length, data.shape)), rest)
        target[target.index(-1)] = unknown() if left is None else left
    return reshaped(data, target)


def _flatten(node: Node) -> Value:
    data, axis = node[0], node.attribute("axis", 1)
    if isinstance(data.mark, Ragged) and (len(data.axes), axis) != (2, 1):
        raise Unproved(UNKNOWN_FORM)
    return reshaped(data, [product(map(length, part)) for part in (data.axes[:axis], data.axes[axis:])])


def _squeeze(node: Node) -> Value:
    axes = node[0].axes
    dropped = {place(axis, len(axes)) for axis in node.integers(1, "axes")}
    if not dropped:
        if node[0].batch_axis is not None:
            raise Unproved("drops the batch axis when there is one row")
        if not all(isinstance(axis, int) for axis in axes) or node.setting(1, "axes") is not None:
            raise Unproved(UNKNOWN_FORM)
        dropped = {index for index, axis in enumerate(axes) if axis == 1}
    within_rows(axes[index] for index in dropped)
    return moved(node[0], [axis for index, axis in enumerate(axes) if index not in dropped])


def _unsqueeze(node: Node) -> Value:
    shape, added = list(node[0].axes), node.integers(1, "axes")
    for index in sorted(place(axis, len(shape) + len(added)) for axis in added):
        shape.insert(index, 1)
    return moved(node[0], shape)


def _transpose(node: Node) -> Value:
    axes = node[0].axes
    return moved(node[0], [axes[index] for index in node.attribute("perm") or reversed(range(len(axes)))])


def _expand(node: Node) -> Value:
    own = {length(axis): axis for axis in node[0].axes}
    return moved(node[0], broadcast([node[0].axes, [own.get(size) or axis_of_length(size) for size in node.sizes(1)]]))


def _tile(node: Node) -> Value:
    shape: list[Axis] = []
    for axis, copies in zip(node[0].axes, node.sizes(1), strict=True):
        if not isinstance(axis, Rows):
            shape.append(axis_of_length(multiply(axis, copies)))
        elif counts_rows(copies):
            raise Unproved(USES_BATCH_SIZE)
        else:
            shape.append(Rows(multiply(axis.outer, copies), axis.inner))
    return moved(node[0], shape)


def concatenated(parts: Sequence[Value], axis: int) -> Value:
    index = place(axis, len(parts[0].axes))
    columns = enumerate(zip(*(part.axes for part in parts), strict=True))
    shape = [_joined(axes) if at == index else reduce(same_axis, axes) for at, axes in columns]
    if parts[0].mark is None:
        return tensor(shape)
    if parts[0].mark != RowNumber() or index != len(shape) - 1 or parts[0].axes[-1] != 1:
        raise Unproved(USES_POSITION)
    return tensor(shape, RowNumber(leads=True))


def _quantized_concat(node: Node) -> Value:
    """After the result's scale and zero point come the parts, each with its own two."""
    node.require_shared(*(index for index in range(len(node.operands)) if index % 3 != 2))
    return concatenated([node[index] for index in range(2, len(node.operands), 3)], node.attribute("axis"))


def _joined(axes: Sequence[Axis]) -> Axis:
    runs = [axis for axis in axes if isinstance(axis, Rows)]
    if len(runs) == len(axes) and len({run.inner for run in runs}) == 1:
        return Rows(total(run.outer for run in runs), runs[0].inner)
    return total(within_rows(axes))


def _pieces(value: Value, index: int, lengths: Iterable[Size]) -> list[Value]:
    return [tensor([*value.axes[:index], size, *value.axes[index + 1 :]]) for size in lengths]


def _split(node: Node) -> list[Value]:
    index, count = place(node.attribute("axis", 0), len(node[0].axes)), len(node.proto.output)
    (whole,) = within_rows([node[0].axes[index]])
    if not (lengths := node.sizes(1, "split")):
        if isinstance(whole, int):
            step = -(-whole // count)
            lengths = [*[step] * (count - 1), whole - step * (count - 1)]
        else:
            lengths = [divide(whole, count) or unknown() for _ in range(count)]
    return _pieces(node[0], index, lengths)


def _split_to_sequence(node: Node) -> Value:
    index = place(node.attribute("axis", 0), len(node[0].axes))
    (whole,), lengths, split = within_rows([node[0].axes[index]]), node.sizes(1), node.optional(1)
    if split is None or not split.axes:
        (step,) = node.integers(1) or [1]
        if not isinstance(whole, int) or whole > step * MOST_ELEMENTS:
            raise Unproved(UNKNOWN_FORM)
        lengths = [min(step, whole - start) for start in range(0, whole, step)]
    pieces = _pieces(node[0], index, lengths)
    if split is None and not node.attribute("keepdims", 1):
        pieces = [tensor(piece.axes[:index] + piece.axes[index + 1 :]) for piece in pieces]
    return _sequence(pieces)


def _sequence(values: Iterable[Value]) -> Value:
    return Value(None, mark=Items(tuple(values)))


def _items(node: Node) -> tuple[Value, ...]:
    if not isinstance(mark := node[0].mark, Items):
        raise Unproved(UNKNOWN_FORM)
    return mark.values


def _is_given(node: Node) -> Value:
    return literal((), [node.optional(0) is not None and node[0].mark != Items(())])


def _concat_from_sequence(node: Node) -> Value:
    parts, axis = _items(node), node.attribute("axis")
    if node.attribute("new_axis", 0):
        index = place(axis, len(parts[0].axes) + 1)
        parts = tuple(tensor([*part.axes[:index], 1, *part.axes[index:]]) for part in parts)
    return concatenated(parts, axis)


def _pad(node: Node) -> Value:
    node.require_shared_from(1)
    shape, pads = list(node[0].axes), node.sizes(1, "pads")
    axes = node.integers(3) or range(len(shape))
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if (before, after) != (0, 0):
            shape[axis] = total(within_rows([shape[axis], before, after]))
    return tensor(shape)


def _depth_and_space(node: Node) -> Value:
    batch, *rest = node[0].axes
    block = node.attribute("blocksize")
    channels, *sides = within_rows(rest)
    if node.operator == "DepthToSpace":
        return tensor([batch, divide(channels, block**2) or unknown(), *(multiply(side, block) for side in sides)])
    return tensor([batch, multiply(channels, block**2), *(divide(side, block) or unknown() for side in sides)])


def _non_zero(node: Node) -> Value:
    if not node[0].is_shared:
        raise Unproved(ACROSS_ROWS)
    return tensor([len(node[0].axes) or unknown(), unknown()], below=unknown())


RULES: dict[str, Rule] = {
    "Concat": lambda node: concatenated(node.given(), node.attribute("axis")),
    "ConcatFromSequence": _concat_from_sequence,
    "Constant": _constant,
    "ConstantOfShape": lambda node: tensor(map(axis_of_length, node.sizes(0)), below=bound_of(filler(node))),
    "DepthToSpace": _depth_and_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Identity": lambda node: node[0],
    "NonZero": _non_zero,
    "OptionalGetElement": lambda node: node[0],
    "OptionalHasElement": _is_given,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "SequenceAt": lambda node: _items(node)[node.integers(1)[0]],
    "SequenceConstruct": lambda node: _sequence(node.given()),
    "Shape": _shape,
    "Size": lambda node: literal((), [product(map(length, node[0].axes))]),
    "SpaceToDepth": _depth_and_space,
    "Split": _split,
    "SplitToSequence": _split_to_sequence,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "com.microsoft.QLinearConcat": _quantized_concat,
}

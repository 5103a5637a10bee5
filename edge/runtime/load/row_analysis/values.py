"""What the analysis knows about a tensor.

A tensor is *shared* if it is the same for a request alone as in any batch, as weights are. Otherwise it has exactly one
batch axis, and each row's part of it follows from that row's input and shared tensors alone. A `Mark` states an
exception to this. Whatever fits neither form is `Unproved`.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from edge.runtime.load.row_analysis.sizes import BATCH_SIZE, Product, Size, counts_rows, divide, product, unknown

ACROSS_ROWS = "works across the rows of a batch"
USES_BATCH_SIZE = "makes the answer depend on the batch size"
USES_POSITION = "makes the answer depend on a row's position in the batch"
UNKNOWN_FORM = "is used in a way that the row analysis cannot follow"
#: Larger tensors are data, and never spell out a shape.
MOST_ELEMENTS = 64


class Unproved(Exception):
    """Rows may be mixed. A rule's message completes the sentence "Its node..."."""


class Rows(Struct, frozen=True):
    """The batch axis, perhaps merged with others: `outer` runs through the batch, with `inner` places for each row."""

    outer: Size = 1
    inner: Size = 1


Axis = Size | Rows
Element = Size | float
ROWS = Rows()


class BatchSize(Struct, frozen=True):
    """Marks a small tensor, such as a shape, that has the batch size among its elements."""


class RowNumber(Struct, frozen=True):
    """Marks indices that hold their row's position in the batch, times `stride`."""

    stride: Size = 1
    #: A place within the row has been added.
    offset: bool = False
    #: Only the first place of the last axis holds it, as in the indices of GatherND.
    leads: bool = False


class Positional(Struct, frozen=True):
    """Marks a tensor that depends on its rows' positions in some other way. Only its shape may be used."""


class Ragged(Struct, frozen=True):
    """Marks tokens whose last axis is filled up to the longest row of the batch."""

    filler: bytes


class Items(Struct, frozen=True):
    """Marks a sequence of tensors, or with none, an optional input that is left out."""

    values: "tuple[Value, ...]"


Mark = BatchSize | RowNumber | Positional | Ragged | Items
_COMPLAINTS = {
    BatchSize: USES_BATCH_SIZE,
    RowNumber: USES_POSITION,
    Positional: USES_POSITION,
    Ragged: "takes tokens that are filled up to the longest text of a batch",
    Items: UNKNOWN_FORM,
}


class Value(Struct, frozen=True):
    """One tensor. Make it with `tensor` or `literal`, which keep the fields consistent."""

    #: None for a shared tensor of unknown rank.
    shape: tuple[Axis, ...] | None
    batch_axis: int | None = None
    #: In row-major order, where they are few and something is known of them.
    elements: tuple[Element, ...] | None = None
    mark: Mark | None = None
    #: For indices: every element is at least zero, and less than this.
    below: Size | None = None

    @property
    def axes(self) -> tuple[Axis, ...]:
        if self.shape is None:
            raise Unproved("takes a tensor whose rank the row analysis cannot tell")
        return self.shape

    @property
    def is_shared(self) -> bool:
        return self.batch_axis is None and self.mark is None

    @property
    def complaint(self) -> str:
        """Why a value that is not shared cannot stand where a shared one is needed."""
        return ACROSS_ROWS if self.mark is None else _COMPLAINTS[type(self.mark)]


def tensor(shape: Iterable[Axis], mark: Mark | None = None, below: Size | None = None) -> Value:
    axes, batch_axis = tuple(shape), None
    for index, axis in enumerate(axes):
        if type(axis) is Rows:
            if batch_axis is not None:
                raise Unproved("pairs each row of a batch with the others")
            batch_axis = index
    return Value(axes, batch_axis, None, mark, below)


def literal(shape: Iterable[int], elements: Iterable[Element]) -> Value:
    known = tuple(elements)
    return Value(tuple(shape), None, known, BatchSize() if any(map(counts_rows, known)) else None)


def length(axis: Axis) -> Size:
    return product((BATCH_SIZE, axis.outer, axis.inner)) if isinstance(axis, Rows) else axis


def axis_of_length(size: Element) -> Axis:
    """An axis along which nothing varies, so that any division of it among the rows is true."""
    if isinstance(size, float):
        raise Unproved(UNKNOWN_FORM)
    if not counts_rows(size):
        return size
    inner = divide(size, BATCH_SIZE)
    if inner is None or counts_rows(inner) or (inner.factor if isinstance(inner, Product) else inner) < 0:
        raise Unproved(USES_BATCH_SIZE)
    return Rows(1, inner)


def within_rows(axes: Iterable[Axis]) -> list[Size]:
    """The lengths of axes that an operator works along, so none may be the batch axis."""
    sizes = []
    for axis in axes:
        if isinstance(axis, Rows):
            raise Unproved(ACROSS_ROWS)
        sizes.append(axis)
    return sizes


def broadcast(shapes: Iterable[Sequence[Axis]]) -> tuple[Axis, ...]:
    result: tuple[Axis, ...] = ()
    for shape in map(tuple, shapes):
        if not result or shape == result:
            result = shape
        elif shape:
            extra = len(shape) - len(result)
            result = tuple(map(broadcast_axis, (1,) * extra + result, (1,) * -extra + shape))
    return result


def broadcast_axis(left: Axis, right: Axis) -> Axis:
    if left == 1 or right == 1:
        return right if left == 1 else left
    if type(left) is Product and type(right) is Product and left != right:
        if left.cut_to == right or right.cut_to == left:
            return right if left.cut_to == right else left
        return unknown("larger", *sorted(map(repr, (left, right))))
    return same_axis(left, right)


def same_axis(left: Axis, right: Axis) -> Axis:
    """Two axes that an operator lines up, and whose lengths must be equal for the run to succeed."""
    if isinstance(left, Rows) and isinstance(right, Rows):
        differing = [pair for pair in ((left.outer, right.outer), (left.inner, right.inner)) if pair[0] != pair[1]]
        # With equal lengths, one part that is equal settles the other.
        if len(differing) > 1 or any(Product not in map(type, pair) for pair in differing):
            raise Unproved(ACROSS_ROWS)
        return left
    if isinstance(left, Rows) or isinstance(right, Rows):
        raise Unproved(USES_POSITION)
    return right if isinstance(right, int) else left

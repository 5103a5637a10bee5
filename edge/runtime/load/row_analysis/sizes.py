"""Whole numbers that are not known until a request comes: lengths of axes, the batch size, and products of them."""

from collections.abc import Iterable
from os import urandom

from msgspec import Struct


class Product(Struct, frozen=True):
    """A factor, times some unknowns, times a power of the batch size.

    An unknown is the same for a request alone as in a batch. It is named by a number, which is negative where the
    unknown itself may be.
    """

    factor: int
    unknowns: tuple[int, ...]
    batch_power: int = 0
    #: For the length of a table that was cut to a request's length: that length, unless the table ran out first.
    cut_to: "Product | None" = None
    #: It has been cast to a float, as some converters do to a shape that it slices, and so allows no arithmetic.
    is_float: bool = False


Size = int | Product
BATCH_SIZE = Product(1, (), 1)


def unknown(*origin: object, signed: bool = False) -> Product:
    """Unknowns with the same `origin` are equal. One without any equals no other."""
    name = abs(hash(repr(origin) if origin else urandom(16))) + 1
    return Product(1, (-name if signed else name,))


def counts_rows(size: object) -> bool:
    return type(size) is Product and size.batch_power > 0


def is_natural(size: object) -> bool:
    """Whether it is sure to be a whole number from zero up."""
    if isinstance(size, Product):
        return size.factor > 0 and not size.is_float and (not size.unknowns or size.unknowns[0] > 0)
    return isinstance(size, int) and size >= 0


def multiply(left: Size, right: Size) -> Size:
    if isinstance(left, int):
        if isinstance(right, int):
            return left * right
        left, right = right, left
    if isinstance(right, int):
        return left if right == 1 else _simplest(left.factor * right, left.unknowns, left.batch_power)
    unknowns = tuple(sorted(left.unknowns + right.unknowns))
    return Product(left.factor * right.factor, unknowns, left.batch_power + right.batch_power)


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = multiply(total, size)
    return total


def divide(whole: Size, part: Size) -> Size | None:
    """None unless the division is sure to leave no remainder."""
    whole, part = _as_product(whole), _as_product(part)
    if not part.factor or whole.factor % part.factor or part.batch_power > whole.batch_power:
        return None
    unknowns = list(whole.unknowns)
    for name in part.unknowns:
        if name not in unknowns:
            return None
        unknowns.remove(name)
    return _simplest(whole.factor // part.factor, tuple(unknowns), whole.batch_power - part.batch_power)


def add(left: Size, right: Size) -> Size | None:
    """None where the sum depends on the batch size but is no multiple of it."""
    if left == 0 or right == 0:
        return right if left == 0 else left
    first, second = _as_product(left), _as_product(right)
    if (first.unknowns, first.batch_power) == (second.unknowns, second.batch_power):
        return _simplest(first.factor + second.factor, first.unknowns, first.batch_power)
    if first.batch_power or second.batch_power:
        return None
    return unknown("sum", *sorted(map(repr, (left, right))), signed=not (is_natural(left) and is_natural(right)))


def total(sizes: Iterable[Size]) -> Size:
    """The sum of lengths that do not depend on the batch size."""
    result: Size = 0
    for size in sizes:
        summed = add(result, size)
        result = unknown() if summed is None else summed
    return result


def _as_product(size: Size) -> Product:
    return Product(size, ()) if isinstance(size, int) else size


def _simplest(factor: int, unknowns: tuple[int, ...], batch_power: int) -> Size:
    return Product(factor, unknowns, batch_power) if factor and (unknowns or batch_power) else factor

"""Works out the small tensors with which a graph calculates shapes, element by element.

This keeps the batch size apart from the lengths that stand beside it in a shape.
"""

import operator
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from edge.runtime.load.row_analysis import indexing, layout
from edge.runtime.load.row_analysis.nodes import Node, elements_of
from edge.runtime.load.row_analysis.sizes import Product, Size, add, counts_rows, divide, is_natural, multiply, unknown
from edge.runtime.load.row_analysis.values import MOST_ELEMENTS, USES_BATCH_SIZE, Element, Unproved, Value, literal
from edge.runtime.model_file import BOOL, FP32, INDEX_TYPES, INT64

_EXACT_IN_FLOAT = 1 << 24
#: Their operands after the first say what to do, and so must be plain numbers.
_WITH_SETTINGS = ("Flatten", "Gather", "ReduceProd", "Reshape", "Slice", "Squeeze", "Unsqueeze")


def fold(node: Node) -> Value | None:
    """The node's output with its elements, where its operands are small and it is of a kind that can be worked out."""
    if (function := _FOLDS.get(node.operator)) is None:
        return None
    missing = [value for value in node.given() if value.elements is None]
    if len(missing) == len(node.given()) or any(elements_of(value) is None for value in missing):
        return None
    return None if node.operator in _WITH_SETTINGS and not _are_known(node, 1) else function(node)


def _array(value: Value) -> NDArray[Any]:
    return np.array(elements_of(value), object).reshape(value.axes)  # type: ignore[arg-type]


def _value(array: Any) -> Value | None:
    array = np.asarray(array, object)
    return literal(array.shape, array.ravel().tolist()) if array.size <= MOST_ELEMENTS else None


def _are_known(node: Node, start: int) -> bool:
    return all(each.elements is not None and Product not in map(type, each.elements) for each in node.given(start))


def _reshaped(node: Node) -> Value:
    result = layout.RULES[node.operator](node)
    assert isinstance(result, Value)
    return literal([axis for axis in result.axes if isinstance(axis, int)], elements_of(node[0]) or ())


def _gather(node: Node) -> Value | None:
    if len(node[0].axes) == 1 and not node[1].axes:
        return literal((), [(elements_of(node[0]) or ())[node.integers(1)[0]]])
    return _value(np.take(_array(node[0]), _array(node[1]).astype(np.int64), node.attribute("axis", 0)))


def _slice(node: Node) -> Value | None:
    array = _array(node[0])
    for axis, start, end, step in indexing.slice_bounds(node):
        assert isinstance(start, int) and isinstance(end, int) and isinstance(step, int)
        if (kept := indexing.sliced_range(array.shape[axis], start, end, step)) is None:
            return None
        array = np.take(array, np.array(kept, np.int64), axis)
    return _value(array)


def _concat(node: Node) -> Value | None:
    parts = node.given()
    if all(len(part.axes) == 1 for part in parts):
        elements = [element for part in parts for element in elements_of(part) or ()]
        return literal((len(elements),), elements) if len(elements) <= MOST_ELEMENTS else None
    return _value(np.concatenate(list(map(_array, parts)), node.attribute("axis")))


def _transpose(node: Node) -> Value | None:
    return _value(_array(node[0]).transpose(list(node.attribute("perm", ())) or None))


def _filled(node: Node) -> Value | None:
    if not _are_known(node, 0) or prod(shape := node.integers(0)) > MOST_ELEMENTS:
        return None
    elements = layout.filler(node).elements
    return None if elements is None else literal(shape, elements * prod(shape))


def _cast(node: Node) -> Value | None:
    return _each(partial(_converted, node.attribute("to")), node)


def _converted(datatype: int, element: Element) -> Element:
    if isinstance(element, Product):
        if (is_natural(element) or element.is_float) and datatype in (FP32, *INDEX_TYPES):
            return replace(element, is_float=datatype == FP32)
    elif abs(element) < _EXACT_IN_FLOAT or (datatype == INT64 and isinstance(element, int)):
        if datatype in INDEX_TYPES:
            return int(element)
        if datatype in (FP32, BOOL):
            return float(element) if datatype == FP32 else element != 0
    return _anything(element)


def _each(function: Callable[..., Element], node: Node) -> Value | None:
    operands = node.given()
    if all(not each.axes for each in operands):
        return literal((), [function(*((elements_of(each) or ())[0] for each in operands))])
    return _value(np.frompyfunc(function, len(operands), 1)(*map(_array, operands)))


def _product(node: Node) -> Value | None:
    if len(node[0].axes) != 1 or node.attribute("noop_with_empty_axes", 0):
        return None
    result: Element = 1
    for element in elements_of(node[0]) or ():
        result = _arithmetic(multiply, result, element)
    return literal((1,) * node.attribute("keepdims", 1), [result])


def _anything(*operands: Element) -> Element:
    if any(map(counts_rows, operands)):
        raise Unproved(USES_BATCH_SIZE)
    return unknown(signed=True)


def _arithmetic(function: Callable[[Size, Size], Size | None], left: Element, right: Element) -> Element:
    if isinstance(left, float) or isinstance(right, float):
        return _anything(left, right)
    floats = any(isinstance(each, Product) and each.is_float for each in (left, right))
    result = None if floats else function(left, right)
    overflows = abs(result) >= 1 << 63 if isinstance(result, int) else result and len(result.unknowns) > MOST_ELEMENTS
    return _anything(left, right) if result is None or overflows else result


def _subtract(left: Size, right: Size) -> Size | None:
    return add(left, multiply(right, -1))


def _quotient(left: Size, right: Size) -> Size | None:
    if (exact := divide(left, right)) is not None:
        return exact
    if not (is_natural(left) and is_natural(right)) or counts_rows(left) or counts_rows(right) or right == 0:
        return None
    return left // right if isinstance(left, int) and isinstance(right, int) else unknown("quotient", left, right)


def _remainder(left: Size, right: Size) -> Size | None:
    if isinstance(left, int) and isinstance(right, int) and left >= 0 and right > 0:
        return left % right
    return 0 if is_natural(left) and divide(left, right) is not None else None


def _equal(left: Size, right: Size) -> Size | None:
    if isinstance(left, int) and isinstance(right, int):
        return left == right
    for one, other in ((left, right), (right, left)):
        if is_natural(one) and isinstance(other, int) and other < 0:
            return False
    return True if left == right and is_natural(left) else None


def _of_integers(function: Callable[..., int], *operands: Element) -> Element:
    return function(*operands) if all(isinstance(each, int) for each in operands) else _anything(*operands)


def _choose(condition: Element, left: Element, right: Element) -> Element:
    if isinstance(condition, int):
        return left if condition else right
    return _anything(condition, left, right)


def _absolute(element: Element) -> Element:
    return element if is_natural(element) else _of_integers(abs, element)


_ARITHMETIC = {"Add": add, "Sub": _subtract, "Mul": multiply, "Div": _quotient, "Mod": _remainder, "Equal": _equal}
_OF_INTEGERS: dict[str, Callable[..., int]] = {
    "Less": operator.lt, "LessOrEqual": operator.le, "Greater": operator.gt, "GreaterOrEqual": operator.ge,
    "Not": operator.not_, "And": operator.and_, "Or": operator.or_, "Neg": operator.neg,
    "Min": lambda *each: min(each), "Max": lambda *each: max(each),
}  # fmt: skip
_FOLDS: dict[str, Callable[[Node], Value | None]] = {
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), _reshaped),
    **{name: partial(_each, partial(_arithmetic, function)) for name, function in _ARITHMETIC.items()},
    **{name: partial(_each, partial(_of_integers, function)) for name, function in _OF_INTEGERS.items()},
    "Abs": partial(_each, _absolute),
    "Where": partial(_each, _choose),
    "Cast": _cast,
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Gather": _gather,
    "ReduceProd": _product,
    "Slice": _slice,
    "Transpose": _transpose,
}

"""Rules for operators that work element by element, along axes, or as matrix products."""

from collections.abc import Sequence
from functools import partial

from edge.runtime.load.row_analysis.nodes import Node, Rule, bound_of, for_each, place
from edge.runtime.load.row_analysis.sizes import is_natural, multiply, unknown
from edge.runtime.load.row_analysis.values import (
    ACROSS_ROWS,
    UNKNOWN_FORM,
    USES_POSITION,
    Axis,
    Positional,
    RowNumber,
    Unproved,
    Value,
    broadcast,
    broadcast_axis,
    tensor,
    within_rows,
)
from edge.runtime.model_file import INDEX_TYPES

_ELEMENTWISE = """
    Abs Acos Acosh And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Celu Cos Cosh
    Div Elu Equal Erf Exp Expm1 Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Log1p Mean Min Mish Mod Neg Not Or PRelu Pow Reciprocal RegexFullMatch Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt StringConcat Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
"""
_REDUCTIONS = """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare
"""
_NUMPY_BROADCAST_OPSET, _SINGLE_AXIS_SOFTMAX_OPSET = 7, 13


def elementwise(node: Node) -> Value:
    operands = node.given()
    if len(operands) == 1:
        return Value(operands[0].shape, operands[0].batch_axis)
    if node.opset < _NUMPY_BROADCAST_OPSET and node.attribute("axis") is not None:
        raise Unproved(UNKNOWN_FORM)
    return tensor(broadcast([value.axes for value in operands]))


def _clip(node: Node) -> Value:
    node.require_shared_from(1)
    return Value(node[0].shape, node[0].batch_axis)


def _cast(node: Node) -> Value:
    value, datatype = node[0], node.attribute("to")
    if datatype in INDEX_TYPES:
        return Value(value.shape, value.batch_axis, None, value.mark, value.below)
    if value.mark is not None:
        raise Unproved(USES_POSITION)
    return Value(value.shape, value.batch_axis)


def _add_or_multiply(node: Node) -> Value:
    """Also follows `row * length + place`, with which exporters index a tensor that they have flattened."""
    result = elementwise(node)
    first, other = (node[1], node[0]) if node[1].mark or node[0].elements == (0,) else (node[0], node[1])
    if not isinstance(mark := first.mark, RowNumber):
        unchanged = node.operator == "Add" and other.elements == (0,)
        return tensor(result.axes, below=first.below) if unchanged else result
    if other.mark is None and not mark.offset and not mark.leads:
        if node.operator == "Mul":
            factor, *more = other.elements or (-1,)
            if not more and not isinstance(factor, float) and is_natural(factor):
                return tensor(result.axes, RowNumber(multiply(mark.stride, factor)))
        elif (bound := bound_of(other)) is not None:
            if isinstance(bound, int) and isinstance(mark.stride, int):
                inside = bound <= mark.stride
            else:
                # A shared place that is beyond one row is beyond the last as well, which fails the run.
                inside = bound == mark.stride or other.is_shared
            if inside:
                return tensor(result.axes, RowNumber(mark.stride, offset=True))
    return tensor(result.axes, Positional())


def _maximum(node: Node) -> Value:
    """PyTorch's exporter takes the maximum of index tensors to learn their common shape."""
    result = elementwise(node)
    return tensor(result.axes, Positional()) if any(value.mark for value in node.given()) else result


def _quantize(node: Node) -> Value:
    node.require_shared_from(1)
    data = node[0]
    if data.batch_axis is not None and any(axis != 1 for axis in node[1].axes):
        if node.attribute("block_size", 0):
            raise Unproved(USES_POSITION)
        within_rows([data.axes[node.attribute("axis", 1)]])
    return tensor(data.axes)


def _dynamic_quantize(node: Node) -> list[Value]:
    return [_along(node[0], range(len(node[0].axes))), tensor([]), tensor([])]


def _quantized_elementwise(node: Node) -> Value:
    """Operands come in threes: a tensor, its scale and its zero point. The last two are those of the result."""
    tensors = (0, 3) if node.operator.endswith(("Add", "Mul")) else (0,)
    node.require_shared(*(index for index in range(len(node.operands)) if index not in tensors))
    return tensor(broadcast(node[index].axes for index in tensors))


def _reduced(node: Node, indices: Sequence[int]) -> list[Axis]:
    axes = node[0].axes
    dropped = {place(index, len(axes)) for index in indices}
    within_rows(axes[index] for index in dropped)
    keeps = node.attribute("keepdims", 1)
    return [1 if index in dropped else axis for index, axis in enumerate(axes) if keeps or index not in dropped]


def _reduce(node: Node) -> Value:
    everything = () if node.attribute("noop_with_empty_axes", 0) else range(len(node[0].axes))
    return tensor(_reduced(node, node.integers(1, "axes") or everything))


def _arg_extreme(node: Node) -> Value:
    index = node.attribute("axis", 0)
    return tensor(_reduced(node, [index]), below=within_rows([node[0].axes[index]])[0])


def _along(value: Value, indices: Sequence[int]) -> Value:
    within_rows(value.axes[index] for index in indices)
    return tensor(value.axes)


def _softmax(node: Node) -> Value:
    node.require_shared_from(1)
    if node.attribute("opset", node.opset) >= _SINGLE_AXIS_SOFTMAX_OPSET:
        return _along(node[0], [node.attribute("axis", -1)])
    rank = len(node[0].axes)
    return _along(node[0], range(place(node.attribute("axis", 1), rank), rank))


def _triangle(node: Node) -> Value:
    node.require_shared(1)
    return _along(node[0], [-2, -1])


def _top_k(node: Node) -> list[Value]:
    shape, index = list(node[0].axes), node.attribute("axis", -1)
    (whole,), (shape[index],) = within_rows([shape[index]]), node.sizes(1, "k")
    return [tensor(shape), tensor(shape, below=whole)]


def _matrix_product(left: Sequence[Axis], right: Sequence[Axis]) -> list[Axis]:
    within_rows([left[-1], right[-2] if len(right) > 1 else right[0]])
    return [*broadcast([left[:-2], right[:-2]]), *left[-2:-1], *(right[-1:] if len(right) > 1 else ())]


def _oriented(node: Node, position: int, flag: str) -> tuple[Axis, ...]:
    axes = node[position].axes
    return (*axes[:-2], *axes[-2:][::-1]) if node.attribute(flag, 0) else axes


def _mat_mul(node: Node, right: int = 1, bias: int | None = None) -> Value:
    """The left factor is the first operand. Those with no position here are scales and zero points."""
    node.require_unset("transBatchA", "transBatchB")
    shapes = [_matrix_product(_oriented(node, 0, "transA"), _oriented(node, right, "transB"))]
    for position, value in enumerate(node.operands):
        if value is not None and position == bias:
            shapes.append(list(value.axes))
        elif value is not None and position not in (0, right):
            # There may be a scale for each column of a weight, but none for each row of a batch.
            per_column = node[right].is_shared and position in _COLUMN_SCALES.get(node.operator, ())
            if not value.is_shared or not (per_column or all(axis == 1 for axis in value.axes)):
                raise Unproved(ACROSS_ROWS)
    return tensor(broadcast(shapes))


def _packed_mat_mul(node: Node) -> Value:
    node.require_shared_from(1)
    if not node.attribute("transB", 1):
        raise Unproved(UNKNOWN_FORM)
    return tensor(_matrix_product(node[0].axes, [unknown(), node.attribute("N")]))


def _einsum(node: Node) -> Value:
    terms, arrow, result = node.attribute("equation").decode().replace(" ", "").replace("...", ".").partition("->")
    letters: dict[str, Axis] = {}
    dotted: list[tuple[Axis, ...]] = []
    for term, value in zip(terms.split(","), node.given(), strict=True):
        axes = value.axes
        if "." in term:
            start = term.index(".")
            stop = start + len(axes) - len(term) + 1
            dotted.append(axes[start:stop])
            axes = axes[:start] + axes[stop:]
        for letter, axis in zip(term.replace(".", ""), axes, strict=True):
            letters[letter] = broadcast_axis(letters.get(letter, 1), axis)
    if not arrow:
        if terms != terms.lower():
            raise Unproved(UNKNOWN_FORM)
        result = "." + "".join(sorted(letter for letter in letters if terms.count(letter) == 1))
    parts = {letter: (axis,) for letter, axis in letters.items()} | {".": broadcast(dotted)}
    within_rows(axis for letter, axes in parts.items() if letter not in result for axis in axes)
    return tensor(axis for letter in result for axis in parts[letter])


_COLUMN_SCALES = {
    "MatMulInteger": (3,),
    "QLinearMatMul": (4, 5),
    "com.microsoft.MatMulIntegerToFloat": (3, 5),
    "com.microsoft.QGemm": (4, 5),
}
RULES: dict[str, Rule] = {
    **for_each(_ELEMENTWISE, elementwise),
    **for_each("BiasAdd BiasGelu FastGelu Gelu QuickGelu", elementwise, "com.microsoft"),
    **for_each("QLinearAdd QLinearLeakyRelu QLinearMul QLinearSigmoid", _quantized_elementwise, "com.microsoft"),
    **for_each("Add Mul", _add_or_multiply),
    **for_each("QuantizeLinear DequantizeLinear", _quantize),
    **for_each("QuantizeLinear DequantizeLinear", _quantize, "com.microsoft"),
    **for_each(_REDUCTIONS, _reduce),
    **for_each("ArgMax ArgMin", _arg_extreme),
    **for_each("Hardmax LogSoftmax Softmax com.microsoft.QLinearSoftmax", _softmax),
    **for_each("CumProd CumSum", lambda node: _along(node[0], [node.integers(1)[0]])),
    **for_each("MatMul MatMulInteger com.microsoft.FusedMatMul", _mat_mul),
    **for_each("Gemm com.microsoft.FusedGemm com.microsoft.GemmFastGelu", partial(_mat_mul, bias=2)),
    **for_each("MatMulBnb4 MatMulNBits", _packed_mat_mul, "com.microsoft"),
    **for_each("Trilu com.microsoft.Trilu", _triangle),
    "Cast": _cast,
    "CastLike": lambda node: Value(node[0].shape, node[0].batch_axis),
    "Clip": _clip,
    "Det": lambda node: tensor(_along(node[0], [-2, -1]).axes[:-2]),
    "DynamicQuantizeLinear": _dynamic_quantize,
    "Einsum": _einsum,
    "EyeLike": lambda node: _along(node[0], [0, 1]),
    "LpNormalization": lambda node: _along(node[0], [node.attribute("axis", -1)]),
    "Max": _maximum,
    "MeanVarianceNormalization": lambda node: _along(node[0], node.attribute("axes", (0, 2, 3)) or [0]),
    "QLinearMatMul": partial(_mat_mul, right=3),
    "TopK": _top_k,
    "com.microsoft.CDist": lambda node: tensor(_matrix_product(node[0].axes, node[1].axes[::-1])),
    "com.microsoft.MatMulIntegerToFloat": partial(_mat_mul, bias=6),
    "com.microsoft.QGemm": partial(_mat_mul, right=3, bias=6),
}

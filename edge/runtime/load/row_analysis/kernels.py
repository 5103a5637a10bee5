"""Operators that keep rows apart by their definition, but not as ONNX Runtime computes them.

Its vector code and its scalar code disagree on NaN, on casts out of range and on the order of INT64 values beyond 32
bits, and a row's address decides which of them it meets. Common operators get a repair, which `load.repairs`
carries out. The others are unproved. Which it is depends on a tensor's datatype, so those are followed here too.
"""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from edge.runtime.load.row_analysis.nodes import Node, for_each
from edge.runtime.load.row_analysis.values import ACROSS_ROWS, Unproved, Value
from edge.runtime.model_file import BF16, BOOL, FP16, FP32, FP64, INT64, UINT8, UINT32, UNKNOWN

OPERATORS = frozenset({
    "Cast", "CastLike", "Clip", "Hardmax", "LogSoftmax", "Max", "Min", "ReduceMax", "ReduceMin", "Resize", "Sign",
    "Upsample",
})  # fmt: skip
_VARIES = "gives results for some values that depend on a row's position in the batch"
_MAY_HOLD_NAN = (UNKNOWN, FP16, FP32, FP64, BF16)
_WHERE_OPSET, _SMALLEST_OPSET, _OPTIONAL_ROI_OPSET = 9, 11, 13

_TESTS = "Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual OptionalHasElement RegexFullMatch"
_UNTOLD = """
    BlackmanWindow EyeLike HammingWindow HannWindow com.microsoft.MurmurHash3 com.microsoft.QGemm
    ai.onnx.ml.CategoryMapper
"""
_FLOATS = "FeatureVectorizer LinearRegressor Normalizer OneHotEncoder SVMRegressor Scaler TreeEnsembleRegressor"
#: UINT8 stands for all the narrow integers that quantisation gives, and INT64 for any label.
_FIXED: dict[str, tuple[int, ...]] = {
    **for_each(_TESTS, (BOOL,)),
    **for_each(_UNTOLD, ()),
    **for_each("ArgMax ArgMin NonMaxSuppression NonZero Shape Size", (INT64,)),
    **for_each("QuantizeLinear com.microsoft.QuantizeLinear", (UINT8,)),
    **for_each(_FLOATS, (FP32,), "ai.onnx.ml"),
    **for_each("LinearClassifier SVMClassifier TreeEnsembleClassifier", (INT64, FP32), "ai.onnx.ml"),
    "DynamicQuantizeLinear": (UINT8, FP32, UINT8),
    "TfIdfVectorizer": (FP32,),
}
#: The operand whose type the first output has, where that is not the first.
_LIKE_OPERAND = {
    "CastLike": 1, "DequantizeLinear": 1, "OneHot": 2, "Where": 1, "com.microsoft.DequantizeLinear": 1,
    "com.microsoft.EmbedLayerNormalization": 2, "com.microsoft.GatherBlockQuantized": 2,
    "com.microsoft.MatMulIntegerToFloat": 2,
}  # fmt: skip
#: Every output has the type of the first.
_ALL_ALIKE = {
    "GRU", "LSTM", "RNN", "Split", "com.microsoft.SkipLayerNormalization",
    "com.microsoft.SkipSimplifiedLayerNormalization",
}  # fmt: skip
#: The subgraph that declares the outputs, and how many of its own come before them.
_BODIES = {"If": ("then_branch", 0), "Loop": ("body", 1), "Scan": ("body", 0)}


class Repair(Struct, frozen=True):
    """A change to one node, without which the proof does not hold."""

    proto: Any
    kind: Literal["spread_nan", "pick_extreme", "compare", "resize_as_image"]
    #: Of the node's data.
    datatype: int
    #: Those that an INT64 reduction works along.
    axes: tuple[int, ...] = ()


def output_datatypes(node: Node, operands: Sequence[int]) -> Sequence[int]:
    """For an operator that the analysis knows. Outputs past the end of the result are UNKNOWN."""
    name = node.operator
    if name in _FIXED:
        return _FIXED[name]
    if name in _BODIES:
        attribute, skipped = _BODIES[name]
        return [value.type.tensor_type.elem_type for value in node.attribute(attribute).output[skipped:]]
    match name:
        case "Cast":
            return [node.attribute("to")]
        case "Constant" | "ConstantOfShape":
            if (value := node.attribute("value")) is not None:
                return [value.data_type]
            given = "".join(node.attributes())
            return [INT64 if "int" in given else FP32 if "float" in given or not given else UNKNOWN]
        case "ai.onnx.ml.LabelEncoder":
            if (values := node.attribute("values_tensor")) is not None:
                return [values.data_type]
            return [FP32 if node.attribute("values_floats") else INT64]
        case "DequantizeLinear" if wanted := node.attribute("output_dtype"):
            return [wanted]
    position = _LIKE_OPERAND.get(name, 0)
    first = operands[position] if position < len(operands) else UNKNOWN
    return [first] * len(node.proto.output) if name in _ALL_ALIKE else [first, INT64] if name == "TopK" else [first]


def needed_repair(node: Node, result: Value, operands: Sequence[int], outputs: Sequence[int]) -> Repair | None:
    """For one of OPERATORS on rows. `operands` and `outputs` are datatypes. Raises Unproved."""
    datatype, name = operands[0], node.operator
    if name in ("Resize", "Upsample"):
        return _interpolation(node, result, datatype)
    if name in ("Clip", "Max", "Min", "Sign"):
        return _comparison(node, result, datatype)
    if name in ("ReduceMax", "ReduceMin") and datatype == INT64:
        if node.opset < _SMALLEST_OPSET:
            raise Unproved(_VARIES)
        # With no axes it does nothing, or it would have reduced the rows too.
        return Repair(node.proto, "pick_extreme", datatype, tuple(node.integers(1, "axes")))
    if datatype not in _MAY_HOLD_NAN:
        return None
    if name in ("ReduceMax", "ReduceMin"):
        if datatype in (FP16, FP32, FP64) and node.opset >= _WHERE_OPSET:
            return Repair(node.proto, "spread_nan", datatype)
        raise Unproved(_VARIES)
    if name == "Hardmax" or (datatype in (UNKNOWN, FP64) if name == "LogSoftmax" else outputs[0] == UINT32):
        raise Unproved(_VARIES)
    return None


def _comparison(node: Node, result: Value, datatype: int) -> Repair | None:
    # Of a marked result, only the shape can be used.
    if datatype not in (INT64, UNKNOWN) or result.mark or (node.operator != "Sign" and len(node.given()) == 1):
        return None
    if datatype == UNKNOWN or node.operator == "Sign" or node.opset < _WHERE_OPSET:
        raise Unproved(_VARIES)
    return Repair(node.proto, "compare", datatype)


def _interpolation(node: Node, result: Value, datatype: int) -> Repair | None:
    """Except in images, ONNX Runtime interpolates between rows too, and a weight of zero still spreads a NaN."""
    data, mode = node[0], node.attribute("mode", b"nearest")
    if mode == b"nearest" or (data.batch_axis == 0 and len(data.axes) >= 4):
        return None
    is_signal = data.batch_axis == 0 and len(data.axes) == 3 and result.axes[1] == data.axes[1]
    if is_signal and mode == b"linear" and node.opset >= _OPTIONAL_ROI_OPSET and not node.attribute("axes"):
        return Repair(node.proto, "resize_as_image", datatype)
    raise Unproved(ACROSS_ROWS)

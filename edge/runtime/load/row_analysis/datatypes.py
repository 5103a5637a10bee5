"""The datatypes of a node's outputs, as `TensorProto.DataType` numbers, from those of its operands."""

from collections.abc import Sequence

from edge.runtime.load.row_analysis.nodes import Node

UNKNOWN, FP32, UINT8, INT64, BOOL, FP16, FP64, UINT32, BF16 = 0, 1, 2, 7, 9, 10, 11, 12, 16


def _ml(names: str) -> list[str]:
    return [f"ai.onnx.ml.{name}" for name in names.split()]


_TESTS = "Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual OptionalHasElement RegexFullMatch"
_UNTOLD = """
    BlackmanWindow EyeLike HammingWindow HannWindow com.microsoft.MurmurHash3 com.microsoft.QGemm
    ai.onnx.ml.CategoryMapper
"""
_FLOATS = "FeatureVectorizer LinearRegressor Normalizer OneHotEncoder SVMRegressor Scaler TreeEnsembleRegressor"
#: UINT8 stands for all the narrow integers that quantisation gives, and INT64 for any label.
_FIXED: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_TESTS.split(), (BOOL,)),
    **dict.fromkeys(_UNTOLD.split(), ()),
    **dict.fromkeys(("ArgMax", "ArgMin", "NonMaxSuppression", "NonZero", "Shape", "Size"), (INT64,)),
    **dict.fromkeys(("QuantizeLinear", "com.microsoft.QuantizeLinear"), (UINT8,)),
    **dict.fromkeys(("TfIdfVectorizer", *_ml(_FLOATS)), (FP32,)),
    **dict.fromkeys(_ml("LinearClassifier SVMClassifier TreeEnsembleClassifier"), (INT64, FP32)),
    "DynamicQuantizeLinear": (UINT8, FP32, UINT8),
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

"""Applies the rule of a node's operator, behind the checks that every rule relies on."""

from collections.abc import Container

from edge.runtime.load.row_analysis import arithmetic, classical, indexing, layers, layout
from edge.runtime.load.row_analysis.folding import fold
from edge.runtime.load.row_analysis.nodes import Node, Rule, for_each
from edge.runtime.load.row_analysis.sizes import unknown
from edge.runtime.load.row_analysis.values import (
    ACROSS_ROWS,
    BatchSize,
    Items,
    Positional,
    Ragged,
    RowNumber,
    Unproved,
    Value,
    tensor,
)

#: What a rule raises for a node that breaks its operator's schema. ONNX Runtime has not checked the graph yet.
MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)

_RANDOM = "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike"
_RANDOM_OPERATORS = frozenset(_RANDOM.split())
#: These look at a whole tensor, so they are harmless only on shared ones.
_WHOLE_TENSOR = """
    NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss StringSplit Unique
    com.microsoft.DynamicQuantizeLSTM com.microsoft.DynamicQuantizeMatMul
"""
#: The operators whose rules handle a mark, and on which operands. To any other, it is a dependence on the batch.
_TAKERS: dict[type, dict[str, Container[int]]] = {
    BatchSize: {
        "ConstantOfShape": (0,), "Expand": (1,), "Range": (1,), "Reshape": (1,), "Resize": (3,), "Slice": (2,),
        "Tile": (1,), "Shape": (0,), "Size": (0,), "CastLike": (1,),
    },
    RowNumber: {
        **dict.fromkeys(
            ("Cast", "Concat", "Expand", "Flatten", "Reshape", "Shape", "Squeeze", "Tile", "Transpose", "Unsqueeze"),
            (0,),
        ),
        **dict.fromkeys(("CastLike", "Gather", "GatherND", "ScatterND"), (1,)),
        **dict.fromkeys(("Add", "Mul"), (0, 1)),
        "Max": range(8),
    },
    Positional: {"Max": range(8), "Shape": (0,)},
    Ragged: {"Flatten": (0,), "TfIdfVectorizer": (0,)},
    Items: {"ConcatFromSequence": (0,), "OptionalHasElement": (0,), "SequenceAt": (0,)},
}  # fmt: skip
#: These may give a result without a batch axis for an operand that has one.
_KEEP_NO_ROWS = {"CastLike", "OptionalHasElement", "SequenceConstruct", "Shape", "Size", "SplitToSequence"}


def apply(node: Node) -> list[Value]:
    """The node's outputs, or as many of the first as can be proved. Raises Unproved."""
    name = node.operator
    # It passes on any mark.
    if name == "Identity":
        return [node[0]]
    if name in _RANDOM_OPERATORS or (name == "Dropout" and node.integers(2) not in ([], [0])):
        raise Unproved("is random")
    has_rows = marked = False
    for value in node.operands:
        if value is not None:
            has_rows = has_rows or value.batch_axis is not None
            marked = marked or value.mark is not None
    try:
        if not has_rows and (folded := fold(node)) is not None:
            return [folded]
        for position, value in enumerate(node.operands if marked else ()):
            if value and value.mark and position not in _TAKERS[type(value.mark)].get(name, ()):
                raise Unproved(value.complaint)
        result = RULES[name](node)
    except (Unproved, *MALFORMED):
        if has_rows or marked:
            raise
        # Whatever it does to shared tensors, it does the same in every batch.
        return [Value(None)] * len(node.proto.output)
    outputs = [result] if isinstance(result, Value) else result
    if has_rows and name not in _KEEP_NO_ROWS and any(value.batch_axis is None for value in outputs):
        raise Unproved(ACROSS_ROWS)
    return outputs


def _across_rows(node: Node) -> Value:
    raise Unproved(ACROSS_ROWS)


def _suppression(node: Node) -> Value:
    node.require_shared_from(0)
    return tensor([unknown(), 3])


RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **classical.RULES,
    **indexing.RULES,
    **layers.RULES,
    **layout.RULES,
    **for_each(f"{_WHOLE_TENSOR} {_RANDOM}", _across_rows),
    "NonMaxSuppression": _suppression,
}

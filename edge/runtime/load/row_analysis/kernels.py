"""Operators that keep rows apart by their definition, but not as ONNX Runtime computes them.

Its vector code and its scalar code disagree on NaN, on casts out of range and on the order of INT64 values beyond 32
bits, and a row's address decides which of them it meets. Common operators get a repair, which `load.repairs`
carries out. The others are unproved.
"""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from edge.runtime.load.row_analysis.datatypes import BF16, FP16, FP32, FP64, INT64, UINT32, UNKNOWN
from edge.runtime.load.row_analysis.nodes import Node
from edge.runtime.load.row_analysis.values import ACROSS_ROWS, Unproved, Value

OPERATORS = frozenset({
    "Cast", "CastLike", "Clip", "Hardmax", "LogSoftmax", "Max", "Min", "ReduceMax", "ReduceMin", "Resize", "Sign",
    "Upsample",
})  # fmt: skip
_VARIES = "gives results for some values that depend on a row's position in the batch"
_MAY_HOLD_NAN = (UNKNOWN, FP16, FP32, FP64, BF16)
_WHERE_OPSET, _SMALLEST_OPSET, _OPTIONAL_ROI_OPSET = 9, 11, 13


class Repair(Struct, frozen=True):
    """A change to one node, without which the proof does not hold."""

    proto: Any
    kind: Literal["spread_nan", "pick_extreme", "compare", "resize_as_image"]
    #: Of the node's data.
    datatype: int
    #: Those that an INT64 reduction works along.
    axes: tuple[int, ...] = ()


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

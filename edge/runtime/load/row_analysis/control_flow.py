"""Rules for If, Loop and Scan, whose course must be the same for every batch."""

from collections.abc import Callable, Sequence
from typing import Any

from edge.runtime.load.row_analysis.nodes import Node, place
from edge.runtime.load.row_analysis.sizes import counts_rows, unknown
from edge.runtime.load.row_analysis.values import (
    UNKNOWN_FORM,
    Axis,
    BatchSize,
    Element,
    Rows,
    Unproved,
    Value,
    tensor,
    within_rows,
)

#: Gives a subgraph's outputs for these inputs. Raises Unproved.
Run = Callable[[Any, Sequence[Value]], list[Value]]
_UNBATCHED_SCAN_OPSET = 9
#: Each round but the last loses some knowledge, and there is little to lose.
_MOST_ROUNDS = 8


def _if(node: Node, run: Run) -> list[Value]:
    _require_shared(node[0])
    branches = [node.attribute("then_branch"), node.attribute("else_branch")]
    if node[0].elements in ((0,), (1,)):
        return run(branches[node[0].elements == (0,)], [])
    return _either(run(branches[0], []), run(branches[1], []), unknown())


def _loop(node: Node, run: Run) -> list[Value]:
    for control in node.given_at(0, 1):
        _require_shared(control)
    body, initial = node.attribute("body"), node.given(2)

    def step(carried: list[Value]) -> list[Value]:
        again, *outputs = run(body, [*map(_control_input, body.input[:2]), *carried])
        _require_shared(again)
        return outputs

    final, collected = _settle(initial, step)
    steps = unknown()
    return final + [_stacked(value, 0, steps) for value in collected]


def _control_input(declaration: Any) -> Value:
    """A loop's step number or condition, which ONNX Runtime gives the rank that the body declares."""
    declared = declaration.type.tensor_type
    return Value((1,) * len(declared.shape.dim) if declared.HasField("shape") else None)


def _scan(node: Node, run: Run) -> list[Value]:
    if node.opset < _UNBATCHED_SCAN_OPSET:
        raise Unproved(UNKNOWN_FORM)
    count, operands = node.attribute("num_scan_inputs"), node.given()
    slices, steps = [], []
    for value, axis in zip(operands[-count:], node.attribute("scan_input_axes") or [0] * count, strict=True):
        if value.mark is not None:
            raise Unproved(value.complaint)
        index = place(axis, len(value.axes))
        steps += within_rows([value.axes[index]])
        slices.append(tensor(value.axes[:index] + value.axes[index + 1 :]))
    final, collected = _settle(operands[:-count], lambda carried: run(node.attribute("body"), carried + slices))
    axes = node.attribute("scan_output_axes") or [0] * len(collected)
    return final + [_stacked(value, axis, steps[0]) for value, axis in zip(collected, axes, strict=True)]


def _settle(carried: list[Value], step: Callable[[list[Value]], list[Value]]) -> tuple[list[Value], list[Value]]:
    """Finds what holds of the carried values after any number of steps. Also gives a step's other outputs."""
    origin = unknown()
    for _ in range(_MOST_ROUNDS):
        outputs = step(carried)
        following, collected = outputs[: len(carried)], outputs[len(carried) :]
        if (widened := _either(carried, following, origin)) == carried:
            # A length that changes from step to step is not the same after the loop as it was inside.
            return _either(carried, following, unknown()), collected
        carried = widened
    raise Unproved(UNKNOWN_FORM)


def _either(these: list[Value], those: list[Value], origin: object) -> list[Value]:
    return [_common(*pair, (origin, index)) for index, pair in enumerate(zip(these, those, strict=True))]


def _common(one: Value, other: Value, origin: object) -> Value:
    """What holds of both. Lengths in which they differ become unknowns that are named after `origin`."""
    if one == other:
        return one
    if one.shape is None or other.shape is None or len(one.shape) != len(other.shape):
        if one.is_shared and other.is_shared:
            return Value(None)
        raise Unproved(UNKNOWN_FORM)
    if one.mark != other.mark or one.mark not in (None, BatchSize()):
        raise Unproved((one if one.mark else other).complaint)
    shape: list[Axis] = []
    for index, (axis, rival) in enumerate(zip(one.shape, other.shape, strict=True)):
        if axis != rival and (isinstance(axis, Rows) or isinstance(rival, Rows)):
            raise Unproved("may move the batch axis")
        shape.append(axis if axis == rival else unknown(origin, index))
    if one.mark is None:
        return tensor(shape)
    elements: list[Element] = []
    for index, (element, second) in enumerate(zip(one.elements or (), other.elements or (), strict=True)):
        if one.shape != other.shape or (element != second and (counts_rows(element) or counts_rows(second))):
            raise Unproved(one.complaint)
        elements.append(element if element == second else unknown(origin, "element", index, signed=True))
    return Value(one.shape, None, tuple(elements), one.mark)


def _stacked(value: Value, axis: int, steps: Axis) -> Value:
    if value.mark is not None:
        raise Unproved(value.complaint)
    if value.shape is None:
        return value
    index = place(axis, len(value.shape) + 1)
    return tensor([*value.shape[:index], steps, *value.shape[index:]])


def _require_shared(control: Value) -> None:
    if control.mark is not None:
        raise Unproved(control.complaint)
    if control.batch_axis is not None:
        raise Unproved("takes one course for all the rows of a batch")


RULES: dict[str, Callable[[Node, Run], list[Value]]] = {"If": _if, "Loop": _loop, "Scan": _scan}

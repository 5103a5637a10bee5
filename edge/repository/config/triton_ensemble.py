"""Reads `ensemble_scheduling`, and checks all that needs no member. Messages hold the words of Triton's."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from edge.core.ensemble import EnsembleSpec, Step
from edge.core.errors import LoadError, quoted

PLATFORM = "ensemble"
_MEMBERS_FIELDS = ("backend", "instance_group", "optimization", "model_warmup")


def read_ensemble(message: Any, name: str) -> EnsembleSpec | None:
    """None for any other kind of model."""
    if message.platform != PLATFORM and not message.HasField("ensemble_scheduling"):
        return None
    if message.platform not in ("", PLATFORM):
        raise LoadError(f"ensemble scheduling cannot be set for model '{name}' whose platform is not {PLATFORM}")
    for field, _ in message.ListFields():
        if field.name in _MEMBERS_FIELDS:
            raise LoadError(f"{field.name} should not be specified for ensemble '{name}'; give it to a member")
    scheduling = message.ensemble_scheduling
    for field, given in (("step", scheduling.step), ("input", message.input), ("output", message.output)):
        if not given:
            raise LoadError(f"must specify '{field}' for ensemble '{name}'")
    steps = [_step(item, f"step {number} of ensemble '{name}'") for number, item in enumerate(scheduling.step)]
    inputs, outputs = ([tensor.name for tensor in tensors] for tensors in (message.input, message.output))
    writers = _writers(steps, inputs, name)
    _check_uses(steps, writers, inputs, outputs, name)
    return EnsembleSpec(_in_order(steps, writers, name), getattr(scheduling, "max_inflight_requests", 0))


def _step(item: Any, where: str) -> Step:
    for field in ("model_name", "input_map", "output_map"):
        if not getattr(item, field):
            raise LoadError(f"must specify '{field}' in {where}")
    if item.model_namespace:
        raise LoadError(f"model_namespace is not supported, in {where}")
    # Left out, it is 0, with which Triton asks for a version that hardly any model has.
    version = str(item.model_version) if item.model_version > 0 else ""
    return Step(item.model_name, version, dict(sorted(item.input_map.items())), dict(sorted(item.output_map.items())))


def _writers(steps: Sequence[Step], inputs: Sequence[str], name: str) -> dict[str, int]:
    """The step that gives each tensor."""
    writers: dict[str, int] = {}
    for number, step in enumerate(steps):
        for tensor in step.outputs.values():
            if tensor in inputs:
                raise LoadError(f"step {number} of ensemble '{name}' writes to its input {quoted(tensor)}")
            if tensor in writers:
                raise LoadError(
                    f"ensemble tensor {quoted(tensor)} can appear in an output map only once for ensemble '{name}', "
                    f"but steps {writers[tensor]} and {number} both give it"
                )
            writers[tensor] = number
    return writers


def _check_uses(
    steps: Sequence[Step], writers: dict[str, int], inputs: Sequence[str], outputs: Sequence[str], name: str
) -> None:
    read = [tensor for step in steps for tensor in step.inputs.values()]
    given = {*inputs, *writers}
    for tensor in inputs:
        if tensor not in read:
            raise LoadError(f"ensemble input {quoted(tensor)} for ensemble '{name}' is not used: no input_map has it")
    for tensor in outputs:
        if tensor not in given:
            raise LoadError(f"ensemble output {quoted(tensor)} for ensemble '{name}' is not used: no output_map has it")
    for tensor in read:
        if tensor not in given:
            raise LoadError(
                f"ensemble tensor {quoted(tensor)} is unused in ensemble '{name}': it is read, but it is no input and "
                "no output_map has it"
            )
    for tensor in writers:
        if tensor not in read and tensor not in outputs:
            raise LoadError(f"ensemble tensor {quoted(tensor)} is unused in ensemble '{name}': nothing reads it")


def _in_order(steps: Sequence[Step], writers: dict[str, int], name: str) -> tuple[Step, ...]:
    needs = {
        number: [writers[tensor] for tensor in step.inputs.values() if tensor in writers]
        for number, step in enumerate(steps)
    }
    try:
        return tuple(steps[number] for number in TopologicalSorter(needs).static_order())
    except CycleError as error:
        circle = " -> ".join(map(str, error.args[1]))
        raise LoadError(f"the steps {circle} of ensemble '{name}' wait for each other, so none can run") from None

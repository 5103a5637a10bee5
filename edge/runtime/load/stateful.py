"""Checks a sequence model's state and control tensors against its graph, and supplies them to a warm-up."""

from msgspec.structs import replace

from edge.core.axes import moved
from edge.core.errors import LoadError, quoted
from edge.core.sequences import Sequencing, State, one_row
from edge.core.spec import DeclaredTensor, ModelSpec
from edge.core.tensors import Shape, Signature, Tensor, TensorSpec, named_tensor


def with_sequence_tensors(served: Signature, graph: Signature, spec: ModelSpec, sequencing: Sequencing) -> Signature:
    """Adds those that the config does not list, and makes each of the inputs required. Raises LoadError."""
    inputs, outputs = {each.name: each for each in served.inputs}, {each.name: each for each in served.outputs}
    for control in sequencing.controls:
        subject = f"config.pbtxt: the control input {quoted(control.name)}"
        actual = inputs[control.name] = replace(
            named_tensor(subject, "input", control.name, graph.inputs), optional=False
        )
        if actual.datatype != control.datatype:
            raise LoadError(f"{subject} is declared as {control.datatype}, but the model has {actual.datatype}")
    for state in sequencing.states:
        fed = named_tensor(f"state: input {quoted(state.input_name)}", "input", state.input_name, graph.inputs)
        kept = named_tensor(f"state: output {quoted(state.output_name)}", "output", state.output_name, graph.outputs)
        _check_state(state, fed, kept, spec)
        inputs[fed.name] = replace(fed, optional=False)
        outputs.setdefault(kept.name, kept)
    return replace(served, inputs=tuple(inputs.values()), outputs=tuple(outputs.values()))


def declare_sequence_tensors(
    inputs: tuple[DeclaredTensor, ...], outputs: tuple[DeclaredTensor, ...], sequencing: Sequencing, has_rows: bool
) -> tuple[tuple[DeclaredTensor, ...], tuple[DeclaredTensor, ...]]:
    """Adds them to those of a model that has no graph to describe them."""
    fed = {each.name: each for each in inputs}
    kept = {each.name: each for each in outputs}
    for control in sequencing.controls:
        fed[control.name] = DeclaredTensor(control.name, control.datatype, (-1,) * has_rows + (1,))
    for state in sequencing.states:
        assert state.datatype and state.shape is not None
        fed[state.input_name] = DeclaredTensor(state.input_name, state.datatype, state.shape)
        kept.setdefault(state.output_name, DeclaredTensor(state.output_name, state.datatype, state.shape))
    return tuple(fed.values()), tuple(kept.values())


def as_first_step(inputs: list[Tensor], spec: ModelSpec, signature: Signature) -> list[Tensor]:
    """A request as a client writes it, as the session takes it. Each row starts a sequence, unless it brings state."""
    inputs = moved(inputs, spec.settings.moved_axes, to_front=True)
    if (sequencing := spec.sequencing) is None:
        return inputs
    specs = {each.name: each for each in signature.inputs}
    added = [state.initial(specs[state.input_name], 0) for state in sequencing.states]
    added += [each.tensor(one_row(specs[each.name]), 1, True, False) for each in sequencing.controls]
    given, rows = {each.name for each in inputs}, next((each.shape[0] for each in inputs if each.shape), 1)
    for tensor in added:
        if tensor.name not in given:
            if (specs[tensor.name].shape or ())[:1] == (-1,) and tensor.shape[0] == 1 and spec.declared_batch_size != 0:
                tensor = replace(tensor, shape=(rows, *tensor.shape[1:]), data=bytes(tensor.data) * rows)
            inputs.append(tensor)
    return inputs


def _check_state(state: State, fed: TensorSpec, kept: TensorSpec, spec: ModelSpec) -> None:
    subject = f"state: input {quoted(fed.name)}"
    if state.datatype not in (None, fed.datatype):
        raise LoadError(f"{subject} is declared as {state.datatype}, but the model has {fed.datatype}")
    if not _agree(state.shape, fed.shape):
        raise LoadError(f"{subject} is declared with shape {_text(state.shape)}, but the model has {_text(fed.shape)}")
    if fed.datatype != kept.datatype or not _agree(fed.shape, kept.shape):
        raise LoadError(
            f"{subject} is {fed.datatype} {_text(fed.shape)}, so it cannot be fed from output {quoted(kept.name)}, "
            f"which is {kept.datatype} {_text(kept.shape)}"
        )
    if state.initial_shape is not None:
        return
    if fed.shape is None:
        raise LoadError(f"{subject} has no declared shape, so give it an initial_state in a config.pbtxt")
    if -1 in fed.shape[1:] and fed.shape[0] != -1 and fed.name not in spec.settings.batch_axis:
        raise LoadError(
            f"{subject} has shape {_text(fed.shape)}, so say which axis is its batch's: "
            f"'batchAxis: {{{fed.name}: {fed.shape.index(-1)}}}', or 0 if that axis grows with the sequence"
        )


def _agree(one: Shape | None, other: Shape | None) -> bool:
    if one is None or other is None:
        return True
    return len(one) == len(other) and all(a == b or -1 in (a, b) for a, b in zip(one, other, strict=True))


def _text(shape: Shape | None) -> str:
    return "of any rank" if shape is None else str(list(shape))

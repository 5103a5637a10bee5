"""The tensors of a step: what its client sends and sees, what the server adds, and what it keeps for the next."""

from msgspec.structs import replace

from edge.core.errors import BadRequest, ModelCrashed, Unsupported, quoted
from edge.core.inference import InferRequest, ModelFacts, SequenceStep
from edge.core.sequences import Sequencing, one_row
from edge.core.spec import ModelSpec
from edge.core.tensors import Tensor, to_keep
from edge.wire.validate import check_request

_LONGEST_ID = 128


def check_id(request: InferRequest, sequencing: Sequencing) -> SequenceStep:
    """Raises EdgeError, with Triton's texts."""
    flags, model = request.sequence, quoted(request.model)
    if flags is None or not flags.id:
        raise BadRequest(
            f"inference request to model {model} must specify a non-zero or non-empty correlation ID; send the "
            "parameters sequence_id and, on a sequence's first request, sequence_start"
        )
    if isinstance(flags.id, str) and len(flags.id) > _LONGEST_ID:
        raise Unsupported(f"string correlation ID cannot be longer than {_LONGEST_ID} characters")
    if isinstance(flags.id, int) and not 0 < flags.id < 1 << 64:
        raise BadRequest(f"sequence_id: expected a string or an unsigned 64-bit integer, got {quoted(flags.id)}")
    for control in sequencing.controls:
        if control.kind == "CORRID" and isinstance(flags.id, str) != (control.datatype == "BYTES"):
            given = "TYPE_STRING" if isinstance(flags.id, str) else "TYPE_UINT64"
            raise BadRequest(
                f"sequence batching control {quoted(control.name)} data-type is '{given}', but model {model} "
                f"expects 'TYPE_{control.datatype.replace('BYTES', 'STRING')}'"
            )
    return flags


def not_started(sequence_id: int | str, model: str, failure: str) -> BadRequest:
    shown = sequence_id if isinstance(sequence_id, int) else quoted(sequence_id, 128)[1:-1]
    cause = (
        f"it has ended because {failure}" if failure else "it was never started, has ended, or was idle for too long"
    )
    return BadRequest(
        f"inference request for sequence {shown} to model {quoted(model)} must specify the START flag on the first "
        f"request of the sequence: {cause}"
    )


class StepTensors:
    """For one loaded model. `facts` are as clients see them: without control and state tensors."""

    def __init__(self, spec: ModelSpec, sequencing: Sequencing, inner: ModelFacts) -> None:
        self.inner = inner
        signature, axes = inner.signature, spec.settings.moved_axes
        specs = {each.name: each for each in signature.inputs}
        self._controls = [(control, one_row(specs[control.name])) for control in sequencing.controls]
        self._states = sequencing.states
        self.initial = [state.initial(specs[state.input_name], axes.get(state.input_name, 0)) for state in self._states]
        # As in Triton, a state's output is shown only where the config lists it.
        self._hidden = {state.output_name for state in self._states} - {each.name for each in spec.outputs}
        inputs = tuple(each for each in signature.inputs if each.name not in sequencing.input_names)
        outputs = tuple(each for each in signature.outputs if each.name not in self._hidden)
        self.facts = replace(inner, signature=replace(signature, inputs=inputs, outputs=outputs))
        has_rows = inner.batching.size or spec.declared_batch_size
        self._row_axes = {each.name: axes.get(each.name, 0) for each in inputs if has_rows and not each.optional}

    def request_for(self, request: InferRequest, flags: SequenceStep, state: list[Tensor]) -> InferRequest:
        """What the model is asked, which with state is always for all of its outputs. Raises BadRequest."""
        inputs = check_request(request, self.facts.signature)
        for tensor in inputs:
            if tensor.shape and tensor.name in self._row_axes and tensor.shape[self._row_axes[tensor.name]] != 1:
                raise BadRequest(
                    f"inference request to model {quoted(request.model)} must specify batch-size 1 due to requirements "
                    f"of sequence batcher, but input {quoted(tensor.name)} has shape {list(tensor.shape)}"
                )
        controls = [each.tensor(shape, flags.id, flags.is_start, flags.is_end) for each, shape in self._controls]
        return replace(request, inputs=[*inputs, *controls, *state], outputs=() if self._states else request.outputs)

    def split(self, outputs: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The client's outputs, and the next step's state inputs. Raises ModelCrashed."""
        given, state = {tensor.name: tensor for tensor in outputs}, []
        for each in self._states:
            if (tensor := given.get(each.output_name)) is None:
                raise ModelCrashed(f"the model did not give its state output {quoted(each.output_name)}")
            state.append(Tensor(each.input_name, tensor.datatype, tensor.shape, to_keep(tensor.data)))
        return [tensor for tensor in outputs if tensor.name not in self._hidden], state

"""Checks that a model's answers hold under its `padding` settings."""

from msgspec.structs import replace

from edge.core.errors import LoadError, quoted
from edge.core.padding import pad, trim
from edge.core.spec import Padding
from edge.core.tensors import Signature
from edge.runtime.arrays import to_arrays, to_tensors
from edge.runtime.comparison import difference, error_scale
from edge.runtime.model import Arrays, RunFailure
from edge.runtime.probe import stack
from edge.runtime.session import Session

_MOST_ROWS = 4
_SHORTEST_BUCKET = 8


def answers_hold(session: Session, padding: Padding, rows: list[Arrays]) -> bool:
    """False if no row could show it. Raises LoadError if padding changes an answer."""
    largest = max(padding.buckets)
    usual = min((bucket for bucket in padding.buckets if bucket >= _SHORTEST_BUCKET), default=largest)
    # The largest bucket may be more than the model can take, which would fail requests that work unpadded.
    trials = {largest: rows[:1], usual: rows[:_MOST_ROWS]}
    return all([_holds_at(session, replace(padding, buckets=(size,)), some) for size, some in trials.items()])  # noqa: C419


def in_bucket(inputs: Arrays, signature: Signature, padding: Padding, bucket: int) -> Arrays:
    """The inputs, cut or padded to this length."""
    tensors = to_tensors(signature.inputs, _shortened(inputs, padding, bucket, by=0))
    return to_arrays(pad(tensors, replace(padding, buckets=(bucket,)))[0])


def _holds_at(session: Session, padding: Padding, rows: list[Arrays]) -> bool:
    signature, (bucket,) = session.signature, padding.buckets
    cases: dict[object, list[tuple[Arrays, int, Arrays]]] = {}
    for index, row in enumerate(rows):
        row = _shortened(row, padding, bucket - 1, by=index)
        tensors, length = pad(to_tensors(signature.inputs, row), padding)
        if 0 < length < bucket and not isinstance(alone := session.attempt(row), RunFailure):
            cases.setdefault(tuple(each.shape for each in tensors), []).append((to_arrays(tensors), length, alone))
    for batch in cases.values():
        together = session.attempt(stack([padded for padded, _, _ in batch]))
        if isinstance(together, RunFailure):
            raise LoadError(f"padding: the model fails on input padded to {bucket}: {together.message}")
        for index, (_, length, alone) in enumerate(batch):
            own = {name: array[index : index + 1] if array.ndim else array for name, array in together.items()}
            for name, array in to_arrays(trim(to_tensors(signature.outputs, own), padding, length)).items():
                if change := difference(alone[name], array, session.tolerance, error_scale([alone[name]])):
                    untrimmed = array.shape != alone[name].shape and name not in padding.outputs
                    advice = "name it under padding.outputs" if untrimmed else "check the axes and pad values"
                    raise LoadError(
                        f"padding changes answers: output {quoted(name)} {change} when length {length} is padded to "
                        f"{bucket}; {advice}"
                    )
    return bool(cases)


def _shortened(row: Arrays, padding: Padding, longest: int, by: int) -> Arrays:
    shortened = dict(row)
    for name in padding.inputs.keys() & row.keys():
        axis = padding.inputs[name].axis
        length = max(1, min(row[name].shape[axis], longest) - by)
        shortened[name] = row[name][(slice(None),) * axis + (slice(length),)].copy()
    return shortened

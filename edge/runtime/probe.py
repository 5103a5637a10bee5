"""Decides whether a model may be batched, by comparing rows run together with the same rows run alone."""

from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from edge.core.errors import LoadError, quoted
from edge.core.inference import Batching
from edge.core.spec import DEFAULT_BATCH_SIZE
from edge.core.tensors import Signature
from edge.runtime.comparison import difference, error_scale, is_float
from edge.runtime.model import Arrays, RunFailure
from edge.runtime.samples import Recipe, find_recipe, required_inputs, widen
from edge.runtime.session import Session

_FEWEST_ROWS, MOST_ROWS = 4, 8
#: Larger rows get the fewest runs.
_SMALL_ROW_ELEMENTS = 1024
_SHORTEST_AXIS = 8


class Verdict(Struct, frozen=True):
    """`agrees` is None where the rows showed nothing either way."""

    agrees: bool | None
    reason: str
    #: Single rows that the model accepts.
    rows: list[Arrays] = []


def why_no_batch_axis(signature: Signature, shares_scalars: bool = False) -> str:
    """Empty if the signature allows batching."""
    inputs = required_inputs(signature)
    if not inputs:
        return "the model has no required input"
    if shares_scalars:
        inputs = [spec for spec in inputs if spec.shape != ()] or inputs
    for role, specs in (("input", inputs), ("output", signature.outputs)):
        for spec in specs:
            subject = f"{role} {quoted(spec.name)}"
            if spec.shape is None:
                if role == "input":
                    return f"{subject} has no declared shape"
            elif not spec.shape:
                return f"{subject} is a scalar"
            elif spec.shape[0] != -1:
                return f"{subject} has a fixed first axis of {spec.shape[0]}"
    return ""


def decide(batch_size: int | None, session: Session, verdict: Verdict) -> tuple[Batching, str]:
    """Weighs the setting against the probe. Also gives a warning, or an empty string."""
    if batch_size is None:
        return Batching(DEFAULT_BATCH_SIZE if verdict.agrees else 0, verdict.reason), ""
    if obstacle := why_no_batch_axis(session.signature, session.shares_scalars):
        # One row at a time is what many existing configs say for "no batching".
        if batch_size == 1:
            return Batching(0, obstacle), ""
        raise LoadError(
            f"the batch size is set to {batch_size}, but the model has no common first axis to batch on: {obstacle}"
        )
    warning = ""
    if not verdict.agrees:
        warning = f"batching with a size of {batch_size} as configured, though it may change answers: {verdict.reason}"
    return Batching(batch_size, "the batch size is configured", splits=True), warning


def probe(session: Session, recipe: Recipe | RunFailure | None, real: Arrays | None, row_mixing: str) -> Verdict:
    """`real` is the input of warmup.json. Without a `recipe`, one is looked for."""
    if obstacle := why_no_batch_axis(session.signature, session.shares_scalars):
        return Verdict(False, obstacle)
    groups = []
    if real_rows := _split(session.signature, real):
        alike = find_recipe(session, {name: array.shape for name, array in real_rows[0].items()})
        groups.append(real_rows + (_made_up_rows(session, alike) if isinstance(alike, Recipe) else []))
    recipe = recipe or find_recipe(session)
    if isinstance(recipe, Recipe) and _has_long_axes(recipe):
        groups.append(_made_up_rows(session, recipe))

    rows = [group[0] for group in groups]
    if row_mixing:
        return Verdict(False, row_mixing, rows)
    if not groups:
        return Verdict(None, "the model rejects made-up input; give it real rows in warmup.json")
    verdicts = [_compare(session, group) for group in groups]
    # One disagreement outweighs any agreement, which outweighs a lack of evidence.
    verdict = min(verdicts, key=lambda each: (False, True, None).index(each.agrees))
    return Verdict(verdict.agrees, verdict.reason, [row for each in verdicts for row in each.rows])


def stack(rows: list[Arrays]) -> Arrays:
    """The rows must agree on their scalars."""
    return {name: np.concatenate([row[name] for row in rows]) if one.ndim else one for name, one in rows[0].items()}


def _compare(session: Session, candidates: list[Arrays]) -> Verdict:
    rows, answers = [], []
    scalars = {name: array for name, array in candidates[0].items() if not array.ndim}
    candidates = [row | scalars for row in candidates]
    for row in {tuple(map(_fingerprint, row.values())): row for row in candidates}.values():
        if not isinstance(answer := session.attempt(row), RunFailure):
            rows.append(row)
            answers.append(answer)
    for answer in answers:
        for name, array in answer.items():
            if array.size == 0:
                return Verdict(False, f"output {quoted(name)} is empty for the probe's input", rows)
            if array.shape[:1] != (1,):
                return Verdict(False, f"output {quoted(name)} has shape {list(array.shape)} for one row", rows)
    if len(rows) > 1 and (reason := _disagreement(session, rows, answers)):
        return Verdict(False, reason, rows)
    if len(rows) < _FEWEST_ROWS:
        reason = f"the model accepts under {_FEWEST_ROWS} distinct rows of the probe's; give it more in warmup.json"
        return Verdict(None, reason, rows)
    constant = [name for name in answers[0] if not _varies([answer[name] for answer in answers])]
    # Noise often gets one label throughout, but then the scores beside it vary.
    telling = (
        constant if len(constant) == len(answers[0]) else [name for name in constant if is_float(answers[0][name])]
    )
    if telling:
        reason = f"output {quoted(telling[0])} is the same for all of the probe's rows; give real ones in warmup.json"
        return Verdict(None, reason, rows)
    return Verdict(True, f"{len(rows)} rows gave the same answers together as alone", rows)


def _disagreement(session: Session, rows: list[Arrays], answers: list[Arrays]) -> str:
    together = session.attempt(stack(rows))
    if isinstance(together, RunFailure):
        return f"the model runs single rows but not {len(rows)} together: {together.message}"
    for name, batch in together.items():
        if batch.shape[:1] != (len(rows),):
            return f"output {quoted(name)} has shape {list(batch.shape)} for {len(rows)} rows"
        scale = error_scale([answer[name] for answer in answers])
        for index, answer in enumerate(answers):
            if change := difference(answer[name], batch[index : index + 1], session.tolerance, scale):
                again = session.attempt(rows[index])
                if isinstance(again, RunFailure) or difference(answer[name], again[name], session.tolerance, scale):
                    return f"output {quoted(name)} is random: it differs between runs of the same input"
                return f"output {quoted(name)} {change} when rows run together"
    return ""


def _split(signature: Signature, real: Arrays | None) -> list[Arrays]:
    if real is None:
        return []
    arrays = {spec.name: real[spec.name] for spec in required_inputs(signature)}
    counts = {len(array) for array in arrays.values() if array.ndim}
    count = min(counts.pop(), MOST_ROWS) if len(counts) == 1 else 0
    return [{name: each[at : at + 1] if each.ndim else each for name, each in arrays.items()} for at in range(count)]


def _made_up_rows(session: Session, recipe: Recipe) -> list[Arrays]:
    recipe = widen(session, recipe)
    small = sum(array.size for array in recipe.row(0).values()) <= _SMALL_ROW_ELEMENTS
    return [recipe.row(index) for index in range(MOST_ROWS if small else _FEWEST_ROWS)]


def _has_long_axes(recipe: Recipe) -> bool:
    """Whether each input that has dynamic axes besides its rows got one that is long enough to tell anything."""
    for spec in required_inputs(recipe.signature):
        pairs = list(zip(spec.shape or (), recipe.shapes[spec.name], strict=True))[1:]
        if max((size for declared, size in pairs if declared == -1), default=_SHORTEST_AXIS) < _SHORTEST_AXIS:
            return False
    return True


def _varies(answers: list[NDArray[Any]]) -> bool:
    if is_float(answers[0]):
        answers = [np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in answers]
    return any(not np.array_equal(answers[0], each) for each in answers[1:])


def _fingerprint(array: NDArray[Any]) -> object:
    return tuple(array.flat) if array.dtype == object else array.tobytes()

"""The result as text for a terminal."""

import textwrap

from edge.host.logs import printable
from edge.tools.terminal import as_lines, table
from edge.tools.tune.load import Point
from edge.tools.tune.plot import as_text
from edge.tools.tune.result import Result, describe_changes, describe_load, number
from edge.tools.tune.search import NOISE

_WIDTH = 100
_FIGURES = ("REPLIES/S", "P50 MS", "P90 MS", "P99 MS")


def render(result: Result) -> str:
    inputs = result.inputs[0] if len(result.inputs) == 1 else f"{len(result.inputs)} files, in turn"
    trials = [
        (describe_changes(trial.changes), *(_cells(trial.best) if trial.best else ("-",) * 5 + ("cannot load",)))
        for trial in result.trials
    ]
    levels = [_cells(point) for point in (*result.closed_loop, *result.fixed_rate)]
    sections = [
        f"{result.model}/{result.version} on {result.device}, {result.cores} cores, {result.elapsed_s:.0f} s\n"
        f"Input: {printable(inputs)}",
        f"Each setting at its best load for a p99 of {result.target_p99_ms:g} ms:",
        as_lines(table(("SETTINGS", "LOAD"), _FIGURES), trials),
        f"With {describe_changes(result.recommendation.changes)}:",
        as_lines(table(("LOAD",), _FIGURES), levels),
        as_text(result),
        *(textwrap.fill(f"Note: {printable(note.text)}", _WIDTH) for note in result.notes),
        _advice(result),
    ]
    return "\n\n".join(sections)


def _cells(point: Point) -> tuple[str, ...]:
    remarks = [f"{count} x {status}" for status, count in point.errors.items()]
    remarks += ["generator-limited"] * point.generator_limited
    figures = map(number, (point.replies_per_s, point.p50_ms, point.p90_ms, point.p99_ms))
    return describe_load(point), *figures, ", ".join(remarks)


def _advice(result: Result) -> str:
    advice, sentences = result.recommendation, []
    if advice.held_per_s:
        sentences.append(f"A p99 of {result.target_p99_ms:g} ms held at {number(advice.held_per_s)} requests/s.")
    if advice.changes:
        place = printable(advice.path) if advice.path else "model-config.yaml, in a folder that holds only this model"
        sentences.append(f"Recommended{'' if advice.meets_target else ', though it misses the target'}, in {place}:")
        for key, value in advice.changes.items():
            sentences.append(f"# Remove {key}." if value is None else f"{key}: {value}")
    elif any(note.kind == "out_of_time" for note in result.notes):
        found = "Nothing that was tried proved better" if len(result.trials) > 1 else "Only its own settings were tried"
        sentences.append(f"{found}, and the time ran out. For advice, raise --budget-secs.")
    elif len(result.trials) > 1:
        sentences.append(f"Keep its own settings: no other was reliably better by more than {NOISE - 1:.0%}.")
    else:
        sentences.append("Keep its own settings: there are no others to try on this machine.")
    return "\n".join(sentences)

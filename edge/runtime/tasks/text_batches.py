"""Answers a batch of texts from any callers: tokenises each, runs those of like length together, keeps faults apart."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import groupby
from threading import Barrier
from time import perf_counter

import numpy as np
from msgspec import Struct, structs

from edge.core.tensors import Tensor, pack_strings, unpack_strings
from edge.core.texts import TOO_LONG, TextOptions, decode_options
from edge.handler import BadInput
from edge.ipc.messages import RowFailure
from edge.runtime.model import Arrays, RunFailure
from edge.runtime.tasks.text_model import TextModel, TooLong
from edge.runtime.tasks.token_template import Tokens

#: The default of `maxBatchTokens`. A CPU gains nothing from longer runs, and a query would wait for them.
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 16384
#: What starting a run costs, in tokens. The first is measured for MiniLM, and the second is an estimate.
_CPU_START_TOKENS, _GPU_START_TOKENS = 16, 512
#: Most runs whose outputs wait to be pooled.
_HELD_RUNS = 8


class _Row(Struct):
    """A text, or one chunk of it."""

    place: int
    tokens: Tokens
    options: TextOptions


class _Answers:
    """The outputs of a batch, as they are filled in."""

    def __init__(self, count: int, width: int) -> None:
        self.values = np.zeros((count, width), np.float32)
        self.tokens = np.zeros(count, np.int32)
        self.problems = [b""] * count
        self.failures: list[RowFailure] = []

    def add(self, row: _Row, values: np.ndarray) -> None:
        if not np.isfinite(values).all():
            self.failures.append(RowFailure(row.place, False, "the model's answer to a text is not a finite number"))
        elif not self.problems[row.place]:
            kept = self.values[row.place, : len(values)]
            kept[:] = np.maximum(kept, values) if self.tokens[row.place] else values
            self.tokens[row.place] += len(row.tokens.ids)

    def refuse(self, place: int, message: str, *, is_too_long: bool = False) -> None:
        self.problems[place] = message.encode(errors="backslashreplace")
        self.tokens[place] = TOO_LONG if is_too_long else 0

    def tensors(self) -> list[Tensor]:
        return [
            Tensor("values", "FP32", self.values.shape, self.values.tobytes()),
            Tensor("tokens", "INT32", self.tokens.shape, self.tokens.tobytes()),
            Tensor("problem", "BYTES", self.tokens.shape, pack_strings(self.problems)),
        ]


class TextBatches:
    """A text model as the text routes see it. Its signature is TEXT_SIGNATURE."""

    def __init__(self, text_model: TextModel, *, on_gpu: bool, overlaps: bool) -> None:
        """With `overlaps`, a batch's runs go two at a time, so that one's serial steps leave no core idle."""
        self._text_model = text_model
        self._threads = _started_threads() if overlaps else None
        self._run_rows = text_model.model.batching.size or 1
        self._run_tokens = text_model.max_batch_tokens or (_GPU_BATCH_TOKENS if on_gpu else _CPU_BATCH_TOKENS)
        self._start_tokens = _GPU_START_TOKENS if on_gpu else _CPU_START_TOKENS
        self.task = structs.replace(text_model.task(), max_batch_tokens=self._run_tokens)
        self.on_run: Callable[[], None] = lambda: None
        self.preprocess_s = self.postprocess_s = 0.0

    def answer(self, inputs: list[Tensor]) -> tuple[list[Tensor], tuple[RowFailure, ...]]:
        """Raises `RunFailure` only for a broken device or a lack of memory."""
        began = perf_counter()
        texts, encoded = (unpack_strings(tensor.data) for tensor in inputs)
        options = {each: decode_options(each) for each in set(encoded)}
        answers, rows = _Answers(len(texts), self._text_model.width), []
        for place, (text, key) in enumerate(zip(texts, encoded, strict=True)):
            try:
                rows += [
                    _Row(place, each, options[key]) for each in self._text_model.encode(text.decode(), options[key])
                ]
            except BadInput as error:
                answers.refuse(place, str(error), is_too_long=isinstance(error, TooLong))
        self.preprocess_s, self.postprocess_s = perf_counter() - began, 0.0
        runs = list(self._runs(rows))
        for start in range(0, len(runs), _HELD_RUNS):
            held = runs[start : start + _HELD_RUNS]
            for run, outputs in zip(held, self._run_overlapped(held), strict=True):
                self._run(run, answers, outputs)
        return answers.tensors(), tuple(answers.failures)

    def _runs(self, rows: list[_Row]) -> Iterator[list[_Row]]:
        fixed_length, at = self._text_model.fixed_length, 0
        rows = sorted(rows, key=lambda row: -len(row.tokens.ids))
        lengths = [fixed_length or len(row.tokens.ids) for row in rows]
        start_tokens = self._start_tokens if self._text_model.pads else 0
        for count in plan_runs(lengths, self._run_rows, self._run_tokens, start_tokens):
            yield rows[at : at + count]
            at += count

    def _run_overlapped(self, runs: list[list[_Row]]) -> list[Arrays | None]:
        """None for each that is left to `_run`, which then finds out by itself why one failed."""
        if self._threads is None or len(runs) == 1:
            return [None] * len(runs)
        begun = [self._threads.submit(self._infer, run) for run in runs]
        for _ in as_completed(begun):
            self.on_run()
        return [None if each.exception() else each.result() for each in begun]

    def _infer(self, run: list[_Row]) -> Arrays:
        return self._text_model.model.run(self._text_model.inputs([row.tokens for row in run]))

    def _run(self, run: list[_Row], answers: _Answers, outputs: Arrays | None = None) -> None:
        text_model = self._text_model
        try:
            outputs = outputs or self._infer(run)
        except RunFailure as failure:
            if failure.kind in ("fatal", "out_of_memory"):
                raise
            if len(run) > 1:
                for row in run:
                    self._run([row], answers)
            elif failure.kind == "rejected":
                answers.refuse(run[0].place, f"the model rejected it: {failure.message}")
            else:
                answers.failures.append(RowFailure(run[0].place, False, failure.message))
            return
        finally:
            self.on_run()
        began = perf_counter()
        for index, row in enumerate(run):
            try:
                answers.add(row, text_model.finish(outputs, index, row.tokens, row.options))
            except BadInput as error:
                answers.refuse(row.place, str(error))
        self.postprocess_s += perf_counter() - began


def _started_threads() -> ThreadPoolExecutor:
    """Two, with their stacks in place: later, the worker's allowance of memory might have no room for one."""
    threads, barrier = ThreadPoolExecutor(2, "texts"), Barrier(3)
    try:
        for _ in range(2):
            threads.submit(barrier.wait)
        barrier.wait()
    except RuntimeError:
        barrier.abort()
        raise
    return threads


def plan_runs(lengths: list[int], most_rows: int, most_tokens: int, start_tokens: int) -> list[int]:
    """The rows in each run, for lengths that fall, such that padding and starts together cost least.

    With no cost for a start, nothing is padded.
    """
    starts, longest = [0], []
    for length, same in groupby(lengths):
        starts.append(starts[-1] + len(list(same)))
        longest.append(length)
    # For the rows from each of `starts` on: the least cost, and where the rows that are padded alike then end.
    costs, ends = [0] * len(starts), [0] * len(starts)
    limits = [max(1, min(most_rows, most_tokens // length)) for length in longest]
    for first in reversed(range(len(longest))):
        counts = [(end, starts[end] - starts[first]) for end in range(first + 1, len(starts))]
        costs[first], ends[first] = min(
            (count * longest[first] + -(-count // limits[first]) * start_tokens + costs[end], end)
            for end, count in counts
        )
    runs, first = [], 0
    while first < len(longest):
        whole, rest = divmod(starts[ends[first]] - starts[first], limits[first])
        runs += [limits[first]] * whole + [rest] * bool(rest)
        first = ends[first]
    return runs

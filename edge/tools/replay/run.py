"""Replays captured calls a few at a time, and sums up how the answers differ."""

import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from time import monotonic

from msgspec import Struct
from rich.console import Console
from rich.progress import Progress

from edge.payloads.messages import Call
from edge.tools.client import Client
from edge.tools.replay.compare import Difference, compare
from edge.tools.replay.source import Captures
from edge.tools.replay.target import Refused, infer

_EXAMPLES = 3
_PLAIN_PROGRESS_EVERY_S = 10.0


class Plan(Struct, frozen=True, kw_only=True):
    #: These three are empty to go by the capture.
    from_model: str
    model: str
    version: str
    tolerance: float
    checks_top_class: bool
    concurrency: int


class Summary(Struct):
    """Of the calls that one model version answered, and that one model is now asked."""

    calls: int = 0
    #: Outside the tolerance or with another top class. Calls that now fail are not among them.
    differing: int = 0
    failed: int = 0
    changed_top_class: int = 0
    largest_error: float = 0.0
    examples: list[str] = []


class Replay:
    def __init__(self, captures: Captures, client: Client, plan: Plan) -> None:
        #: By a title such as "iris/1 -> iris/2".
        self.summaries: dict[str, Summary] = {}
        #: Calls that had failed when they were captured, and so have no answer to compare.
        self.skipped = 0
        self._captures, self._client, self._plan = captures, client, plan

    def run(self) -> None:
        pending: deque[tuple[Call, Future[Difference]]] = deque()
        threads = ThreadPoolExecutor(self._plan.concurrency)
        try:
            for call in self._with_progress(self._answered_calls()):
                pending.append((call, threads.submit(self._ask, call)))
                if len(pending) >= 2 * self._plan.concurrency:
                    self._count(*pending.popleft())
            while pending:
                self._count(*pending.popleft())
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _answered_calls(self) -> Iterator[Call]:
        for call in self._captures:
            if self._plan.from_model in ("", call.model):
                if call.status == "OK":
                    yield call
                else:
                    self.skipped += 1

    def _with_progress(self, calls: Iterable[Call]) -> Iterator[Call]:
        captures, is_terminal, shown = self._captures, sys.stderr.isatty(), monotonic()
        with Progress(console=Console(stderr=True), transient=True, disable=not is_terminal) as progress:
            task = progress.add_task("Replaying", total=captures.total_bytes)
            for count, call in enumerate(calls):
                progress.update(task, completed=captures.read_bytes)
                if not is_terminal and monotonic() - shown >= _PLAIN_PROGRESS_EVERY_S:
                    shown = monotonic()
                    print(f"{count} calls replayed, {captures.read_bytes / captures.total_bytes:.0%}", file=sys.stderr)
                yield call

    def _destination(self, call: Call) -> tuple[str, str]:
        # As the caller asked: a call to the default version goes to today's default.
        model = self._plan.model or call.model
        return model, self._plan.version or (call.requested_version if model == call.model else "")

    def _ask(self, call: Call) -> Difference:
        """All that was recorded is compared, but only what the caller asked for has to be answered."""
        send = partial(infer, self._client, *self._destination(call), call)
        asked = [output.name for output in call.requested_outputs]
        if not asked or any(output.name not in asked for output in call.outputs):
            try:
                return compare(call.outputs, send(), self._plan.tolerance)
            except Refused:
                if not asked:
                    raise
        recorded = [output for output in call.outputs if output.name in asked]
        return compare(recorded, send(asked), self._plan.tolerance)

    def _count(self, call: Call, answer: "Future[Difference]") -> None:
        title = f"{call.model}/{call.version} -> {'/'.join(filter(None, self._destination(call)))}"
        summary = self.summaries.setdefault(title, Summary())
        summary.calls += 1
        try:
            difference = answer.result()
        except Refused as error:
            summary.failed += 1
            problem = f"now fails with {error}"
        else:
            changed = difference.changed_top_class and self._plan.checks_top_class
            problem = difference.problem or ("its top class changed" if changed else "")
            summary.differing += bool(problem)
            summary.changed_top_class += changed
            summary.largest_error = max(summary.largest_error, difference.largest_error)
        if problem and len(summary.examples) < _EXAMPLES:
            summary.examples.append(f"{call.id}: {problem}")

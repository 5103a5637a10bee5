"""One run of `edge bench`: spends the time budget on the model's own settings, on others, and on the winner."""

import contextlib
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from edge.catalog.state_folder import StateFolder
from edge.core.errors import EdgeError, LoadError, StartupError
from edge.host.cores import usable_cores, usable_memory
from edge.host.logs import printable
from edge.repository.sources.layout import ModelSource, read_model, resolve
from edge.telemetry.status import ModelStatus
from edge.tools.tune.advice import caveats, recommend
from edge.tools.tune.inputs import Call, accepted, encoded, read_inputs
from edge.tools.tune.load import Point, Target, closed_loop, fixed_rate
from edge.tools.tune.result import Note, Result, describe_changes, describe_point
from edge.tools.tune.search import NOISE, Situation, Trial, best_of, candidates, search, without_batching
from edge.tools.tune.server import Changes, Running, Subject, serving

_STEPS_IN_BUDGET = 90
_STEP_RANGE_S = (0.05, 20)
_WARM_UP_STEPS = 0.3
_STEPS_IN_TRIAL = 3
_MOST_CONNECTIONS = 256
_MOST_BYTES_IN_FLIGHT = 128 << 20
#: Of the best closed-loop throughput.
_RATE_SHARES = (0.1, 0.25, 0.5, 0.75, 0.9)


def tune(path: str, name: str | None, inputs: Sequence[str], target_ms: float, budget_s: float) -> Result:
    """Measures the model called `name` at `path`, or the only one there. Raises StartupError."""
    source = _choose(path, name)
    with tempfile.TemporaryDirectory(prefix="edge-bench-", ignore_cleanup_errors=True) as scratch:
        try:
            *others, spec = read_model(source, unpack_dir=StateFolder(scratch, saves=False).unpack_dir)
            subject = Subject(path, spec, tuple(other.version for other in others), scratch)
            return Session(subject, target_ms, budget_s, partial(print, file=sys.stderr)).run(read_inputs(spec, inputs))
        except EdgeError as error:
            raise StartupError(f"{source.name}: {printable(str(error))}") from None


def _choose(path: str, name: str | None) -> ModelSource:
    sources = {source.name: source for source in resolve(path)}
    if not sources:
        raise StartupError(f"{path}: it holds no model")
    names = ", ".join(list(sources)[:20])
    if name is None and len(sources) > 1:
        raise StartupError(f"{path} holds several models; choose one with --model: {names}")
    if name is not None and name not in sources:
        raise StartupError(f"--model {printable(name)}: there is no such model (found: {names})")
    return sources[name] if name else next(iter(sources.values()))


class Session:
    """The trials of one model version, and the time that is left for more."""

    def __init__(self, subject: Subject, target_ms: float, budget_s: float, progress: Callable[[str], None]) -> None:
        self._subject, self._target_ms, self._budget_s, self._progress = subject, target_ms, budget_s, progress
        self._started = monotonic()
        self._deadline = self._started + budget_s
        self._step_s = min(max(budget_s / _STEPS_IN_BUDGET, _STEP_RANGE_S[0]), _STEP_RANGE_S[1])
        self._requests: list[bytes] = []
        self._most_connections = _MOST_CONNECTIONS
        self._trials: list[Trial] = []
        self._notes: list[Note] = []
        self._errors: Counter[str] = Counter()
        #: What a trial is expected to take, what is kept back for the fixed rates, and for a new winner's sweep.
        self._trial_s = self._reserved_s = self._sweep_s = 0.0

    def run(self, given: list[Call]) -> Result:
        """Raises LoadError if the model cannot be served, and StartupError if it accepts none of the input."""
        spec, target_ms = self._subject.spec, self._target_ms
        own, began = self._allowed_by_probe(), monotonic()
        with self._serving(own) as running:
            load_s = monotonic() - began
            calls = accepted(running, spec, given)
            fitting = max(1, _MOST_BYTES_IN_FLIGHT // max(len(call.encoded()) for call in calls))
            self._most_connections = min(_MOST_CONNECTIONS, fitting)
            self._requests = encoded(spec, calls, self._most_connections)
            sweep_began = monotonic()
            curve = self._sweep(running, until=self._started + self._budget_s / 2)
            self._trial_s = load_s + (_STEPS_IN_TRIAL + _WARM_UP_STEPS) * self._step_s
            self._reserved_s = load_s + len(_RATE_SHARES) * self._step_s
            self._sweep_s = monotonic() - sweep_began
            # Read after the load, which may have shown that the model's rows cannot be batched after all.
            status = running.status()
        if not status.batch_size and not own:
            self._notes.append(Note("batching_off", f"Batching is off, and was not tried: {status.batching_reason}."))
        if spec.sequencing:
            text = "Each request was a sequence of one step. If the model's state grows, later steps cost more."
            self._notes.append(Note("first_steps", text))
        self._trials.append(Trial(own, best_of(curve, target_ms)))
        steps = candidates(spec, _situation(status), target_ms)
        outcome = search(self, self._trials[0], steps, target_ms)
        if outcome.untried:
            text = f"{outcome.untried} of {len(steps)} other settings were not tried; raise --budget-secs."
            self._notes.append(Note("out_of_time", text))
        for changes in outcome.unconfirmed:
            text = f"One run was better with {describe_changes(changes)}; raise --budget-secs to have it confirmed."
            self._notes.append(Note("out_of_time", text))
        with self._serving(outcome.changes) as running:
            if outcome.changes == own:
                self._warm_up(running, best_of(curve, target_ms).connections or 1)
            else:
                curve = self._sweep(running, until=self._deadline - len(_RATE_SHARES) * self._step_s)
            scheduled = self._at_fixed_rates(running, best_of(curve, target_ms).replies_per_s)
        return Result(
            model=spec.name,
            version=spec.version,
            device=status.workers[0].device if status.workers else "",
            cores=usable_cores(),
            inputs=[call.label for call in calls],
            target_p99_ms=target_ms,
            budget_s=self._budget_s,
            elapsed_s=round(monotonic() - self._started, 1),
            closed_loop=curve,
            fixed_rate=scheduled,
            trials=self._trials,
            recommendation=recommend(self._subject, outcome.changes, curve, scheduled, target_ms),
            notes=[*caveats(curve, scheduled, self._trials, self._errors, target_ms), *self._notes],
        )

    def affords(self, trials: int, for_other_settings: bool) -> bool:
        reserved_s = self._reserved_s + (self._sweep_s if for_other_settings else 0)
        return monotonic() + trials * self._trial_s + reserved_s <= self._deadline

    def trial(self, changes: Changes) -> Trial:
        began = monotonic()
        try:
            with self._serving(changes) as running:
                trial = Trial(dict(changes), best_of(self._climb(running, changes), self._target_ms))
        except LoadError as error:
            trial = Trial(dict(changes), None, str(error))
            self._notes.append(Note("not_loaded", f"With {describe_changes(changes)}: {error}."))
        self._trial_s = (self._trial_s + monotonic() - began) / 2
        self._trials.append(trial)
        return trial

    def _say(self, text: str) -> None:
        self._progress(f"[{monotonic() - self._started:3.0f}/{self._budget_s:g} s] {text}")

    def _serving(self, changes: Changes) -> contextlib.AbstractContextManager[Running]:
        self._say(f"serving with {describe_changes(changes)}")
        return serving(self._subject, changes)

    def _allowed_by_probe(self) -> dict[str, Any]:
        """The changes that take back a configured batch size which the probe speaks against."""
        settings = self._subject.spec.settings
        # A handler's batch size counts files, whose tensors share a run only if the probe allows it.
        if not settings.batch_size or settings.handler or self._subject.spec.backend == "python":
            return {}
        self._say("asking the probe about the configured batch size")
        unconfigured = without_batching(self._subject.spec) | {"batchSize": None}
        with serving(self._subject, unconfigured) as running:
            status = running.status()
        if status.batch_size:
            return {}
        text = (
            f"The batch size is set to {settings.batch_size}, but the probe speaks against batching: "
            f"{status.batching_reason}. Everything was measured with batching off."
        )
        self._notes.append(Note("batching_off", text))
        return without_batching(self._subject.spec)

    def _target(self, running: Running) -> Target:
        return Target(running.port, self._requests, self._subject.spec.settings.response_timeout_s + 5)

    def _warm_up(self, running: Running, connections: int) -> None:
        self._errors.update(closed_loop(self._target(running), connections, _WARM_UP_STEPS * self._step_s).errors)

    def _measured(self, point: Point) -> Point:
        self._errors.update(point.errors)
        self._say(f"  {describe_point(point)}")
        return point

    def _step(self, running: Running, connections: int) -> Point:
        timings = closed_loop(self._target(running), connections, self._step_s)
        return self._measured(timings.point(connections=connections))

    def _sweep(self, running: Running, until: float) -> list[Point]:
        """Doubles the connections until more of them would only add to the wait."""
        self._warm_up(running, 1)
        points = [self._step(running, 1)]
        while (connections := 2 ** len(points)) <= self._most_connections and monotonic() < until:
            points.append(last := self._step(running, connections))
            levelled = last.replies_per_s < NOISE * points[-2].replies_per_s
            if not last.replies or (levelled and not any(point.meets(self._target_ms) for point in points[-2:])):
                break
        return points

    def _climb(self, running: Running, changes: Changes) -> list[Point]:
        """From the best level known, up while the target holds and throughput grows, or down until it holds."""
        same = [trial for trial in self._trials if trial.changes == changes and trial.best]
        known = [trial.best for trial in same or self._trials if trial.best]
        connections = best_of(known, self._target_ms).connections or 1
        self._warm_up(running, connections)
        points = [self._step(running, connections)]
        rising = points[0].meets(self._target_ms)
        while points[-1].meets(self._target_ms) == rising and monotonic() < self._deadline:
            connections = connections * 2 if rising else connections // 2
            growing = len(points) > 1 and rising and points[-1].replies_per_s > NOISE * points[-2].replies_per_s
            if not 1 <= connections <= self._most_connections or (len(points) >= _STEPS_IN_TRIAL and not growing):
                break
            points.append(self._step(running, connections))
        return points

    def _at_fixed_rates(self, running: Running, peak_per_s: float) -> list[Point]:
        rates = [float(f"{share * peak_per_s:.3g}") for share in _RATE_SHARES if peak_per_s]
        points: list[Point] = []
        # What the search has left of the budget makes these p99s steadier.
        seconds = min(max((self._deadline - monotonic()) / (len(rates) + 1), self._step_s), 3 * self._step_s)
        # Where time is short, the highest rate is the one to know.
        for rate in reversed(rates):
            if points and monotonic() + seconds > self._deadline:
                break
            timings = fixed_rate(self._target(running), rate, seconds, self._most_connections)
            points.append(self._measured(timings.point(offered_per_s=rate)))
        return points[::-1]


def _situation(status: ModelStatus) -> Situation:
    free_bytes, _ = usable_memory() or (0, 0)
    worker_bytes = max([1, *(worker.memory_bytes for worker in status.workers)])
    return Situation(
        cores=usable_cores(),
        on_gpu=any(worker.device not in ("", "cpu") for worker in status.workers),
        # A worker needs more while it loads, and other programs need some too.
        room_for_workers=max(len(status.workers), free_bytes // (2 * worker_bytes)),
        batch_size=status.batch_size,
    )

"""Takes a version through the stages. Each is a lease, so the server goes back by itself if this program dies."""

import contextlib
import signal
import time
from time import monotonic

from msgspec import Struct, structs

from edge.core.errors import StartupError, quoted
from edge.core.traffic import Traffic
from edge.telemetry.status import ModelStatus
from edge.tools.client import NoAnswer
from edge.tools.rollout.display import Display, displaying
from edge.tools.rollout.judge import Bounds, Tally, fault
from edge.tools.rollout.server import Reading, ServedModel
from edge.tools.terminal import plain, show

LEASE_S = 15.0
_POLL_S = (0.05, 0.5)


class Plan(Struct, frozen=True, kw_only=True):
    shadow: bool
    #: Percentages, rising.
    steps: tuple[float, ...]
    step_secs: float
    step_timeout_secs: float
    tolerance: float
    ignore_top_class: bool


class _OutOfBounds(Exception):
    """The version has failed its trial."""


def roll_out(model: ServedModel, version: str, plan: Plan, bounds: Bounds) -> bool:
    """Whether the version was promoted. After StartupError or KeyboardInterrupt too, it has no share left."""
    found = model.read()
    first = _prepare(model, version, found)
    if first.default == version:
        show(plain(f"Version {version} of {model.name} is the default already."))
        return True
    show(plain(f"Rolling {model.name} out from version {first.default} to {version}.", "bold"))
    try:
        with displaying() as display:
            trial = _Trial(model, version, first, plan, bounds, display)
            for stage, traffic in _stages(first, version, plan).items():
                trial.run(stage, traffic)
        # The server finishes a change that it has begun, so from here an interruption could only hide the outcome.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
    except _OutOfBounds as error:
        _go_back(model)
        _tell(f"Version {version} is rolled back: {error}.", "red")
        if version not in found.versions:
            _unload(model, version)
        return False
    except BaseException:
        _go_back(model)
        raise
    _promote(model, version)
    _tell(f"Version {version} is promoted. Version {first.default} is still loaded.", "green")
    return True


def _promote(model: ServedModel, version: str) -> None:
    try:
        model.put(Traffic(), defaultVersion=version, ifLeased=True)
    except StartupError as error:
        # Perhaps only the reply was lost.
        if _go_back(model) != version:
            unsure = "; it passed every stage, and the server may yet promote it" * isinstance(error, NoAnswer)
            raise StartupError(f"version {version} is not known to be promoted: {error}{unsure}") from None


def _prepare(model: ServedModel, version: str, first: Reading) -> Reading:
    """Sees that the version is served, and that neither a reload nor a restart would make it the default."""
    if not (old := first.default):
        raise StartupError(f"the server does not serve a model {quoted(model.name)}")
    if (traffic := first.traffic) and traffic.lease_s is not None:
        raise StartupError(f"another rollout of {model.name} is under way; one that died ends within {LEASE_S:g} s")
    if traffic and any(weight and other != old for other, weight in traffic.weights.items()):
        raise StartupError(f"the traffic of {model.name} is split; first send it all to one default version")
    if version == old:
        return first
    if version not in first.versions and not model.serves_all_versions():
        advice = "set version_policy { all {} } in config.pbtxt, and load the model before the new folder is there"
        raise StartupError(f"version {quoted(version)} is not served, and its policy could unload {old}; {advice}")
    model.set_default(old)
    if version not in first.versions:
        model.register(version)
    first = model.read()
    for needed in (old, version):
        if needed not in first.versions or first.versions[needed].reason:
            why = first.versions[needed].reason if needed in first.versions else "it is not served"
            raise StartupError(f"version {quoted(needed)} of {model.name} is not ready: {why}")
    return first


def _stages(first: Reading, version: str, plan: Plan) -> dict[str, Traffic]:
    stages = {}
    if plan.shadow and first.versions[version].open_sequences is not None:
        show("Steps of sequences are not copied, so there is no shadow stage and answers are not compared.")
    elif plan.shadow:
        stages["shadow"] = Traffic(shadow=version, tolerance=plan.tolerance, ignore_top_class=plan.ignore_top_class)
    return stages | {f"{step:g}%": Traffic(weights={first.default: 100 - step, version: step}) for step in plan.steps}


def _go_back(model: ServedModel) -> str:
    """Ends the lease. Returns the default version, or "" if the server does not say."""
    try:
        default = model.put(Traffic(), leaseSecs=0)
    except StartupError as error:
        _tell(f"The server was not told to go back, and does so by itself within {LEASE_S:g} s: {error}")
        return ""
    _tell(f"The default version of {model.name} is {default}.")
    return default


def _unload(model: ServedModel, version: str) -> None:
    """Or the next try would meet the files that failed and not the mended ones, and a start would miss its folder."""
    try:
        model.unregister(version)
    except StartupError as error:
        _tell(f"Version {version} may still be loaded: {error}")
    else:
        _tell(f"Version {version} is unloaded again.")


def _tell(outcome: str, style: str = "") -> None:
    # After SIGHUP there may be no terminal, and the exit code must be right all the same.
    with contextlib.suppress(OSError):
        show(plain(outcome, style))


class _Trial:
    """Watches one stage after another."""

    def __init__(
        self, model: ServedModel, version: str, first: Reading, plan: Plan, bounds: Bounds, display: Display
    ) -> None:
        self._model, self._version, self._first = model, version, first
        self._plan, self._bounds, self._display = plan, bounds, display
        self._has_lease = False

    def run(self, stage: str, traffic: Traffic) -> None:
        """Returns once the stage is passed. Raises _OutOfBounds, or StartupError if it cannot be judged."""
        plan, began = self._plan, monotonic()
        self._lease(traffic)
        # A shadow's counts start with it.
        start = Tally() if traffic.shadow else self._tallies(self._read(traffic), traffic)[0]
        last_calls, progressed, was_loading = 0, began, False
        while True:
            time.sleep(min(max(plan.step_secs / 10, _POLL_S[0]), _POLL_S[1]))
            reading, now = self._read(traffic), monotonic()
            self._lease(traffic)
            tried, (total, old) = reading.versions[self._version], self._tallies(reading, traffic)
            is_loading = tried.state in ("on_demand", "loading")
            if is_loading or was_loading:
                # The wait for a load on demand says nothing about its speed.
                start = structs.replace(start, answered=total.answered, latency_s=total.latency_s)
            new, was_loading = total - start, is_loading
            if total.calls != last_calls or is_loading or not _has_work(reading, tried):
                last_calls, progressed = total.calls, now
            problem = self._breakdown(tried) or fault(new, old, now - progressed, self._bounds)
            is_over = now - began >= plan.step_secs and new.answered >= self._bounds.min_calls
            state = "failed" if problem else "passed" if is_over else "running"
            self._display.update(stage, state, now - began, new, old)
            if problem:
                shadow = reading.traffic and reading.traffic.shadow
                raise _OutOfBounds(problem + (f"; {shadow.last_problem}" if shadow and shadow.last_problem else ""))
            if is_over:
                return
            if now - began >= plan.step_secs + plan.step_timeout_secs:
                advice = "send more traffic, lower --min-calls" + ", or use --no-shadow" * bool(traffic.shadow)
                raise StartupError(f"the stage {stage} had {new.answered} answers, too few to judge; {advice}")

    def _lease(self, traffic: Traffic) -> None:
        """A renewal must not undo what an operator has done since the last reading."""
        self._model.put(traffic, leaseSecs=LEASE_S, ifLeased=self._has_lease)
        self._has_lease = True

    def _read(self, traffic: Traffic) -> Reading:
        reading, first = self._model.read(), self._first
        found, tried = reading.traffic, reading.versions.get(self._version)
        stands = found and found.lease_s is not None and found.weights == traffic.weights
        if not (found and stands and (found.shadow and found.shadow.version) == traffic.shadow):
            raise StartupError("the traffic is no longer this rollout's: it was changed, or the server has restarted")
        known_hash = first.versions[self._version].content_hash
        if reading.default != first.default or tried is None or known_hash not in ("", tried.content_hash):
            raise StartupError("the model's versions were changed during the rollout")
        return reading

    def _tallies(self, reading: Reading, traffic: Traffic) -> tuple[Tally, Tally]:
        """The running totals of the new version, and what it is held against."""
        if traffic.shadow and reading.traffic and (shadow := reading.traffic.shadow):
            copies = shadow.copies
            new = Tally(shadow.compared, copies.failures, shadow.differing, copies.latency_s, shadow.not_finite)
            paired = Tally(shadow.compared, 0, 0, shadow.live.latency_s)
            return new, paired if paired.answered else structs.replace(self._old(reading), failed=0)
        return _tally(reading.versions[self._version]), self._old(reading)

    def _old(self, reading: Reading) -> Tally:
        """Since the rollout began, because the last step leaves the old version no calls; or else since it loaded."""
        total = _tally(reading.versions[reading.default])
        recent = total - _tally(self._first.versions[reading.default])
        return recent if recent.answered >= self._bounds.min_calls else total

    def _breakdown(self, tried: ModelStatus) -> str:
        if sum(tried.restarts.values()) > sum(self._first.versions[self._version].restarts.values()):
            return f"its worker {tried.last_restart}"
        return tried.reason if tried.state == "failed" else ""


def _tally(model: ModelStatus) -> Tally:
    return Tally(model.totals.successes, model.totals.failures, 0, model.totals.latency_s)


def _has_work(reading: Reading, tried: ModelStatus) -> bool:
    has_copies = reading.traffic and reading.traffic.shadow and reading.traffic.shadow.open
    return bool(has_copies or tried.queued_requests or any(worker.state == "busy" for worker in tried.workers))

"""`edge check`: loads models in real workers without serving them, and reports what it finds."""

import asyncio
import logging
import os
import re
import tempfile
import textwrap
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import pairwise

import msgspec
import uvloop
from msgspec import structs

from edge.catalog.state_folder import StateFolder
from edge.core.ensemble import Step
from edge.core.errors import LoadError, StartupError
from edge.core.settings import Settings
from edge.core.spec import ModelSpec
from edge.core.tensors import TensorSpec
from edge.host.logs import log
from edge.repository.sources.layout import ModelSource, read_model, resolve_each
from edge.server.lifecycle import create_engine
from edge.serving.engine import Engine
from edge.serving.proof import try_samples
from edge.serving.servable import ModelSnapshot, Servable
from edge.tools.terminal import as_lines, plain, show, table

#: A report is rows of a label and a text.
Rows = list[tuple[str, str]]

_LAST_LINES = 20
_LINE_WIDTH = 100


class _Printed(logging.Handler):
    """Keeps the last lines that each version's workers printed, where a handler's traceback is found."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: defaultdict[str, deque[str]] = defaultdict(lambda: deque(maxlen=_LAST_LINES))

    def emit(self, record: logging.LogRecord) -> None:
        if match := re.match(r"(\S+) worker \d+: (.*)", record.getMessage()):
            self.lines[match[1]].append(match[2])


def check(paths: Sequence[str], state_dir: str | None) -> bool:
    """Prints a report on each version, and says whether all of them loaded. Raises StartupError."""
    sources: list[ModelSource] = []
    for path, found in zip(paths, resolve_each(paths), strict=True):
        if not found:
            raise StartupError(f"{path}: it holds no model")
        sources += found
    names = [source.name for source in sources]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise StartupError(f"two paths hold a model named '{repeated[0]}'")
    with tempfile.TemporaryDirectory(prefix="edge-check-") as scratch:
        settings = Settings(state_dir=os.path.abspath(os.path.expanduser(state_dir or scratch)))
        verdicts = uvloop.run(_check(settings, sources))
    print(f"{verdicts.count(True)} passed, {verdicts.count(False)} failed")
    return all(verdicts)


async def _check(settings: Settings, sources: Sequence[ModelSource]) -> list[bool]:
    printed, verdicts = _Printed(), []
    log.addHandler(printed)
    log.setLevel(logging.INFO)
    folder = StateFolder(settings.state_dir, saves=False)
    folder.use_archives()
    specs: list[ModelSpec] = []
    failures: dict[str, str] = {}
    failed: list[ModelSpec] = []
    for source in sources:
        try:
            specs += read_model(source, unpack_dir=folder.unpack_dir)
        except LoadError as error:
            _show(source.name, False, [("error", str(error))])
            verdicts.append(False)
            failures[source.name] = str(error)

    #: Python models that failed alone. They may use others as they load, and so need them under their own names.
    callers: list[ModelSpec] = []

    def report(spec: ModelSpec, outcome: Rows | LoadError) -> None:
        if isinstance(outcome, LoadError) and spec.backend == "python" and len(sources) > 1 and spec not in callers:
            printed.lines.pop(_label(spec), None)
            return callers.append(spec)
        verdicts.append(not isinstance(outcome, LoadError))
        if isinstance(outcome, LoadError):
            failures[spec.name] = str(outcome)
            failed.append(spec)
            outcome = [("error", str(outcome)), *(("printed", line) for line in printed.lines[_label(spec)])]
        _show(_label(spec), verdicts[-1], outcome)

    engine = create_engine(settings)
    ensembles, specs = [spec for spec in specs if spec.ensemble], [spec for spec in specs if not spec.ensemble]
    try:
        # As in a server, these must fit together, and one that loads on demand must fit beside them.
        resident = [spec for spec in specs if spec.settings.min_workers]
        for spec, load in [(spec, asyncio.create_task(_load(engine, spec))) for spec in resident]:
            report(spec, await load)
        for spec in specs:
            if not spec.settings.min_workers:
                report(spec, await _load(engine, spec))
                await engine.deploy(_label(spec), [])
                await engine.drained(_label(spec))
        if ensembles or callers:
            _serve_by_name(engine, [spec for spec in specs if spec not in failed] + ensembles)
            engine.unreadable.update({name: why for name, why in failures.items() if not engine.versions(name)})
        for spec in callers:
            report(spec, await _load(engine, spec))
        for spec in ensembles:
            report(spec, await _check_ensemble(engine.find(_label(spec))))
    finally:
        await engine.close(deadline=0)
    return verdicts


def _label(spec: ModelSpec) -> str:
    return f"{spec.name}/{spec.version}"


async def _load(engine: Engine, spec: ModelSpec) -> Rows | LoadError:
    """Each version is routed under a name of its own, so that one's failure does not undo the others."""
    settings = structs.replace(spec.settings, min_workers=max(1, spec.settings.min_workers))
    try:
        await engine.deploy(_label(spec), [structs.replace(spec, settings=settings)])
        await engine.find(_label(spec)).loaded(1)
        await try_samples(engine, _label(spec))
    except LoadError as error:
        return error
    threads, _ = engine.machine.share_cores(spec)
    return _describe(spec, engine.find(_label(spec)).status(), threads)


def _serve_by_name(engine: Engine, specs: Sequence[ModelSpec]) -> None:
    """Lets ensembles find their members, as in a server. What has not been kept loaded is loaded on demand."""
    for spec in specs:
        if not engine.versions(_label(spec)):
            engine.start(_label(spec), [spec])
        engine.route(spec.name, engine.versions(spec.name) | engine.versions(_label(spec)), "")


async def _check_ensemble(ensemble: Servable) -> Rows | LoadError:
    try:
        await ensemble.loaded(1)
    except LoadError as error:
        return error
    spec, facts = ensemble.spec, ensemble.facts
    assert spec.ensemble and facts
    return [
        *(("input", _tensor(tensor)) for tensor in facts.signature.inputs),
        *(("output", _tensor(tensor)) for tensor in facts.signature.outputs),
        *(("step", _step(step)) for step in spec.ensemble.steps),
        *(("warning", warning) for warning in spec.warnings),
    ]


def _step(step: Step) -> str:
    model = f"{step.model}/{step.version}" if step.version else step.model
    return f"{model}: {', '.join(step.inputs.values())} -> {', '.join(step.outputs.values())}"


def _describe(spec: ModelSpec, model: ModelSnapshot, threads: int) -> Rows:
    facts, reports = model.facts, model.reports
    assert facts is not None
    batching = facts.batching
    devices = (
        each.device + (f" ({note})" if (note := each.fallback_reason or each.placement) else "") for each in reports
    )
    paths = (f"{name} is {f'off: {why}' if why else 'on'}" for each in reports for name, why in each.fast_paths.items())
    warnings = (*spec.warnings, *(warning for each in reports for warning in each.warnings), model.unproved_reason)
    held = all(each.known_answers_held for each in reports)
    return [
        *(("input", _tensor(tensor)) for tensor in facts.signature.inputs),
        *(("output", _tensor(tensor)) for tensor in facts.signature.outputs),
        *([("backend", f"python{', decoupled' * facts.traits.is_decoupled}")] if facts.traits.python else ()),
        *(("device", device) for device in dict.fromkeys(devices)),
        ("batching", f"up to {batching.size} rows: {batching.reason}" if batching.size else f"off: {batching.reason}"),
        *(("fast paths", path) for path in dict.fromkeys(paths)),
        ("known answers", "held" if held else "none given; `expected` in a warmup.json would check them"),
        ("load time", f"{model.load_s:.2f} s"),
        *(("settings", line) for line in _settings(spec, batching.size, threads)),
        *(("warning", warning) for warning in dict.fromkeys(warnings) if warning),
    ]


def _tensor(spec: TensorSpec) -> str:
    shape = "of any rank" if spec.shape is None else list(spec.shape)
    return f"{spec.name} {spec.datatype} {shape}" + (" (optional)" if spec.optional else "")


def _settings(spec: ModelSpec, batch_size: int, threads: int) -> list[str]:
    """The keys of `model-config.yaml` that are in effect, with each default worked out."""
    given = spec.settings
    effective = structs.replace(
        given,
        max_workers=given.worker_limit,
        batch_size=batch_size,
        client_timeout_ms=given.queue_timeout_ms,
        startup_timeout_s=given.load_timeout_s,
        intra_op_threads=threads,
    )
    pairs = []
    for key, value in msgspec.to_builtins(effective).items():
        if value not in (None, (), {}):
            value = int(value) if isinstance(value, float) and value.is_integer() else value
            pairs.append(f"{key}={value if isinstance(value, str) else msgspec.json.encode(value).decode()}")
    return textwrap.wrap(" ".join(pairs), _LINE_WIDTH, break_long_words=False, break_on_hyphens=False)


def _show(title: str, passed: bool, rows: Rows) -> None:
    show(plain(title, "bold"), ": ", plain("ok", "green") if passed else plain("FAILED", "red"))
    # A label stands only on the first of its rows.
    labelled = [("" if label == before else label, text) for (before, _), (label, text) in pairwise([("", ""), *rows])]
    print(as_lines(table(("", "")), labelled), end="\n\n", flush=True)

"""Takes a worker from its `Start` message to a model that has inferred on the device that it reports."""

import gc
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from edge.core.errors import LoadError
from edge.core.inference import ModelFacts
from edge.core.task import Task
from edge.core.tensors import Shape, Tensor
from edge.ipc.messages import Loaded, Start
from edge.runtime.arrays import to_tensors
from edge.runtime.cuda.libraries import Gpu, NoGpu, missing_libraries, open_gpu, why_unsupported
from edge.runtime.cuda.placement import BetterOnCpu
from edge.runtime.lanes import Lane
from edge.runtime.load.fast_paths import FastPaths, Unfit
from edge.runtime.load.heads import Heads
from edge.runtime.load.opening import Opener
from edge.runtime.load.path_checks import PathChecks
from edge.runtime.load.proving import is_for_handler, prove
from edge.runtime.load.source import HandlerFiles, Source, open_source, sidecar_hashes
from edge.runtime.load.warmup import WrongAnswer, pass_warmup_file, read_warmup_file
from edge.runtime.model import Model, RunFailure
from edge.runtime.providers import Backend, backends_to_try, check_options
from edge.runtime.runner import FileRunner, TensorRunner
from edge.runtime.session import Session
from edge.runtime.snapshot import file_stamp

_SAMPLE_BYTES = 4096
_KEPT_CANARY_BYTES = 256 * 1024


class Ready(Struct, frozen=True):
    report: Loaded
    session: Session
    model: Model
    runner: TensorRunner | FileRunner
    #: Keeps what the runner has taken on its device.
    held: object
    #: None behind a handler, whose outputs are not the graph's.
    heads: Heads | None = None
    #: Of the graph and its weight files.
    size_bytes: int = 0
    #: For the batches whose first input is TASK_INPUT. It runs the same session.
    task_runner: FileRunner | None = None

    def release_memory(self) -> None:
        """Frees what is kept from one run to the next."""
        if isinstance(self.runner, TensorRunner):
            self.runner.forget()
        if self.heads:
            self.heads.forget()
        self.session.shrink_arena()


def load(start: Start, lanes: list[Lane]) -> Ready:
    """Raises LoadError. The lanes are used to check the fast paths."""
    warnings = check_options(start.spec.settings)
    stamp = None if start.facts else file_stamp(Path(start.spec.path))
    source = open_source(start)
    given, start = start, replace(start, spec=source.spec)
    # Nobody writes to a snapshot.
    stamps = {} if source.snapshot else {path: file_stamp(path) for path in source.paths}
    if stamps and stamp:
        stamps[source.paths[0]] = stamp
    ready = _load_on_best_device(start, source, lanes, [*warnings, *source.warnings])
    for path, stamp in stamps.items():
        if file_stamp(path) != stamp:
            raise LoadError(f"{path.name} changed while it was being loaded")
    handler = start.spec.settings.handler or ""
    own_files = HandlerFiles(source.snapshot) if handler.endswith(".py") else None
    ready = _with_handler(start, ready) if handler else _with_found_task(start, ready)
    files_read = own_files.files_read() if own_files else None
    hashes = start.facts.sidecar_hashes if start.facts else sidecar_hashes(source, files_read)
    facts = replace(ready.report.facts, sidecar_hashes=hashes)
    heads = None if handler else Heads(replace(given, facts=facts))
    return replace(ready, report=replace(ready.report, facts=facts), heads=heads, size_bytes=source.size_bytes)


def _load_on_best_device(start: Start, source: Source, lanes: list[Lane], warnings: list[str]) -> Ready:
    backends, reason = list(backends_to_try(start.spec.settings)), ""
    while True:
        backend = backends.pop(0)
        try:
            ready = _load_on(backend, start, source, lanes)
            break
        except BetterOnCpu as error:
            # Also under `deviceType: gpu`, where it means that all the work was left to the CPU anyway.
            backends, reason = ["cpu"], str(error)
        except LoadError as error:
            if isinstance(error, WrongAnswer) or not backends:
                raise
            reason = str(error)
            if not isinstance(error, NoGpu):
                passed_over = "TensorRT" if backend == "tensorrt" else "the GPU"
                warnings.append(f"{passed_over} is not used: {reason}")
        gc.collect()
    report = replace(ready.report, warnings=(*warnings, *ready.report.warnings))
    return replace(ready, report=replace(report, fallback_reason=reason if backend == "cpu" else ""))


def _load_on(backend: Backend, start: Start, source: Source, lanes: list[Lane]) -> Ready:
    wraps = start.spec.settings.device_ids == "all"
    gpu = None if backend == "cpu" else open_gpu(backend, start.device_id, wraps=wraps)
    paths = FastPaths(source, backend, has_siblings=start.has_siblings)
    while True:
        try:
            return _try(backend, gpu, start, source, lanes, paths)
        except Unfit as unfit:
            paths.turn_off(unfit.path, str(unfit))
        except BetterOnCpu:
            raise
        except WrongAnswer as error:
            advice = "if that is only the GPU's rounding, raise `tolerance`"
            raise WrongAnswer(f"{error} on {backend}:{gpu.device_id}; {advice}" if gpu else str(error)) from None
        except (LoadError, RunFailure) as error:
            cause = _cause(gpu, str(error)) if gpu else ""
            raise LoadError(f"{error} ({cause})" if cause else str(error)) from None
        # The last session's memory is needed for the next.
        gc.collect()


def _try(backend: Backend, gpu: Gpu | None, start: Start, source: Source, lanes: list[Lane], paths: FastPaths) -> Ready:
    warnings: list[str] = []
    opener = Opener(start, source, paths, warnings)
    with opener.held:
        with opener.building:
            opened = opener.open(backend, gpu)
            proof = prove(opened.session, source, warnings)
        binder = PathChecks(opened, proof, source.spec.settings, lanes, paths).best_binder(opener.held, warnings)
        held = opener.held.pop_all()
    facts = ModelFacts(
        source.signature,
        source.content_hash,
        proof.model.batching,
        source.files,
        traits=source.traits,
        is_rewritten=bool(source.rewritten),
    )
    report = Loaded(
        facts,
        opened.device,
        known_answers_held=proof.known_answers_held,
        warnings=(*warnings, *paths.warnings()),
        sample=_take_sample(opened.session),
        fast_paths=paths.states,
        placement=opened.placement,
    )
    return Ready(report, opened.session, proof.model, TensorRunner(opened.session, proof.model, binder), held)


def _cause(gpu: Gpu, failure: str) -> str:
    """What is wrong with the GPU stack that could explain a failure. Empty if nothing is."""
    if unsupported := why_unsupported(gpu):
        return "; ".join(unsupported)
    return missing_libraries(with_cudnn="cudnn" in failure.lower())


def _with_handler(start: Start, ready: Ready) -> Ready:
    from edge.runtime import tasks as handlers

    handled, task, beside = handlers.load(
        start.spec, ready.model, on_gpu=ready.session.on_gpu, overlaps=_overlaps(start, ready)
    )
    warmup = read_warmup_file(start.spec, ready.session.signature)
    warmup = warmup if warmup and is_for_handler(warmup, start.spec, ready.session) else None

    def answer(inputs: list[Tensor]) -> list[Tensor]:
        outputs, failures = handled.answer(inputs)
        if failures:
            raise LoadError(failures[0].message)
        return outputs

    report = replace(ready.report, sample=sample_of(warmup.inputs if warmup else []))
    if warmup:
        pass_warmup_file(warmup, start.spec.name, handled.signature, answer, ready.session.tolerance)
        report = replace(report, known_answers_held=bool(warmup.expected))
    facts = replace(report.facts, signature=handled.signature, batching=handled.batching, task=task)
    task_runner = FileRunner(beside) if beside else None
    return replace(ready, report=replace(report, facts=facts), runner=FileRunner(handled), task_runner=task_runner)


def _with_found_task(start: Start, ready: Ready) -> Ready:
    """Nobody asked for this task, so whatever keeps the first worker from it is noted, and tensors are served."""
    task, runner = start.facts.task if start.facts else None, None
    if start.task_problem:
        task = Task(start.spec.task, problem=start.task_problem)
    elif start.spec.task and not (task and task.problem):
        from edge.runtime import tasks

        try:
            task, beside = tasks.load_found(
                start.spec, ready.model, on_gpu=ready.session.on_gpu, overlaps=_overlaps(start, ready)
            )
            runner = FileRunner(beside)
        except LoadError as error:
            if task:
                raise
            task = Task(start.spec.task, problem=str(error))
        ready.session.shrink_arena()
    facts = replace(ready.report.facts, task=task)
    return replace(ready, report=replace(ready.report, facts=facts), task_runner=runner)


def _overlaps(start: Start, ready: Ready) -> bool:
    """Whether two runs at once are safe and quicker: on several threads that sleep, with only the CPU's own kernels."""
    is_plain = not (ready.session.copies_inputs or start.spec.settings.custom_ops or start.spec.session.run_entries)
    return is_plain and start.threads > 1 and not start.may_spin


def _take_sample(session: Session) -> tuple[tuple[str, Shape, bytes | None], ...]:
    """Also drops a large canary on the CPU, where nothing after the load needs it."""
    canary, inputs = session.canary or {}, session.signature.inputs
    if sum(array.nbytes for array in canary.values()) <= _KEPT_CANARY_BYTES:
        return sample_of(to_tensors(inputs, canary))
    if not session.on_gpu:
        session.canary = None
    return tuple((spec.name, canary[spec.name].shape, None) for spec in inputs if spec.name in canary)


def sample_of(inputs: list[Tensor]) -> tuple[tuple[str, Shape, bytes | None], ...]:
    small = sum(len(tensor.data) for tensor in inputs) <= _SAMPLE_BYTES
    return tuple((tensor.name, tensor.shape, bytes(tensor.data) if small else None) for tensor in inputs)

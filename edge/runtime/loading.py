"""Takes a worker from its `Start` message to a model that has inferred on the device that it reports."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from edge.errors import LoadError
from edge.inference import Batching, ModelFacts
from edge.ipc.messages import Loaded, Start
from edge.padding import pad
from edge.repository.spec import ModelSettings
from edge.runtime import contents, gpu, providers, weights
from edge.runtime.arrays import to_arrays, to_tensors
from edge.runtime.declared import served_signature
from edge.runtime.filling import FilledModel, repeat_rows
from edge.runtime.graph import read_graph
from edge.runtime.model import Arrays, Model, RunFailure
from edge.runtime.padding_probe import answers_hold, check_padding
from edge.runtime.probe import decide, probe
from edge.runtime.samples import Recipe, find_recipe, required_inputs
from edge.runtime.session import Session
from edge.runtime.warmup import pass_declared_warmup, pass_warmup_file, read_warmup_file
from edge.tensors import Shape, Signature, Tensor

if TYPE_CHECKING:
    from edge.runtime.handlers.pipeline import HandledModel
    from edge.wire.warmup import WarmupFile

_SAMPLE_BYTES = 4096


class Ready(Struct, frozen=True):
    report: Loaded
    model: Model
    handled: "HandledModel | None" = None


class _Source(Struct, frozen=True):
    """What is known of a model before it has a session."""

    signature: Signature
    content_hash: str
    files: tuple[str, ...]
    rewritten: bytes | None
    row_mixing: str = ""
    #: An earlier worker's verdict, where it still applies.
    batching: Batching | None = None


def load(start: Start) -> Ready:
    """Raises LoadError."""
    spec = start.spec
    warnings = providers.check_options(spec.settings)
    path = Path(spec.path)
    stamps = {path.name: contents.stamp(path)}
    source = _recall(start) or _read(start)
    stamps |= {name: contents.stamp(path.parent / name) for name in source.files[1:]}
    warmup = read_warmup_file(spec)
    # With a handler, the file holds either the graph's tensors or, like a client's request, files.
    graph_inputs = {(tensor.name, tensor.datatype) for tensor in source.signature.inputs}
    of_files = spec.settings.handler and warmup and not graph_inputs & {(x.name, x.datatype) for x in warmup.inputs}
    ready = _load_on_best_device(start, source, None if of_files else warmup, warnings)
    for name, stamp in stamps.items():
        if contents.stamp(path.parent / name) != stamp:
            raise LoadError(f"{name} changed while it was being loaded")
    return _with_handler(start, ready, warmup if of_files else None) if spec.settings.handler else ready


def _recall(start: Start) -> _Source | None:
    path, facts = Path(start.spec.path), start.facts
    # A handler's facts say nothing of the graph inside it.
    if facts is None or not facts.files or start.spec.settings.handler:
        return None
    try:
        if contents.content_hash(path.parent, facts.files) != facts.content_hash:
            return None
    except LoadError:
        return None
    rewritten = read_graph(path).rewritten if facts.is_rewritten else None
    return _Source(facts.signature, facts.content_hash, facts.files, rewritten, batching=facts.batching)


def _read(start: Start) -> _Source:
    path = Path(start.spec.path)
    graph = read_graph(path)
    signature = served_signature(graph, start.spec)
    if start.spec.settings.padding:
        check_padding(start.spec.settings.padding, signature)
    files = (path.name, *graph.weight_files)
    return _Source(signature, contents.content_hash(path.parent, files), files, graph.rewritten, graph.row_mixing)


def _load_on_best_device(start: Start, source: _Source, warmup: "WarmupFile | None", warnings: list[str]) -> Ready:
    *preferred, last = providers.backends_to_try(start.spec.settings)
    reasons = []
    for backend in preferred:
        try:
            ready = _load_on(backend, start, source, warmup)
            break
        except LoadError as error:
            reasons.append(str(error))
    else:
        ready = _load_on(last, start, source, warmup)
    report = ready.report
    if reasons and report.device == "cpu":
        report = replace(report, fallback_reason=reasons[-1])
    elif reasons:
        warnings = [*warnings, f"running on CUDA without TensorRT: {reasons[0]}"]
    return replace(ready, report=replace(report, warnings=(*warnings, *report.warnings)))


def _load_on(backend: providers.Backend, start: Start, source: _Source, warmup: "WarmupFile | None") -> Ready:
    settings = start.spec.settings
    platform = "" if backend == "cpu" else gpu.open_gpu(backend, start.device_id)
    warnings: list[str] = []
    try:
        with contextlib.ExitStack() as building:
            folder = None
            if backend == "tensorrt":
                settings, table_hash = gpu.locate_calibration_table(start.spec)
                level = start.spec.session.graph_level
                key = providers.engine_key(source.content_hash + table_hash, settings, level, platform)
                folder = building.enter_context(gpu.engine_folder(start.cache_dir, key))
                if folder is None:
                    warnings.append("the cache folder is not writable, so every start builds TensorRT engines anew")
            chosen = providers.choose_providers(backend, settings, start.device_id, folder)
            session = Session(start, source.signature, chosen, source.rewritten)
            if len(source.files) > 1:
                weights.detach(Path(start.spec.path).parent / name for name in source.files)
            model = _prove(session, start, source, warmup, warnings)
    except (LoadError, RunFailure) as error:
        missing = "" if backend == "cpu" else gpu.missing_libraries()
        raise LoadError(f"{error} ({missing})" if missing else str(error)) from None
    facts = ModelFacts(source.signature, source.content_hash, model.batching, source.files, bool(source.rewritten))
    device = "cpu" if backend == "cpu" else f"{backend}:{start.device_id}"
    held = bool(warmup and warmup.expected)
    sample = _sample(to_tensors(source.signature.inputs, session.canary or {}))
    return Ready(Loaded(facts, device, known_answers_held=held, warnings=tuple(warnings), sample=sample), model)


def _prove(session: Session, start: Start, source: _Source, warmup: "WarmupFile | None", warnings: list[str]) -> Model:
    """Runs a real inference, decides on batching, and warms the sizes that will be used."""
    spec, signature = start.spec, session.signature
    real = recipe = None
    for declared in spec.warmups:
        session.canary = pass_declared_warmup(declared, spec.name, session)
    if warmup:
        pass_warmup_file(
            warmup, spec.name, signature, lambda x: to_tensors(signature.outputs, session.run(to_arrays(x)))
        )
        session.canary = real = to_arrays(warmup.inputs)
    if session.canary is None:
        recipe = find_recipe(session)
        if isinstance(recipe, Recipe):
            session.canary = recipe.row(0)
        elif recipe.kind != "rejected":
            raise LoadError(f"the first inference failed: {recipe.message}")
        elif not spec.settings.handler:
            warnings.append(
                f"no inference has succeeded yet, so add a warmup.json; made-up input gave: {recipe.message}"
            )

    batching = source.batching or _decide_batching(session, spec.settings, source, recipe, real, warnings)
    sizes = spec.settings.pad_batch_to if batching.size else ()
    if spec.settings.pad_batch_to and not sizes:
        warnings.append("padBatchTo is ignored, because batching is off")
    if session.canary and batching.size:
        _warm_sizes(session, session.canary, spec.settings, batching)
    return FilledModel(session, batching, sizes)


def _decide_batching(
    session: Session,
    settings: ModelSettings,
    source: _Source,
    recipe: Recipe | RunFailure | None,
    real: Arrays | None,
    warnings: list[str],
) -> Batching:
    rows: list[Arrays] = []
    if settings.batch_size == 0:
        batching = Batching(0, "the batch size is set to 0")
    else:
        verdict = probe(session, recipe, real, source.row_mixing)
        # A handler's batch size counts files, and says nothing about the graph's rows.
        batching, warning = decide(None if settings.handler else settings.batch_size, session.signature, verdict)
        warnings += filter(None, [warning])
        rows = verdict.rows
    if settings.padding is None:
        return batching
    if not batching.size:
        warnings.append("padding is ignored, because batching is off")
    elif answers_hold(session, settings.padding, rows):
        return replace(batching, pads=True)
    else:
        warnings.append(
            "padding is off, because the model accepts no shorter input to check it with; add a warmup.json"
        )
    return batching


def _warm_sizes(session: Session, sample: Arrays, settings: ModelSettings, batching: Batching) -> None:
    """A GPU that cannot hold the largest batch should say so now, not under load."""
    required = required_inputs(session.signature)
    sample = {spec.name: sample[spec.name] for spec in required}
    if not all(map(len, sample.values())):
        return
    largest = [batching.size] if session.on_gpu else []
    trials = [(size, sample) for size in sorted({*largest, *settings.pad_batch_to}, reverse=True)]
    if largest and batching.pads and (padding := settings.padding):
        bucket = max(padding.buckets)
        longest = to_arrays(pad(to_tensors(required, sample), replace(padding, buckets=(bucket,)))[0])
        row_elements = max(array[0].size for name, array in longest.items() if name in padding.inputs)
        size = min(batching.size, padding.max_elements // row_elements) if padding.max_elements else batching.size
        trials.insert(0, (max(size, 1), longest))
    for size, inputs in trials:
        result = session.attempt(repeat_rows(inputs, size))
        # A configured batch size is obeyed even where the model refuses it, but no request survives such filling.
        if isinstance(result, RunFailure) and (result.kind != "rejected" or size in settings.pad_batch_to):
            raise LoadError(f"a batch of {size} rows fails, so lower batchSize or padBatchTo: {result.message}")


def _with_handler(start: Start, ready: Ready, warmup: "WarmupFile | None") -> Ready:
    from edge.runtime import handlers

    handled = handlers.load(start.spec, ready.model)

    def answer(inputs: list[Tensor]) -> list[Tensor]:
        outputs, failures = handled.answer(inputs)
        if failures:
            raise LoadError(failures[0].message)
        return outputs

    report = replace(ready.report, sample=_sample(warmup.inputs if warmup else []))
    if warmup:
        pass_warmup_file(warmup, start.spec.name, handled.signature, answer)
        report = replace(report, known_answers_held=bool(warmup.expected))
    facts = replace(report.facts, signature=handled.signature, batching=handled.batching)
    return Ready(replace(report, facts=facts), ready.model, handled)


def _sample(inputs: list[Tensor]) -> tuple[tuple[str, Shape, bytes | None], ...]:
    small = sum(len(tensor.data) for tensor in inputs) <= _SAMPLE_BYTES
    return tuple((tensor.name, tensor.shape, bytes(tensor.data) if small else None) for tensor in inputs)

"""Shows that a session infers: a first run, known answers, the verdict on batching, and the largest batch."""

from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from edge.core.axes import moved
from edge.core.errors import LoadError
from edge.core.inference import Batching
from edge.core.spec import ModelSettings, ModelSpec
from edge.runtime.arrays import to_arrays, to_tensors
from edge.runtime.filling import FilledModel, repeat_rows, row_counts
from edge.runtime.load.padding_probe import answers_hold, in_bucket
from edge.runtime.load.source import Source
from edge.runtime.load.stateful import as_first_step
from edge.runtime.load.warmup import checked, pass_declared_warmup, pass_warmup_file, read_warmup_file
from edge.runtime.model import Arrays, RunFailure
from edge.runtime.probe import decide, probe
from edge.runtime.samples import Recipe, find_recipe, required_inputs
from edge.runtime.session import Session

if TYPE_CHECKING:
    from edge.wire.warmup import WarmupFile


class Canary(Struct, frozen=True):
    """How a session's first inference came about."""

    #: Unless it is for a handler.
    warmup: "WarmupFile | None"
    #: Only where no input came with the model.
    recipe: Recipe | RunFailure | None = None


class Proof(Struct, frozen=True):
    model: FilledModel
    known_answers_held: bool
    #: The bytes in and out of the largest batch that was run.
    largest_bytes: tuple[int, int]


def is_for_handler(warmup: "WarmupFile", spec: ModelSpec, session: Session) -> bool:
    """With a handler, the file holds either the graph's tensors or, like a client's request, files."""
    graph_inputs = {(tensor.name, tensor.datatype) for tensor in session.signature.inputs}
    return bool(spec.settings.handler) and not graph_inputs & {(each.name, each.datatype) for each in warmup.inputs}


def find_canary(session: Session, spec: ModelSpec) -> Canary:
    """Runs a real inference, and leaves its input as the session's canary, if the model accepts any."""
    signature = session.signature
    warmup = read_warmup_file(spec, signature)
    for declared in spec.warmups:
        session.canary = pass_declared_warmup(declared, spec, session)
    if warmup and not is_for_handler(warmup, spec, session):
        expected = moved(warmup.expected, spec.settings.moved_axes, to_front=True)
        warmup = replace(warmup, inputs=as_first_step(warmup.inputs, spec, signature), expected=expected)
        pass_warmup_file(
            warmup,
            spec.name,
            signature,
            lambda inputs: to_tensors(signature.outputs, session.run(to_arrays(inputs))),
            session.tolerance,
        )
        session.canary = to_arrays(checked(warmup.inputs, spec.name, signature))
        return Canary(warmup)
    if session.canary is not None:
        return Canary(None)
    recipe = find_recipe(session)
    if isinstance(recipe, Recipe):
        session.canary = recipe.row(0)
    elif recipe.kind != "rejected":
        raise LoadError(f"the first inference failed: {recipe.message}")
    return Canary(None, recipe)


def prove(session: Session, source: Source, warnings: list[str]) -> Proof:
    """Runs a real inference, decides on batching, and warms the sizes that will be used."""
    settings = source.spec.settings
    canary = find_canary(session, source.spec)
    if isinstance(canary.recipe, RunFailure) and not settings.handler:
        warnings.append(
            f"no inference has succeeded yet, so add a warmup.json; made-up input gave: {canary.recipe.message}"
        )
    real = session.canary if canary.warmup else None
    batching = source.batching or _decide_batching(session, settings, source, canary.recipe, real, warnings)
    if settings.pad_batch_to and not batching.size:
        warnings.append("padBatchTo is ignored, because batching is off")
    batching, largest_bytes = _warm_sizes(session, settings, batching)
    # An engine is built for a range of rows, so a larger request is cut to fit.
    if session.limits.profiles and batching.size:
        batching = replace(batching, splits=True)
    model = FilledModel(session, batching, settings.pad_batch_to if batching.size else ())
    return Proof(model, bool(canary.warmup and canary.warmup.expected), largest_bytes)


def most_rows(inputs: Arrays, settings: ModelSettings, batching: Batching) -> int:
    """Of this shape, in one batch."""
    padding = settings.padding
    if not (padding and padding.max_elements):
        return batching.size
    row_elements = max((array[0].size for name, array in inputs.items() if name in padding.inputs), default=1)
    return max(1, min(batching.size, padding.max_elements // max(row_elements, 1)))


def _decide_batching(
    session: Session,
    settings: ModelSettings,
    source: Source,
    recipe: Recipe | RunFailure | None,
    real: Arrays | None,
    warnings: list[str],
) -> Batching:
    rows: list[Arrays] = []
    if settings.batch_size == 0:
        batching = Batching(0, source.spec.unbatched_reason or "the batch size is set to 0")
    else:
        verdict = probe(session, recipe, real, source.row_mixing)
        # A handler's batch size counts files, and says nothing about the graph's rows.
        batching, warning = decide(None if settings.handler else settings.batch_size, session, verdict)
        warnings += filter(None, [warning])
        rows = verdict.rows
        if rows:
            session.shrink_arena()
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


def _warm_sizes(session: Session, settings: ModelSettings, batching: Batching) -> tuple[Batching, tuple[int, int]]:
    """A GPU that cannot hold the largest batch should say so now, not under load. A default size is halved to fit."""
    sample = {spec.name: session.canary[spec.name] for spec in required_inputs(session.signature) if session.canary}
    trials = [sample] if session.canary and session.on_gpu else []
    if batching.size and sample and all(row_counts(sample)):
        trials = _largest_batches(session, sample, settings, batching)
    largest_bytes = (0, 0)
    for inputs in trials:
        rows = max(row_counts(inputs)) if batching.size else 0
        if not isinstance(result := session.attempt(inputs), RunFailure):
            sizes = (sum(array.nbytes for array in arrays.values()) for arrays in (inputs, result))
            input_bytes, output_bytes = map(max, largest_bytes, sizes)
            largest_bytes = input_bytes, output_bytes
            continue
        is_default = settings.batch_size is None or settings.handler
        if result.kind == "out_of_memory" and is_default and rows > 1 and rows not in settings.pad_batch_to:
            reason = f"{batching.reason.partition('; only ')[0]}; only {rows // 2} fit in the GPU's memory"
            return _warm_sizes(session, settings, replace(batching, size=rows // 2, reason=reason, splits=True))
        # A configured batch size is obeyed even where the model refuses it, but no request survives such filling.
        if result.kind != "rejected" or rows in settings.pad_batch_to:
            raise LoadError(f"a batch of {rows} rows fails, so lower batchSize or padBatchTo: {result.message}")
    return batching, largest_bytes


def _largest_batches(session: Session, sample: Arrays, settings: ModelSettings, batching: Batching) -> list[Arrays]:
    """The largest comes first, so that the others fit into the memory that it has taken."""
    largest = [batching.size] if session.on_gpu else []
    batches = [repeat_rows(sample, size) for size in sorted({*largest, *settings.pad_batch_to}, reverse=True)]
    if largest and batching.pads and settings.padding:
        longest = in_bucket(sample, session.signature, settings.padding, max(settings.padding.buckets))
        batches.insert(0, repeat_rows(longest, most_rows(longest, settings, batching)))
    return batches

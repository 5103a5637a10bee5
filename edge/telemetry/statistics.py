"""A model's counters as Triton's statistics extension shows them."""

import time

from msgspec import Struct

from edge.serving.engine import Engine
from edge.serving.servable import ModelSnapshot


class Duration(Struct, frozen=True):
    count: int = 0
    ns: int = 0


class InferenceStatistics(Struct, frozen=True):
    success: Duration
    fail: Duration
    queue: Duration
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration
    cache_hit: Duration
    cache_miss: Duration


class BatchStatistics(Struct, frozen=True):
    batch_size: int
    compute_input: Duration
    compute_infer: Duration
    compute_output: Duration


class MemoryUsage(Struct, frozen=True):
    type: str
    id: int
    byte_size: int


class ModelStatistics(Struct, frozen=True):
    name: str
    version: str
    #: Milliseconds since the epoch; 0 before the first answer.
    last_inference: int
    inference_count: int
    execution_count: int
    inference_stats: InferenceStatistics
    batch_stats: list[BatchStatistics]
    memory_usage: list[MemoryUsage]
    response_stats: dict[str, int] = {}


class Statistics(Struct, frozen=True):
    model_stats: list[ModelStatistics]


def statistics(engine: Engine, name: str = "", version: str = "") -> Statistics:
    """Of one version, of all versions of one model, or of all models. Raises EdgeError."""
    chosen = [engine.find(name, version)] if name else engine.servables()
    if name and not version:
        chosen = list(engine.versions(name).values())
    return Statistics([_of_version(each.status()) for each in chosen])


def _of_version(model: ModelSnapshot) -> ModelStatistics:
    counters = model.counters
    answered_at = counters.last_answer and time.time() - (time.monotonic() - counters.last_answer)
    # A hit counts before its reply is made, which can still fail.
    computed = max(0, counters.successes - counters.cache_hits)
    return ModelStatistics(
        name=model.spec.name,
        version=model.spec.version,
        last_inference=round(answered_at * 1000),
        inference_count=counters.rows,
        execution_count=counters.runs,
        inference_stats=InferenceStatistics(
            success=_duration(counters.successes, counters.request_s),
            fail=_duration(sum(counters.failures_by_reason.values()), counters.failure_s),
            queue=_duration(counters.successes, counters.queue_s),
            compute_input=_duration(computed, counters.input_s),
            compute_infer=_duration(computed, counters.run_s),
            compute_output=_duration(computed, counters.output_s),
            cache_hit=_duration(counters.cache_hits, counters.cache_hit_s),
            cache_miss=_duration(counters.cache_misses, counters.cache_miss_s),
        ),
        batch_stats=[
            BatchStatistics(rows, *(_duration(runs.count, each) for each in (runs.input_s, runs.run_s, runs.output_s)))
            for rows, runs in sorted(counters.runs_by_rows.items())
        ],
        memory_usage=[MemoryUsage("CPU", 0, model.memory_bytes)],
    )


def _duration(count: int, seconds: float) -> Duration:
    return Duration(count, round(seconds * 1e9))

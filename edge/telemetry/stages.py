"""Where a request's time went, for one request or summed over many. Compiled."""

from typing import Annotated

from msgspec import Meta, Struct, structs

from edge._native.batcher import Job
from edge.core.errors import Unavailable
from edge.serving.outcomes import Counters


class Stages(Struct, frozen=True, gc=False):
    """Seconds in each stage. A request counts the whole of its batch's times, and an ensemble the sums of its steps."""

    decode_s: Annotated[float, Meta(description="From the request's last byte to its tensors.")] = 0.0
    queue_s: float = 0.0
    copy_s: Annotated[float, Meta(description="Moving the batch to its worker, and the outputs back.")] = 0.0
    preprocess_s: Annotated[float, Meta(description="In a handler.")] = 0.0
    run_s: Annotated[float, Meta(description="In the model itself.")] = 0.0
    postprocess_s: Annotated[float, Meta(description="In a handler.")] = 0.0
    encode_s: Annotated[float, Meta(description="Making the reply.")] = 0.0
    other_s: Annotated[float, Meta(description="The rest: mostly waits for a process to get its turn.")] = 0.0

    def by_name(self) -> dict[str, float]:
        return {field.removesuffix("_s"): getattr(self, field) for field in self.__struct_fields__}


def stages_of(counters: Counters) -> Stages:
    return _measured(counters, counters.other_s)


def stages_until(job: Job, now: float) -> Stages:
    """Of a job that has ended. One that failed in a model's queue or worker counts the rest of its time there."""
    rest_s = max(0.0, now - job.arrived - job.queue_s - job.input_s - job.run_s - job.output_s - job.encode_s)
    if job.error is None or job.answered or not job.rows:
        return _measured(job, rest_s)
    if not job.queue_s or isinstance(job.error, Unavailable):
        return structs.replace(_measured(job, 0.0), queue_s=job.queue_s + rest_s)
    return structs.replace(_measured(job, 0.0), run_s=job.run_s + rest_s)


def _measured(times: Job | Counters, other_s: float) -> Stages:
    before_s, after_s = times.preprocess_s, times.postprocess_s
    copy_s = max(0.0, times.input_s + times.output_s - before_s - after_s)
    return Stages(times.decode_s, times.queue_s, copy_s, before_s, times.run_s, after_s, times.encode_s, other_s)

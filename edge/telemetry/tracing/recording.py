"""One request's trace while it is under way. It keeps no job, and so no tensors unless they are wanted. Compiled."""

from time import monotonic

from edge._native.batcher import Job
from edge.core.errors import EdgeError
from edge.host.logs import printable
from edge.telemetry.stages import stages_until
from edge.telemetry.tracing.config import Sampling
from edge.telemetry.tracing.messages import ModelCall, Trace, TracedTensor

#: A Python model may make any number of calls.
MAX_CALLS = 128
MAX_TENSOR_BYTES = 1 << 20
_MAX_TEXT_CHARS, _MAX_ID_CHARS = 256, 128


class Recording:
    def __init__(self, trace_id: str, parent_id: str, trace_state: str, sampling: Sampling, is_last: bool) -> None:
        self.trace_id = trace_id
        self.tensor_bytes = 0
        self.begun_calls = 1
        self.calls: dict[int, ModelCall] = {}
        self._parent_id, self._trace_state = parent_id, trace_state
        self._sampling, self._levels, self._is_last = sampling, sampling.trace_level, is_last

    def first_call(self) -> "CallRecorder":
        return CallRecorder(self, 0, -1)

    def finish(self, job: Job, error: EdgeError | None, began: float, ended: float) -> Trace:
        request, calls = job.request, [self.calls[number] for number in sorted(self.calls)]
        return Trace(
            self.trace_id,
            self._parent_id,
            self._trace_state,
            _shown(request.model, _MAX_TEXT_CHARS),
            request.method,
            request_id(job),
            "" if error is None else error.grpc_code,
            _text(error),
            began,
            ended,
            job.decode_s,
            job.encode_s,
            calls,
            self.begun_calls - 1 - len(calls) + (0 in self.calls),
            self._sampling.log_frequency,
            self._is_last,
            "TIMESTAMPS" in self._levels,
        )

    def tensors_of(self, job: Job) -> list[TracedTensor]:
        kept = []
        if "TENSORS" in self._levels:
            for is_input, tensors in ((True, job.request.inputs), (False, job.outputs)):
                for tensor in tensors:
                    size_bytes = len(tensor.data) + len(tensor.name) + _MAX_TEXT_CHARS
                    if self.tensor_bytes + size_bytes <= MAX_TENSOR_BYTES:
                        self.tensor_bytes += size_bytes
                        kept.append((is_input, tensor.name, tensor.datatype, tensor.shape, bytes(tensor.data)))
        return kept


class CallRecorder:
    """A job's `trace`."""

    def __init__(self, recording: Recording, number: int, caller: int) -> None:
        self._recording, self._number, self._caller = recording, number, caller

    def callee(self) -> "CallRecorder | None":
        """For a job that this one's gives to another model."""
        recording = self._recording
        recording.begun_calls += 1
        if recording.begun_calls > MAX_CALLS:
            return None
        return CallRecorder(recording, recording.begun_calls - 1, self._number)

    def end(self, job: Job) -> None:
        """A job that reached no model is left out."""
        if job.version:
            request, ended = job.request, job.answered or monotonic()
            self._recording.calls[self._number] = ModelCall(
                self._number,
                self._caller,
                request.model,
                job.version,
                job.arrived,
                ended,
                stages_until(job, ended),
                job.worker >= 0 or job.rows > 0,
                job.output_s - job.postprocess_s,
                job.batch_rows,
                job.worker,
                _text(job.error),
                self._recording.tensors_of(job),
            )


def _text(error: EdgeError | None) -> str:
    return "" if error is None else _shown(str(error), _MAX_TEXT_CHARS) or error.grpc_code


def request_id(job: Job) -> str:
    request = job.request
    given = request.id or request.headers.get(b"x-request-id", b"")[:_MAX_ID_CHARS].decode("utf-8", "replace")
    return _shown(given, _MAX_ID_CHARS)


def _shown(text: str, most_chars: int) -> str:
    text = text[:most_chars]
    return text if text.isprintable() else printable(text)

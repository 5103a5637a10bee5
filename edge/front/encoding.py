"""Makes the reply to a job that has succeeded: its dialect's form, its timing and its compression."""

from edge._native.account import Charge
from edge._native.batcher import Job
from edge.core.call import Call, Endpoint, Reply
from edge.core.inference import InferRequest
from edge.front.costs import PIECE_BYTES, encoding_bytes
from edge.wire.compression import choose_encoding, compress

# Smaller replies fit one packet anyway.
_COMPRESS_FROM_BYTES = 1024
_WHOLE_COMPRESSED_BYTES = 4 << 20
_HANDLER_TIMING = b"server-timing: preprocess;dur=%.3f, postprocess;dur=%.3f\r\n"
_REPLY = "its reply"


def encode(endpoint: Endpoint, call: Call, job: Job) -> Reply:
    reply = endpoint.encode(call, job)
    reply.queue_s, reply.run_s, reply.version = job.queue_s, job.run_s, job.version
    if job.preprocess_s:
        reply.header_lines += _HANDLER_TIMING % (job.preprocess_s * 1000, job.postprocess_s * 1000)
    accepted = call.accept_encoding
    if accepted and (encoding := choose_encoding(accepted)):
        _compress(reply, encoding)
    return reply


def encode_large(endpoint: Endpoint, call: Call, job: Job, charge: Charge) -> Reply:
    """`charge` is for the job's outputs, and becomes the reply's."""
    size_bytes = charge.size_bytes
    charge.take(size_bytes + encoding_bytes(job), _REPLY)
    reply = encode(endpoint, call, job)
    # Binary chunks are the outputs themselves, and text takes their place.
    charge.take(reply.size_bytes() if reply.pieces is None else size_bytes + PIECE_BYTES, _REPLY)
    reply.charge = charge
    return reply


def output_bytes(job: Job) -> int:
    size_bytes = 0
    for tensor in job.outputs:
        size_bytes += len(tensor.data)
    return size_bytes


def classifies(request: InferRequest) -> bool:
    for output in request.outputs:  # noqa: SIM110 (a generator would cost every request an allocation)
        if output.classification:
            return True
    return False


def _compress(reply: Reply, encoding: bytes) -> None:
    size_bytes = reply.size_bytes()
    if reply.pieces is not None or size_bytes > _WHOLE_COMPRESSED_BYTES:
        reply.pieces, reply.chunks = compress(reply.chunks if reply.pieces is None else reply.pieces, encoding), []
    elif size_bytes >= _COMPRESS_FROM_BYTES:
        reply.chunks = [b"".join(compress(reply.chunks, encoding))]
    else:
        return
    reply.header_lines += b"content-encoding: %b\r\n" % encoding

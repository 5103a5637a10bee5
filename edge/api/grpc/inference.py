"""The dialect of `ModelInfer` and `ModelStreamInfer`."""

import re

from edge._native.infer_message import parsing_bytes, read_names, split_raw_contents
from edge.core.call import Call, Endpoint, Reply
from edge.core.errors import BadRequest, EdgeError, NotFound, Unsupported, quoted
from edge.core.inference import GRPC_INFER, GRPC_STREAM_INFER, InferRequest, Outcome, Partial, RequestedOutput
from edge.core.tensors import Signature, Tensor
from edge.front.codec_threads import LARGE_BYTES
from edge.front.http2.rpc import OpenRpcs, error_text
from edge.serving.engine import Engine
from edge.wire.oip import QUICK_BINARY_BYTES
from edge.wire.outputs import select_outputs
from edge.wire.parameters import EMPTY_FINAL_RESPONSE
from edge.wire.protobuf import decode_request, encode_response, encode_stream_error, encode_stream_response

_STARTS_AS_A_NUMBER = re.compile(r"\s*\+?[0-9]")


class GrpcEndpoint(Endpoint):
    """Translates the one message of a unary call, or each of a stream, where an error is a message too."""

    def __init__(self, rpcs: OpenRpcs, is_streamed: bool) -> None:
        super().__init__(GRPC_STREAM_INFER if is_streamed else GRPC_INFER)
        self._rpcs = rpcs
        self._is_streamed = is_streamed

    def decode(self, call: Call, body: bytes, model: object) -> InferRequest:
        try:
            request = decode_request(body)
        except EdgeError:
            call.model, call.version, call.id = read_names(body)
            raise
        call.model, call.version, call.id = request.model, request.version, request.id
        return request

    def encode(self, call: Call, outcome: Outcome) -> Reply:
        assert outcome.facts is not None
        if outcome.facts.traits.is_decoupled:
            return _end_decoupled(call, outcome)
        signature = outcome.facts.signature
        chunks = encode_response(outcome.request, outcome.version, outcome.outputs, signature, self._is_streamed)
        reply = Reply(200, b"", chunks)
        # A stream has checked each answer as it came.
        if self._rpcs.unsent_bytes and not self._is_streamed:
            self._rpcs.check_room(reply.size_bytes())
        return reply

    def encode_error(self, call: Call, error: EdgeError) -> Reply:
        try:
            if isinstance(error, NotFound):
                check_version(self._rpcs.context.engine, call.model, call.version)
        except BadRequest as refusal:
            error = refusal.with_traceback(None)
        chunks = [encode_stream_error(call.id, error_text(error))] if self._is_streamed else []
        return Reply(error.status, b"", chunks, error)

    def encode_partial(self, call: Call, outcome: Outcome, response: Partial) -> Reply:
        assert outcome.facts is not None
        request, error, call.memo = outcome.request, response.error, response.is_final
        try:
            if error is None:
                outputs = _chosen_outputs(request, response.outputs, outcome.facts.signature)
                return Reply(200, b"", encode_stream_response(request, outcome.version, outputs, response.is_final))
        except EdgeError as refusal:
            error = refusal.with_traceback(None)
        return Reply(error.status, b"", [encode_stream_error(call.id, error_text(error), response.is_final)], error)

    def decoding_bytes(self, call: Call, body: bytes) -> int:
        return parsing_bytes(body)

    def is_quick_to_decode(self, call: Call, body: bytes) -> bool:
        return len(body) <= QUICK_BINARY_BYTES and len(split_raw_contents(body)[0]) <= LARGE_BYTES


def _end_decoupled(call: Call, outcome: Outcome) -> Reply:
    """Nothing, unless the caller wants to be told and no response has said that it was the last."""
    if call.memo or outcome.request.parameters.get(EMPTY_FINAL_RESPONSE) is not True:
        return Reply(200, b"", [])
    return Reply(200, b"", encode_stream_response(outcome.request, outcome.version, [], True))


def _chosen_outputs(request: InferRequest, outputs: list[Tensor], signature: Signature) -> list[Tensor]:
    if any(type(wanted) is not RequestedOutput for wanted in request.outputs):
        raise Unsupported("a decoupled model's outputs cannot go to shared memory, where each would replace the last")
    return select_outputs(request, outputs, signature)


def check_version(engine: Engine, name: str, version: str) -> None:
    """Triton's refusal of a version that is no number. Edge's versions can be words, so one that is served passes."""
    if version and not _STARTS_AS_A_NUMBER.match(version) and name not in engine.unreadable:
        served = engine.versions(name)
        if version not in served:
            raise BadRequest(
                f"failed to get model version from specified version string {quoted(version)}: expected a number, "
                f"or a version that model {quoted(name)} has (served: {', '.join(served) or 'none'})"
            )

"""gRPC's dialect, and an exchange in the form that grpc.aio's coroutines need."""

import asyncio
from time import monotonic
from typing import Any

from google.protobuf.message import DecodeError

from edge.api.grpc.limits import Limits
from edge.api.grpc.rpc import check_version, error_text
from edge.core.call import Call, Endpoint, Reply
from edge.core.errors import BadRequest, Cancelled, EdgeError, NotFound
from edge.core.inference import GRPC_INFER, GRPC_STREAM_INFER, InferRequest, Outcome
from edge.front.codec_threads import LARGE_BYTES
from edge.front.context import Context
from edge.front.exchange import Exchange
from edge.serving.engine import Engine
from edge.wire.protobuf import decode_request, encode_response
from edge.wire.triton_messages import service_pb2


class GrpcEndpoint(Endpoint):
    """`ModelInfer`, or each message of `ModelStreamInfer`, where an error is a message too."""

    def __init__(self, engine: Engine, is_stream: bool) -> None:
        self.method = GRPC_STREAM_INFER if is_stream else GRPC_INFER
        self._engine = engine
        self._is_stream = is_stream

    def decode(self, call: Call, body: bytes, model: object) -> InferRequest:
        return decode_request(parse(call, body))

    def encode(self, call: Call, outcome: Outcome) -> Reply:
        assert outcome.facts is not None
        response = encode_response(outcome.request, outcome.version, outcome.outputs, outcome.facts.signature)
        return Reply(200, b"", [self._serialise(response, "")])

    def encode_error(self, call: Call, error: EdgeError) -> Reply:
        try:
            if isinstance(error, NotFound):
                check_version(self._engine, call.model, call.version)
        except BadRequest as refusal:
            error = refusal
        message = self._serialise(service_pb2.ModelInferResponse(id=call.id), error_text(error))
        return Reply(error.status, b"", [message], error)

    def _serialise(self, response: Any, error_message: str) -> bytes:
        if self._is_stream:
            response.parameters["triton_final_response"].bool_param = True
            response = service_pb2.ModelStreamInferResponse(error_message=error_message, infer_response=response)
        return response.SerializeToString()  # type: ignore[no-any-return]


def parse(call: Call, body: bytes) -> Any:
    try:
        message = service_pb2.ModelInferRequest.FromString(body)
    except DecodeError:
        raise BadRequest("the message is not a valid ModelInferRequest") from None
    call.model, call.version, call.id = message.model_name, message.model_version, message.id
    return message


class AwaitedExchange:
    """Call `start` or `refuse`, then `reply`, and always `close`."""

    def __init__(self, context: Context, limits: Limits, endpoint: Endpoint, headers: dict[bytes, bytes]) -> None:
        self.started = monotonic()
        self.call = Call(headers, "", "")
        self.error: EdgeError | None = None
        self.run_s = -1.0
        self._limits = limits
        self._exchange: Exchange | None = Exchange(context, endpoint, self.call, self._respond)
        self._replied: asyncio.Future[bytes] = asyncio.get_running_loop().create_future()
        self._has_started = self._has_replied = self._is_turn = False
        self._request_bytes = self._reply_bytes = 0

    @property
    def held_bytes(self) -> int:
        return self._request_bytes + self._reply_bytes

    def start(self, data: bytes) -> None:
        self.call.chunks = [data]
        if len(data) > LARGE_BYTES:
            try:
                try:
                    self._limits.check_room()
                except EdgeError:
                    # On a stream, the refusal needs the request's id.
                    parse(self.call, self.call.take_body())
                    raise
            except EdgeError as error:
                self.call.error = error
            else:
                self._request_bytes = len(data)
                self._limits.request_bytes += len(data)
        self.refuse(self.call.error)

    def refuse(self, error: EdgeError | None) -> None:
        assert self._exchange is not None
        self.call.error, self._has_started = error, True
        self._exchange.start(self._on_answer)

    async def reply(self) -> bytes:
        self._is_turn = True
        if self._exchange:
            self._exchange.resume()
        return await self._replied

    def close(self) -> None:
        if not self._has_started:
            self.refuse(Cancelled("the caller left"))
        elif self._exchange and not self._has_replied:
            self.error = Cancelled("the caller left")
            self._exchange.cancel()
        self._exchange = None
        self._limits.request_bytes -= self._request_bytes
        self._limits.reply_bytes -= self._reply_bytes
        self._request_bytes = self._reply_bytes = 0

    def _on_answer(self, _: Call, size_bytes: int) -> None:
        if size_bytes > LARGE_BYTES:
            self._reply_bytes = size_bytes
            self._limits.reply_bytes += size_bytes
        if self._is_turn and self._exchange:
            self._exchange.resume()

    def _respond(self, _: Call, reply: Reply) -> None:
        self.error, self.run_s, self._has_replied = reply.error, reply.run_s, True
        if not self._replied.done():
            self._replied.set_result(bytes(reply.chunks[0]))

"""Turns a function from message to message into a gRPC handler, with the key, the bounds and the log."""

from collections.abc import Awaitable, Callable
from time import monotonic
from typing import Any

from google.protobuf.message import DecodeError

from edge.api.grpc.limits import Limits
from edge.api.grpc.rpc import Rpc, abort, headers_of, log_access, presentable
from edge.core.errors import BadRequest, Cancelled, EdgeError, TooLarge
from edge.core.inference import Headers
from edge.front.context import Context

Handler = Callable[[object, Rpc], Awaitable[bytes]]
Answer = Callable[[Any], Awaitable[Any]]
Check = Callable[[Headers], None]

# These messages are parsed on the event loop, and health calls need no key.
_MAX_MESSAGE_BYTES = 1 << 20


async def read_message(limits: Limits, rpc: Rpc, message_class: Any) -> Any:
    data = await limits.read(rpc)
    if data is None:
        raise BadRequest("the call has no message")
    if len(data) > _MAX_MESSAGE_BYTES:
        raise TooLarge(f"only an inference request may be over {_MAX_MESSAGE_BYTES} bytes; files cannot be sent")
    try:
        return message_class.FromString(data)
    except DecodeError:
        raise BadRequest(f"the message is not a valid {message_class.DESCRIPTOR.name}") from None


def unary_handler(
    context: Context, limits: Limits, method: str, message_class: Any, answer: Answer, check: Check | None
) -> Handler:
    """With no `check` it is a health call, which needs no key and is answered however many calls are open."""

    async def handle(_: object, rpc: Rpc) -> bytes:
        headers, started = headers_of(rpc), monotonic()
        failure: EdgeError | None = Cancelled()
        limits.open_calls += 1
        try:
            if check:
                check(headers)
                limits.check_calls()
            reply: bytes = (await answer(await read_message(limits, rpc, message_class))).SerializeToString()
            failure = None
            return reply
        except Exception as error:
            failure = presentable(error)
            await abort(rpc, failure)
        finally:
            limits.open_calls -= 1
            if context.settings.access_log:
                log_access(rpc, method, headers, started, failure, "")

    return handle

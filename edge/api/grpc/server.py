"""The gRPC server: its listener, its methods and its shutdown."""

import asyncio
import logging
import os
import socket
from pathlib import Path
from time import monotonic
from typing import Any

# gRPC's core reads these once, on import. It would write past the log, and its fork handlers would stall every spawn.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc

from edge.api.grpc.control import SERVICE, control_methods
from edge.api.grpc.health import HEALTH_SERVICE, Health
from edge.api.grpc.inference import Inference
from edge.api.grpc.limits import Limits
from edge.core.errors import StartupError
from edge.core.settings import Settings
from edge.front.context import Context

# A caller that does not acknowledge the goodbye would otherwise hold up the exit.
_LINGER_S = 0.25


class GrpcServer:
    def __init__(self, context: Context) -> None:
        self._settings = context.settings
        self._limits = Limits(context.settings)
        inference = Inference(context, self._limits)
        health = Health(context, self._limits)
        # On the wire, a unary call is a stream of one message. Taken as one, it can be refused before it is read.
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        services = {
            SERVICE: {
                "ModelInfer": unary(inference.infer),
                "ModelStreamInfer": stream(inference.stream_infer),
                **{name: unary(handler) for name, handler in control_methods(context, self._limits).items()},
            },
            HEALTH_SERVICE: {"Check": unary(health.check), "Watch": stream(health.watch)},
        }
        handlers = [grpc.method_handlers_generic_handler(name, each) for name, each in services.items()]
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        self._server = grpc.aio.server(handlers=handlers, options=_options(context.settings))

    async def listen(self, host: str, port: int) -> int:
        """Returns the port. Raises StartupError."""
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            # gRPC gives no cause, and is content with any one of a name's addresses.
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            socket.create_server((host, port), family=family, dualstack_ipv6=host == "::").close()
            if self._settings.tls_cert:
                pair = Path(self._settings.tls_key or self._settings.tls_cert), Path(self._settings.tls_cert)
                credentials = grpc.ssl_server_credentials([tuple(path.read_bytes() for path in pair)])
                port = self._server.add_secure_port(address, credentials)
            else:
                port = self._server.add_insecure_port(address)
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0].partition(";")[0]
            raise StartupError(f"cannot listen on {address} (--grpc-port): {cause}") from None
        await self._server.start()
        return port

    async def close(self, deadline: float) -> None:
        """For after the engine has drained: sends the replies that are left, and ends every stream."""
        self._limits.close("Server exiting: it is shutting down")
        stopping = asyncio.create_task(self._server.stop(max(0.0, deadline - monotonic())))
        while self._limits.open_calls and monotonic() < deadline and not stopping.done():
            await asyncio.sleep(0.01)
        await asyncio.wait([stopping], timeout=max(0.0, min(_LINGER_S, deadline - monotonic())))


def _is_worth_logging(record: logging.LogRecord) -> bool:
    # grpc.aio logs a traceback whenever a reply or a status finds that its caller has just left.
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def _options(settings: Settings) -> list[tuple[str, Any]]:
    return [
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", settings.http_max_input_size),
        ("grpc.max_send_message_length", -1),
        ("grpc.max_allowed_incoming_connections", settings.max_connections),
        ("grpc.server_handshake_timeout_ms", _milliseconds(settings.http_read_timeout_secs)),
        # Finds callers that have vanished. Callers may ping as often as they like.
        ("grpc.keepalive_time_ms", _milliseconds(max(settings.http_idle_timeout_secs, 60))),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_ping_strikes", 0),
        ("grpc.enable_channelz", 0),
    ]


def _milliseconds(seconds: float) -> int:
    return round(min(seconds * 1000 + 1, 2**31 - 2))

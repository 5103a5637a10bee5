"""The table of gRPC's methods, and the server that has it."""

import ssl
from collections.abc import AsyncIterator, Iterator
from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckRequest

from edge.api.grpc.control import SERVICE, Answer, control_methods
from edge.api.grpc.health import HEALTH_SERVICE, Health
from edge.api.grpc.inference import GrpcEndpoint
from edge.api.grpc.reflection import ReflectionRequest, reflect
from edge.core.inference import GRPC_INFER, GRPC_STREAM_INFER
from edge.front.context import Context
from edge.front.http2.connection import GrpcServer
from edge.front.http2.rpc import Method, OpenRpcs, UnaryInfer
from edge.front.http2.streams import ControlRpc, StreamInfer
from edge.wire.protobuf import parse_message
from edge.wire.triton_messages import service_pb2


def create_server(context: Context, tls: ssl.SSLContext | None) -> GrpcServer:
    return GrpcServer(context, tls, _methods)


def _methods(rpcs: OpenRpcs) -> Iterator[Method]:
    yield Method(GRPC_INFER, UnaryInfer, GrpcEndpoint(rpcs, is_streamed=False))
    yield Method(GRPC_STREAM_INFER, StreamInfer, GrpcEndpoint(rpcs, is_streamed=True), is_streamed=True)
    for name, (answer, key) in control_methods(rpcs.context).items():
        yield _one_for_one(f"{SERVICE}/{name}", getattr(service_pb2, f"{name}Request"), answer, key)
    health = Health(rpcs)
    yield _one_for_one(f"{HEALTH_SERVICE}/Check", HealthCheckRequest, health.check, "none")
    yield Method(f"{HEALTH_SERVICE}/Watch", ControlRpc, health.watch, "none", is_streamed=True)
    for version in ("v1", "v1alpha"):
        name = f"grpc.reflection.{version}.ServerReflection/ServerReflectionInfo"
        yield _one_for_one(name, ReflectionRequest, reflect, "use", is_streamed=True)


def _one_for_one(name: str, message_class: Any, answer: Answer, key: str, is_streamed: bool = False) -> Method:
    """A method that gives one reply to each message."""

    async def action(message: bytes) -> AsyncIterator[bytes]:
        yield (await answer(parse_message(message_class, message))).SerializeToString()

    return Method(name, ControlRpc, action, key, is_streamed)

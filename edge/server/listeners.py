"""Puts the front together, and serves each port with its transport. It imports the web stack, which is slow."""

from collections.abc import Sequence
from functools import partial

from edge.api.app import create_app
from edge.api.routes import route_table
from edge.catalog.catalog import Catalog
from edge.core.settings import Settings
from edge.front.access import Access, is_loopback
from edge.front.body_budget import BodyBudget
from edge.front.client_memory import ClientMemory
from edge.front.codec_threads import CodecThreads
from edge.front.context import Context
from edge.front.cors import Cors
from edge.front.descriptors import Descriptors
from edge.front.http1.connection import Connection
from edge.front.protocol_sniffer import ProtocolSniffer
from edge.front.routing import RouteTable
from edge.front.server import Server
from edge.host.certificate import Certificate
from edge.host.credentials import Credentials
from edge.server.ports import Port
from edge.serving.engine import Engine
from edge.telemetry.metrics import Metrics
from edge.telemetry.tracing.tracer import Tracer


def create_context(
    settings: Settings, engine: Engine, catalog: Catalog, credentials: Credentials, metrics: Metrics, tracer: Tracer
) -> Context:
    threads = CodecThreads(min(8, engine.machine.cores), settings.max_body_bytes)
    access = Access(credentials.keys, settings.allowed_host)
    account = engine.machine.memory.account
    bodies = BodyBudget(account, settings.max_body_bytes)
    cors = Cors(settings.cors_origin) if settings.cors_origin else None
    client_memory = ClientMemory(settings, account, bodies)
    descriptors = Descriptors(engine.machine.supervisor.process_count, client_memory.max_regions)
    return Context(
        settings,
        engine,
        catalog,
        credentials,
        access,
        metrics,
        threads,
        account,
        bodies,
        descriptors,
        client_memory,
        tracer,
        cors,
    )


async def listen(context: Context, ports: Sequence[Port]) -> list[Server]:
    """The HTTP server, and gRPC's if that is allowed."""
    certificate = context.credentials.certificate
    rows, http, grpc = route_table(context), Server(context, certificate.http if certificate else None), None
    new_http = partial(Connection, http, RouteTable(rows), create_app(context, rows))
    if context.settings.allow_grpc:
        from edge.api.grpc.server import create_server

        grpc = create_server(context, certificate.grpc if certificate else None)
    for port in ports:
        if port.name == "unix":
            new_local = partial(new_http, None, False)
            either = partial(ProtocolSniffer, http, new_local, grpc.new_connection) if grpc else new_local
            await http.listen(port.socket, either)
        elif port.name == "grpc" and grpc:
            await grpc.listen(port.socket, grpc.new_connection)
        else:
            checks_host = not context.access.needs_key and is_loopback(port.socket.getsockname()[0])
            await http.listen(port.socket, partial(new_http, port.areas, checks_host))
    return [http, grpc] if grpc else [http]


def renew_certificate(servers: Sequence[Server], certificate: Certificate) -> None:
    """`servers` are what `listen` gave."""
    for server, tls in zip(servers, (certificate.http, certificate.grpc), strict=False):
        server.renew_tls(tls)

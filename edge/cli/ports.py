"""Opens the HTTP ports, before anything else is started, so that a taken one costs nothing."""

import socket
import ssl

from msgspec import Struct

from edge.api.paths import Area
from edge.errors import StartupError
from edge.settings import Settings

_METRICS: frozenset[Area] = frozenset(("metrics", "health"))
_INFERENCE: frozenset[Area] = frozenset(("inference", "health", "other"))
_MANAGEMENT: frozenset[Area] = frozenset(("management", "health"))


class Port(Struct, frozen=True):
    name: str
    socket: socket.socket
    #: What it serves; None for everything.
    areas: frozenset[Area] | None


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def open_ports(settings: Settings) -> list[Port]:
    wanted: list[tuple[str, str, frozenset[Area] | None]] = [("http", settings.http_address, None)]
    if settings.allow_metrics:
        wanted.append(("metrics", settings.metrics_address, _METRICS))
    if settings.torchserve:
        wanted.append(("torchserve-inference", settings.http_address, _INFERENCE))
        wanted.append(("torchserve-management", settings.http_address, _MANAGEMENT))
        wanted.append(("torchserve-metrics", settings.metrics_address, _METRICS))
    return [
        Port(name, _listen(name, host, getattr(settings, f"{name.replace('-', '_')}_port")), areas)
        for name, host, areas in wanted
    ]


def _listen(name: str, host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError, TypeError) as error:
        cause = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise StartupError(f"cannot listen on {authority(host, port)} (--{name}-port): {cause}") from None


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    if not settings.tls_cert:
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert, settings.tls_key, password=b"")
    except OSError as error:
        raise StartupError(
            f"cannot use --tls-cert {settings.tls_cert} with --tls-key {settings.tls_key}: {error}"
        ) from None
    return context

"""Opens the ports, before anything else is started, so that a taken one costs nothing."""

import contextlib
import errno
import os
import socket
import stat

from msgspec import Struct

from edge.core.errors import StartupError
from edge.core.settings import Settings
from edge.front.http2.library import load_nghttp2
from edge.front.routing import Area

_METRICS: frozenset[Area] = frozenset(("metrics", "health"))
_INFERENCE: frozenset[Area] = frozenset(("inference", "health", "other"))
_MANAGEMENT: frozenset[Area] = frozenset(("management", "health"))


class Port(Struct, frozen=True):
    name: str
    socket: socket.socket
    #: What it serves; None for everything.
    areas: frozenset[Area] | None
    address: str


class WantedPort(Struct, frozen=True):
    name: str
    host: str
    number: int
    areas: frozenset[Area] | None

    @property
    def label(self) -> str:
        return f"{authority(self.host, self.number)} (--{self.name}-port)"

    def listen(self) -> socket.socket:
        """Raises OSError, for a host that is no name at all too."""
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, self.number), family=family, dualstack_ipv6=self.host == "::")
        except (ValueError, TypeError) as error:
            raise OSError(str(error)) from None


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def wanted_ports(settings: Settings) -> list[WantedPort]:
    rows: list[tuple[bool, str, str, frozenset[Area] | None]] = [
        (True, "http", settings.http_address, None),
        (settings.allow_grpc, "grpc", settings.grpc_address, None),
        (settings.allow_metrics, "metrics", settings.metrics_address, _METRICS),
        (settings.torchserve, "torchserve-inference", settings.http_address, _INFERENCE),
        (settings.torchserve, "torchserve-management", settings.http_address, _MANAGEMENT),
        (settings.torchserve, "torchserve-metrics", settings.metrics_address, _METRICS),
    ]
    return [
        WantedPort(name, address or settings.host, getattr(settings, f"{name.replace('-', '_')}_port"), areas)
        for is_wanted, name, address, areas in rows
        if is_wanted
    ]


def open_ports(settings: Settings) -> list[Port]:
    if settings.allow_grpc:
        load_nghttp2()
    ports = []
    for wanted in wanted_ports(settings):
        try:
            bound = wanted.listen()
        except OSError as error:
            cause = (error.strerror or str(error)).partition(" (while")[0]
            raise StartupError(f"cannot listen on {wanted.label}: {cause}") from None
        ports.append(Port(wanted.name, bound, wanted.areas, authority(*bound.getsockname()[:2])))
    if path := settings.unix_socket:
        ports.append(Port("unix", _listen_locally(path), None, path))
    return ports


def remove_if_stale(path: str) -> None:
    """Removes a Unix socket that nobody listens on. Any other file stays."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if stat.S_ISSOCK(os.lstat(path).st_mode) and probe.connect_ex(path) == errno.ECONNREFUSED:
            os.unlink(path)


def _listen_locally(path: str) -> socket.socket:
    remove_if_stale(path)
    try:
        return socket.create_server(path, family=socket.AF_UNIX)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        if error.errno == errno.EADDRINUSE:
            cause = "another server listens there, or it is a file that is not a socket"
        raise StartupError(f"cannot listen on {path} (--unix-socket): {cause}") from None

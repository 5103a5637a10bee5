"""What an HTTP/1.1 call must pass as soon as its head has come."""

from hmac import compare_digest

from edge.core.errors import EdgeError, NotFound, Unavailable, quoted
from edge.core.inference import Headers
from edge.front.context import Context
from edge.front.http1.reader import HttpCall
from edge.front.routing import Area, Target


class HeadCheck:
    """One connection's checks. `areas` are what its port serves, or None for everything.

    `checks_host` is for a loopback port of a server that has no API key.
    """

    def __init__(self, context: Context, areas: frozenset[Area] | None, checks_host: bool) -> None:
        #: The connection is one too many for the server.
        self.is_surplus = False
        self._access = context.access
        self._areas = areas
        self._checks_host = checks_host
        self._needs_key = context.access.needs_key
        #: The latest Host and Authorization that passed, which spare the next call their checks.
        self._known_host: bytes | None = None
        self._known_key = b""
        self._keys, self._known_generation = context.credentials.keys, -1

    def check(self, call: HttpCall) -> None:
        """Refuses a call for its port, its host name or its key, before its body is held."""
        if self._areas is not None and call.target.route.area not in self._areas:
            # Here it is no inference call, and so is not recorded as one.
            call.target, call.endpoint = Target(call.target.path, call.target.query, call.target.route), None
            call.error = NotFound(f"{quoted(call.target.path)} is not served on this port")
            return
        if self.is_surplus:
            call.keep_alive = False
        headers = call.headers
        try:
            if self._checks_host and headers.get(b"host") != self._known_host:
                self._known_host = self._access.check_host(headers)
            if self._needs_key and call.target.route.key != "none":
                self._check_key(headers)
            if self.is_surplus and call.target.route.key != "none":
                raise Unavailable("the server has too many connections (--max-connections, or its descriptor limit)")
        except EdgeError as error:
            call.error = error.with_traceback(None)

    def _check_key(self, headers: Headers) -> None:
        presented, generation = headers.get(b"authorization", b""), self._keys.generation
        if not (generation == self._known_generation and compare_digest(presented, self._known_key)):
            self._access.check_use(headers)
            self._known_key, self._known_generation = presented, generation

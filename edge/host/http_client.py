"""The HTTP client of Edge's commands and of the `http(s)://` payload processor. The front does not import it."""

import contextlib
import io
import ssl
from collections.abc import Mapping
from typing import Any, NamedTuple

import urllib3
from urllib3.exceptions import HTTPError, ProtocolError

_MOST_UNWANTED_BYTES = 64 * 1024


class HttpReply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class _TlsConnection(urllib3.connection.HTTPSConnection):
    """A server that refuses a body may answer and hang up early. urllib3 reads that answer only without TLS."""

    def request(self, *arguments: Any, **options: Any) -> None:
        with contextlib.suppress(ssl.SSLEOFError):
            super().request(*arguments, **options)


class HttpClient:
    """Kept-alive connections to one origin, for any thread.

    It follows no redirect, and takes no proxy or credentials from the environment, so that keys and payloads go only
    where the operator said.
    """

    def __init__(self, origin: str, timeout_s: float, *, connections: int = 1, ca_file: str = "") -> None:
        """Raises OSError if `ca_file` cannot be used."""
        options: dict[str, Any] = {"timeout": timeout_s, "maxsize": connections, "retries": False}
        if is_tls := origin.startswith("https:"):
            options["ssl_context"] = ssl.create_default_context(cafile=ca_file or None)
        self._pool: Any = urllib3.connection_from_url(origin, **options)
        if is_tls:
            self._pool.ConnectionCls = _TlsConnection

    def request(
        self, method: str, path: str, body: bytes, headers: Mapping[str, str], *, needs_body: bool = True
    ) -> HttpReply:
        """Raises OSError if there is no reply. Without `needs_body`, the reply's own is neither kept nor required."""
        headers = {**headers, "Content-Length": str(len(body))} if body else headers
        try:
            try:
                reply = self._send(method, path, body, headers, needs_body)
            except ProtocolError:
                # The server may have closed a kept connection just as it was used.
                reply = self._send(method, path, body, headers, needs_body)
        except HTTPError as error:
            cause = next(each for each in (error.__cause__, *error.args[::-1], error) if isinstance(each, Exception))
            raise cause if isinstance(cause, OSError) else OSError("its reply is not HTTP, or is cut short") from None
        if not needs_body:
            with contextlib.suppress(HTTPError):
                reply.read(_MOST_UNWANTED_BYTES, decode_content=False)
            # This ends the connection too, unless the reply was read to its end.
            reply.close()
            reply.release_conn()
        return HttpReply(reply.status, reply.headers, reply.data if needs_body else b"")

    def _send(self, method: str, path: str, body: bytes, headers: Mapping[str, str], preload: bool) -> Any:
        # A file is sent in slices. The timeout is for each send as a whole, and an uplink may be slow.
        file = io.BytesIO(body) if body else None
        return self._pool.urlopen(method, path, file, headers, redirect=False, preload_content=preload)

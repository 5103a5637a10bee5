"""How a command calls a running server: the flags that name it, and the HTTP client."""

import contextlib
import http.client
import ssl
import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

import rich_click as click

from edge.core.errors import StartupError, quoted
from edge.tools.keys import check_key, read_key_file

_Command = TypeVar("_Command", bound=Callable[..., Any])
_DEFAULT_URL = "http://127.0.0.1:8000"


class NoAnswer(StartupError):
    """The server may be restarting."""

    def __init__(self, server: str, reason: str) -> None:
        super().__init__(f"no answer from {server}: {reason}; check --url, its scheme and the server's --http-port")
        self.reason = reason


def server_options(command: _Command) -> _Command:
    """Their values are Client's keyword arguments."""
    for flag, metavar, default, text in (
        ("ca-cert", "FILE", "", "A PEM certificate to trust for https."),
        ("api-key-file", "FILE", "", "A file that holds it."),
        ("api-key", "KEY", "", "The server's API key."),
        ("url", "URL", _DEFAULT_URL, f"The server. Default: {_DEFAULT_URL}."),
    ):
        variable = "EDGE_" + flag.upper().replace("-", "_")
        command = click.option(f"--{flag}", metavar=metavar, default=default, envvar=variable, help=text)(command)
    return command


class Client:
    """Follows no redirect and uses no proxy, so the key goes only where the operator said.

    Each thread has a connection of its own. A StartupError means that no other request would fare better.
    """

    def __init__(
        self, timeout_s: float, *, url: str, api_key: str = "", api_key_file: str = "", ca_cert: str = ""
    ) -> None:
        url = url or _DEFAULT_URL
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
            is_host = self._host.encode("idna") and self._host.isprintable() and " " not in self._host
            if parts.scheme not in ("http", "https") or not is_host or parts.port == 0:
                raise ValueError
            self._prefix = quote(parts.path.rstrip("/"), safe="/%")
        except ValueError:
            raise StartupError("--url: expected http://HOST:PORT or https://HOST:PORT") from None
        #: For messages, so without a password.
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
        if api_key_file and not api_key:
            api_key = read_key_file("api", api_key_file)
        if api_key:
            check_key("api", api_key)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        try:
            self._tls = ssl.create_default_context(cafile=ca_cert or None) if parts.scheme == "https" else None
        except OSError as error:
            raise StartupError(f"--ca-cert {ca_cert}: {error.strerror}") from None
        self._timeout_s = timeout_s
        self._connections: dict[int, http.client.HTTPConnection] = {}

    def call(
        self, method: str, path: str, body: bytes | None = None, headers: Mapping[str, str] = {}
    ) -> tuple[http.client.HTTPResponse, bytes]:
        """It is sent twice if the server had closed a kept connection."""
        connection = self._connection()
        was_open = connection.sock is not None
        try:
            if not was_open:
                connection.connect()
            # A server that refuses a body may answer and hang up before all of it is sent.
            with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                connection.request(method, self._prefix + path, body, {**self._headers, **headers})
            reply = connection.getresponse()
            content = reply.read()
        except ssl.SSLCertVerificationError as error:
            raise StartupError(f"{self.name} is not trusted ({error.verify_message}); see --ca-cert") from None
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            if was_open and not isinstance(error, TimeoutError):
                return self.call(method, path, body, headers)
            reason = error.strerror if isinstance(error, OSError) and error.strerror else quoted(error)
            raise NoAnswer(self.name, reason) from None
        if reply.status == 401:
            need = "refused the key, and needs another key" if self._headers else "needs a key"
            raise StartupError(f"{self.name} {need}: give --api-key or EDGE_API_KEY")
        return reply, content

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def _connection(self) -> http.client.HTTPConnection:
        thread = threading.get_ident()
        if thread not in self._connections:
            self._connections[thread] = (
                http.client.HTTPSConnection(self._host, self._port, timeout=self._timeout_s, context=self._tls)
                if self._tls
                else http.client.HTTPConnection(self._host, self._port, timeout=self._timeout_s)
            )
        return self._connections[thread]

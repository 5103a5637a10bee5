"""How a command calls a running server: its URL, its key, and what to tell the user when a call fails."""

import ssl
from collections.abc import Mapping
from urllib.parse import quote, urlsplit

from edge.core.errors import StartupError, quoted
from edge.host.http_client import HttpClient, HttpReply
from edge.host.keys import KeyKind, check_key, read_key_file

DEFAULT_URL = "http://127.0.0.1:8000"


class NoAnswer(StartupError):
    """The server may be restarting."""

    def __init__(self, server: str, reason: str) -> None:
        super().__init__(f"no answer from {server}: {reason}; check --url, its scheme and the server's --http-port")
        self.reason = reason


class Client:
    """Calls one Edge server, from any thread. A StartupError means that no other request would fare better."""

    def __init__(
        self,
        timeout_s: float,
        url: str,
        api_key: str = "",
        api_key_file: str = "",
        ca_cert: str = "",
        threads: int = 1,
        key_kind: KeyKind = "api",
    ) -> None:
        url, self._key_kind = url or DEFAULT_URL, key_kind
        if api_key_file and not api_key:
            api_key = read_key_file("api", api_key_file)[0]
        if api_key:
            check_key("api", api_key)
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            host = parts.hostname or ""
            is_host = host.encode("idna") and host.isprintable() and " " not in host
            if parts.scheme not in ("http", "https") or not is_host or parts.port == 0:
                raise ValueError
            self._prefix = quote(parts.path.rstrip("/"), safe="/%")
            #: For messages, so without a password.
            self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
            self._http = HttpClient(self.name, timeout_s, connections=threads, ca_file=ca_cert)
        except OSError as error:
            raise StartupError(f"--ca-cert {ca_cert}: {error.strerror}") from None
        except ValueError:
            raise StartupError("--url: expected http://HOST:PORT or https://HOST:PORT") from None

    def call(self, method: str, path: str, body: bytes = b"", headers: Mapping[str, str] = {}) -> HttpReply:
        try:
            reply = self._http.request(method, self._prefix + path, body, {**self._headers, **headers})
        except ssl.SSLCertVerificationError as error:
            raise StartupError(f"{self.name} is not trusted ({error.verify_message}); see --ca-cert") from None
        except OSError as error:
            raise NoAnswer(self.name, error.strerror or quoted(error)) from None
        if reply.status == 401:
            need = "refused the key, and needs another key" if self._headers else "needs a key"
            kind = self._key_kind
            raise StartupError(f"{self.name} {need}: give --{kind}-key or EDGE_{kind.upper()}_KEY")
        return reply

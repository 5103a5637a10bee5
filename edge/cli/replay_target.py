"""The server that captured requests are sent to again."""

import contextlib
import http.client
import ssl
import threading
import time
from collections.abc import Sequence
from urllib.parse import quote, urlsplit

import msgspec

from edge.errors import EdgeError, quoted
from edge.tensors import Tensor
from edge.wire.client import decode_response, encode_request
from edge.wire.framing import HEADER_LENGTH

# Longer than a model's default wait in the queue and its default run together.
_TIMEOUT_S = 200
_BUSY_DELAYS_S = (0.1, 0.5, 2.0)


class Unusable(Exception):
    """No request would fare better."""


class Refused(Exception):
    """This request got an error."""


class Target:
    """Each thread that calls `infer` has a connection of its own."""

    def __init__(self, url: str, api_key: str, ca_cert: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._host, self._port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
            if parts.scheme not in ("http", "https") or not self._host.encode("idna") or " " in self._host:
                raise ValueError
        except ValueError:
            raise Unusable("--url must look like http://host:8000 or https://host:8000") from None
        self._name = parts.netloc.rpartition("@")[2]
        self._prefix = quote(parts.path.rstrip("/"), safe="/%")
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        try:
            self._tls = ssl.create_default_context(cafile=ca_cert) if parts.scheme == "https" else None
        except OSError as error:
            raise Unusable(f"--ca-cert {ca_cert}: {error.strerror}") from None
        self._connections: dict[int, http.client.HTTPConnection] = {}

    def infer(self, model: str, version: str, inputs: Sequence[Tensor]) -> list[Tensor]:
        path = f"{self._prefix}/v2/models/{quote(model, safe='')}"
        path += f"/versions/{quote(version, safe='')}/infer" if version else "/infer"
        body, header_length = encode_request(inputs, binary=True)
        headers = self._headers | ({} if header_length is None else {HEADER_LENGTH: str(header_length)})
        reply, content = self._post(path, body, headers)
        for delay_s in _BUSY_DELAYS_S:
            if reply.status != 503:
                break
            time.sleep(delay_s)
            reply, content = self._post(path, body, headers)
        if reply.status == 401:
            raise Unusable(f"{self._name} needs {'another' if self._headers else 'a'} key: give it with --api-key")
        if reply.status != 200:
            raise Refused(f"{reply.status}: {_message(content)}")
        try:
            return decode_response(content, reply.getheader(HEADER_LENGTH))
        except EdgeError as error:
            raise Refused(f"the reply cannot be read: {error}") from None

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    def _post(self, path: str, body: bytes, headers: dict[str, str]) -> tuple[http.client.HTTPResponse, bytes]:
        connection = self._connection()
        was_open = connection.sock is not None
        try:
            if not was_open:
                connection.connect()
            # A server that refuses a body may answer and hang up before all of it is sent.
            with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
                connection.request("POST", path, body, headers)
            reply = connection.getresponse()
            return reply, reply.read()
        except ssl.SSLCertVerificationError as error:
            raise Unusable(f"{self._name} is not trusted ({error.verify_message}); see --ca-cert") from None
        except (OSError, http.client.HTTPException) as error:
            connection.close()
            if was_open and not isinstance(error, TimeoutError):
                return self._post(path, body, headers)
            reason = error.strerror if isinstance(error, OSError) and error.strerror else quoted(error)
            raise Unusable(f"no answer from {self._name}: {reason}; check --url and its scheme") from None

    def _connection(self) -> http.client.HTTPConnection:
        thread = threading.get_ident()
        if thread not in self._connections:
            self._connections[thread] = (
                http.client.HTTPSConnection(self._host, self._port, timeout=_TIMEOUT_S, context=self._tls)
                if self._tls
                else http.client.HTTPConnection(self._host, self._port, timeout=_TIMEOUT_S)
            )
        return self._connections[thread]


def _message(content: bytes) -> str:
    try:
        return str(msgspec.json.decode(content)["error"])[:300]
    except (ValueError, TypeError, KeyError, RecursionError):
        return quoted(content.decode(errors="replace"))

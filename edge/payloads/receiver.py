"""Posts payloads in ModelMesh's form: JSON around base64 protobuf."""

import base64
import contextlib
import http.client
import ssl
from urllib.parse import unquote_to_bytes, urlsplit

import msgspec

from edge import __version__
from edge.core.inference import InferRequest
from edge.payloads.messages import Call
from edge.wire.protobuf import request_message, response_message

_MAX_REPLY_BYTES = 64 * 1024
_SLICE_BYTES = 64 * 1024


def body_of(call: Call, kind: str) -> bytes:
    """The call's outputs must be those that the caller got. Contents are typed, because TrustyAI misreads raw ones."""
    data = b""
    if kind == "request":
        request = InferRequest(call.model, call.requested_version, call.inputs, call.request_id, call.requested_outputs)
        data = request_message(request).SerializeToString()
    elif call.status == "OK":
        data = response_message(call.model, call.version, call.request_id, call.outputs).SerializeToString()
    status = "" if kind == "request" else call.status
    return msgspec.json.encode(
        {
            "id": call.id,
            "modelid": call.model,
            "vModelId": None,
            "kind": kind,
            "data": data,
            "status": status,
            "metadata": call.headers,
        }
    )


class Receiver:
    """One kept-alive connection. It follows no redirect, so payloads go only where the operator said."""

    def __init__(self, url: str, timeout_s: float) -> None:
        parts = urlsplit(url)
        self._path = parts.path + (f"?{parts.query}" if parts.query else "")
        self._headers = {"Content-Type": "application/json", "User-Agent": f"edge/{__version__}"}
        if parts.username is not None:
            secret = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            self._headers["Authorization"] = f"Basic {base64.b64encode(secret).decode()}"
        host = parts.hostname or ""
        self._connection = (
            http.client.HTTPSConnection(
                host, parts.port or 443, timeout=timeout_s, context=ssl.create_default_context()
            )
            if parts.scheme == "https"
            else http.client.HTTPConnection(host, parts.port or 80, timeout=timeout_s)
        )

    def post(self, body: bytes) -> int:
        """The reply's status. Raises OSError if there is none."""
        was_open = self._connection.sock is not None
        try:
            return self._exchange(body)
        except (OSError, http.client.HTTPException) as error:
            self._connection.close()
            if was_open and isinstance(error, ConnectionError | ssl.SSLEOFError):
                return self.post(body)  # It had closed an idle connection.
            if isinstance(error, OSError):
                raise
            raise OSError(f"its reply is not HTTP ({type(error).__name__})") from None

    def _exchange(self, body: bytes) -> int:
        connection = self._connection
        if connection.sock is None:
            connection.connect()
        connection.putrequest("POST", self._path)
        for name, value in (*self._headers.items(), ("Content-Length", str(len(body)))):
            connection.putheader(name, value)
        # A receiver that refuses a body may answer and hang up before all of it is sent.
        with contextlib.suppress(ConnectionError, ssl.SSLEOFError):
            connection.endheaders()
            # In slices, because the timeout is for each send as a whole, and an uplink may be slow.
            for start in range(0, len(body), _SLICE_BYTES):
                connection.send(body[start : start + _SLICE_BYTES])
        with connection.getresponse() as reply:
            with contextlib.suppress(OSError, http.client.HTTPException):
                reply.read(_MAX_REPLY_BYTES)
            if not reply.isclosed() or reply.status >= 300:
                connection.close()
            return reply.status

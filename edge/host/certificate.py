"""The server's TLS certificate and its key, loaded for both transports."""

import math
import ssl
from contextlib import suppress
from datetime import UTC, datetime

from msgspec import Struct

from edge.core.errors import StartupError


class Certificate(Struct, frozen=True):
    http: ssl.SSLContext
    #: A context of its own, since only this port offers HTTP/2.
    grpc: ssl.SSLContext
    #: Of the chain's first certificate, in Unix time. Unbounded if its dates cannot be read.
    valid_from: float
    valid_until: float

    def why_invalid(self, now: float) -> str:
        if now < self.valid_from:
            return f"it is not valid until {as_date(self.valid_from)}"
        return f"it expired on {as_date(self.valid_until)}" if now > self.valid_until else ""


def load_certificate(chain_path: str, key_path: str) -> Certificate:
    """It reads the disk, and raises StartupError."""
    http, grpc = (ssl.create_default_context(ssl.Purpose.CLIENT_AUTH) for _ in range(2))
    grpc.set_alpn_protocols(["h2"])
    try:
        for context in (http, grpc):
            context.load_cert_chain(chain_path, key_path, password=b"")
    except OSError as error:
        raise StartupError(f"cannot use --tls-cert {chain_path} with --tls-key {key_path}: {_cause(error)}") from None
    valid_from, valid_until = -math.inf, math.inf
    with suppress(AttributeError, OSError, ValueError):
        # The standard library's only way to the dates of a certificate that no peer has sent.
        fields = ssl._ssl._test_decode_cert(chain_path)  # type: ignore[attr-defined]
        valid_from, valid_until = (ssl.cert_time_to_seconds(fields[name]) for name in ("notBefore", "notAfter"))
    return Certificate(http, grpc, valid_from, valid_until)


def as_date(unix_time: float) -> str:
    return (
        f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M} UTC"
        if math.isfinite(unix_time)
        else "an unknown date"
    )


def _cause(error: OSError) -> str:
    if not isinstance(error, ssl.SSLError):
        return error.strerror or str(error)
    if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
        return "the key is not that of the chain's first certificate"
    return (
        str(error) if error.reason else "one of them is not a whole PEM file of that kind, or the key has a passphrase"
    )

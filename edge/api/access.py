"""Who may infer and who may change models: one set of rules for HTTP, the express lane and gRPC."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from edge.errors import Forbidden, Unauthorized
from edge.inference import Headers


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Access:
    def __init__(self, api_key: str, admin_key: str) -> None:
        self.needs_key = bool(api_key)
        self._api_digests = [_digest(key.encode()) for key in (api_key, admin_key) if key]
        self._admin_digests = [_digest(admin_key.encode())] if admin_key else []

    def check_use(self, headers: Headers) -> None:
        """For inference and metadata. The admin key opens these too."""
        if self.needs_key and not _presents(headers, self._api_digests):
            raise Unauthorized("send the API key as `Authorization: Bearer KEY`")

    def check_change(self, headers: Headers) -> None:
        if self._admin_digests:
            if not _presents(headers, self._admin_digests):
                raise Unauthorized("changes need the admin key, as `Authorization: Bearer KEY`")
            return
        # With no admin key the server is on loopback, where the danger is a web page in the operator's browser.
        self.check_use(headers)
        host = headers.get(b"host", b"localhost").decode("latin-1")
        origin = headers.get(b"origin", b"").decode("latin-1")
        try:
            # A page whose own name was pointed at 127.0.0.1 has the right origin, but not a loopback host name.
            is_own = is_loopback(urlsplit(f"//{host}").hostname or "") and (
                not origin or urlsplit(origin).netloc == host
            )
        except ValueError:
            is_own = False
        if not is_own or headers.get(b"sec-fetch-site", b"none") not in (b"none", b"same-origin"):
            raise Forbidden("without --admin-key, changes must be addressed to localhost and not come from a web page")


def _digest(key: bytes) -> bytes:
    # Digests have one length, so the comparison does not even give away the key's.
    return hashlib.sha256(key).digest()


def _presents(headers: Headers, digests: list[bytes]) -> bool:
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    presented = _digest(key.strip())
    return sum(hmac.compare_digest(presented, digest) for digest in digests) > 0 and scheme.lower() == b"bearer"

"""Who may infer and who may change models: one set of rules for every transport."""

import ipaddress
import re
from collections.abc import Iterable
from urllib.parse import urlsplit

from edge.core.errors import Forbidden, Unauthorized, quoted
from edge.core.inference import Headers
from edge.host.keys import KeyKind, Keys

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9_.-]+?)\.?)(?::[0-9]*)?", re.ASCII | re.IGNORECASE)


def host_name(authority: str) -> str:
    """The name or address in `HOST[:PORT]`, in lower case; empty if the text is not of that form."""
    found = _AUTHORITY.fullmatch(authority)
    return (found[1] or found[2]).lower() if found else ""


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Access:
    """Checks a call's key, host name and origin. Each `check_*` method raises AccessDenied."""

    def __init__(self, keys: Keys, allowed_hosts: Iterable[str] = ()) -> None:
        self.needs_key = keys.has("api")
        self._keys = keys
        self._allowed_hosts = {each if each == "*" else host_name(each) for each in allowed_hosts}

    def may_use(self, headers: Headers) -> bool:
        return not self.needs_key or self._presents(headers, "api", "admin")

    def check_host(self, headers: Headers) -> bytes | None:
        """For a loopback port with no API key, which a web page can reach by pointing its own name at 127.0.0.1.

        Returns the Host if any call may name it, and None if this one passes only by its admin key.
        """
        host = headers.get(b"host", b"")
        name = host_name(host.decode("latin-1"))
        if not host or _cannot_be_rebound(name) or not self._allowed_hosts.isdisjoint((name, "*")):
            return host
        if self._presents(headers, "admin"):
            return None
        raise Forbidden(
            f"this server has no API key, so it does not answer to the host name {quoted(host.decode('latin-1'))}; "
            "if that is your proxy's, give it with --allowed-host"
        )

    def check_use(self, headers: Headers) -> None:
        """For inference and metadata. The admin key opens these too."""
        if not self.may_use(headers):
            raise Unauthorized("send the API key as `Authorization: Bearer KEY`")

    def check_change(self, headers: Headers) -> None:
        if self._keys.has("admin"):
            if not self._presents(headers, "admin"):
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

    def _presents(self, headers: Headers, *kinds: KeyKind) -> bool:
        return self._keys.accepts(headers.get(b"authorization", b""), *kinds)


def _cannot_be_rebound(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name.rpartition(".")[2] == "localhost"
    return True

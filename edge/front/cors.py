"""Lets web pages from the origins in `--cors-origin` call the inference routes, and no others."""

import re
from collections.abc import Iterable

from edge.core.call import Reply
from edge.core.inference import Headers
from edge.front.routing import Route

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::([0-9]{1,5}))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}
_HEADER_NAMES = re.compile(rb"[\w, \t.-]{1,4096}")
_VARY = b"vary: origin\r\n"
_PREFLIGHT_KEPT_S = 600


def canonical_origin(text: str) -> str:
    """The origin as a browser writes it, or `*`. Empty if the text is neither."""
    if found := _ORIGIN.fullmatch(text.strip().lower()):
        scheme, host, port = found.groups()
        return f"{scheme}://{host}" + ("" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}")
    return text if text == "*" else ""


class Cors:
    """The headers of cross-origin resource sharing. Cookies are never allowed, so a page sends the key itself."""

    def __init__(self, origins: Iterable[str]) -> None:
        self._lines = {
            origin: b"access-control-allow-origin: %b\r\naccess-control-expose-headers: *\r\n%b" % (origin, _VARY)
            for origin in (canonical_origin(each).encode() for each in origins)
        }

    def header_lines(self, route: Route, headers: Headers) -> bytes:
        """For any reply, errors included."""
        return (self._allowing(headers) or _VARY) if route.area == "inference" else b""

    def preflight(self, method: bytes, route: Route, headers: Headers) -> Reply | None:
        """The answer, if this is a browser asking whether an allowed page may call. It needs no key."""
        if method != b"OPTIONS" or route.area != "inference" or not self._allowing(headers):
            return None
        if b"access-control-request-method" not in headers:
            return None
        lines = b"access-control-allow-methods: %b\r\n" % b", ".join(route.methods)
        lines += b"access-control-max-age: %d\r\n" % _PREFLIGHT_KEPT_S
        # Client libraries add headers of their own, and `*` would not cover Authorization.
        if _HEADER_NAMES.fullmatch(names := headers.get(b"access-control-request-headers", b"")):
            lines += b"access-control-allow-headers: %b\r\n" % names
        if b"access-control-request-private-network" in headers:
            lines += b"access-control-allow-private-network: true\r\n"
        return Reply(200, lines, [])

    def _allowing(self, headers: Headers) -> bytes | None:
        return self._lines.get(headers.get(b"origin", b"")) or self._lines.get(b"*")

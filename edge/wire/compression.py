"""HTTP content codings: gzip and deflate, in both directions."""

import zlib
from collections.abc import Iterable

from edge.core.errors import BadRequest, TooLarge, UnsupportedEncoding, quoted

_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"x-gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_FASTEST_LEVEL = 1
# Each further gzip member copies the rest of the body, so a body of tiny ones would take quadratic time.
_MAX_GZIP_MEMBERS = 64


def inflate(body: bytes, content_encoding: bytes, limit_bytes: int) -> bytes:
    """Undoes a Content-Encoding. It never produces more than one byte past the limit."""
    coding = content_encoding.strip().lower()
    if coding in (b"", b"identity"):
        if len(body) > limit_bytes:
            raise _too_large(limit_bytes)
        return body
    if coding not in _WINDOW_BITS:
        raise UnsupportedEncoding(
            f"Content-Encoding {quoted(content_encoding.decode('latin-1'))} is not supported; use gzip or deflate"
        )
    name = coding.decode()
    window_bits = _WINDOW_BITS[coding]
    if coding == b"deflate" and not _has_zlib_header(body):
        window_bits = -zlib.MAX_WBITS  # Some clients send "deflate" without the wrapper that HTTP asks for.

    members = []
    room = limit_bytes
    for _ in range(1 if coding == b"deflate" else _MAX_GZIP_MEMBERS):
        stream = zlib.decompressobj(window_bits)
        try:
            members.append(stream.decompress(body, room + 1))
        except zlib.error as error:
            raise BadRequest(f"the body is not valid {name} data: {str(error).rpartition(': ')[2]}") from None
        room -= len(members[-1])
        if room < 0:
            raise _too_large(limit_bytes)
        if not stream.eof:
            raise BadRequest(f"the {name} body is truncated")
        body = stream.unused_data
        if not body:
            return b"".join(members)
    raise BadRequest(f"{len(body)} bytes are left over after the {name} data")


def choose_encoding(accept_encoding: bytes) -> bytes | None:
    """The coding that an Accept-Encoding value likes best, gzip on a tie; None for no compression."""
    weights = {}
    for item in accept_encoding.lower().split(b","):
        coding, _, parameter = item.partition(b";")
        name, _, value = parameter.partition(b"=")
        try:
            weights[coding.strip()] = float(value) if name.strip() == b"q" else 1.0
        except ValueError:
            weights[coding.strip()] = 0.0
    others = weights.get(b"*", 0.0)
    gzip, deflate = weights.get(b"gzip", others), weights.get(b"deflate", others)
    coding, weight = (b"deflate", deflate) if deflate > gzip else (b"gzip", gzip)
    return coding if weight > 0 and weight >= weights.get(b"identity", others) else None


def compress(chunks: Iterable[bytes | memoryview], encoding: bytes) -> bytes:
    """`encoding` is one that `choose_encoding` returned."""
    stream = zlib.compressobj(_FASTEST_LEVEL, wbits=_WINDOW_BITS[encoding])
    return b"".join([*map(stream.compress, chunks), stream.flush()])


def _has_zlib_header(body: bytes) -> bool:
    return len(body) >= 2 and body[0] & 0x0F == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0


def _too_large(limit_bytes: int) -> TooLarge:
    return TooLarge(f"the uncompressed body is over the limit of {limit_bytes} bytes (--http-max-input-size)")

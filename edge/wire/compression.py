"""HTTP content codings: gzip and deflate, in both directions."""

import io
import zlib
from collections.abc import Callable, Iterable, Iterator

from edge.core.errors import BadRequest, TooLarge, UnsupportedEncoding, quoted

_WINDOW_BITS = {b"gzip": 16 + zlib.MAX_WBITS, b"x-gzip": 16 + zlib.MAX_WBITS, b"deflate": zlib.MAX_WBITS}
_FASTEST_LEVEL = 1
# Each further gzip member copies a step of the body, so a body of tiny ones would take far too long.
_MAX_GZIP_MEMBERS = 64
_STEP_BYTES = 256 * 1024
# Deflate can do no better.
_MOST_RATIO = 1032


def inflate(
    body: bytes, content_encoding: bytes, limit_bytes: int, on_growth: Callable[[int], None] = lambda _: None
) -> bytes:
    """Undoes a Content-Encoding, up to the limit. `on_growth` is told the size so far at each step, and may raise."""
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

    inflated, rest = io.BytesIO(), memoryview(body)
    for _ in range(1 if coding == b"deflate" else _MAX_GZIP_MEMBERS):
        stream = zlib.decompressobj(window_bits)
        while not stream.eof:
            given = rest[:_STEP_BYTES]
            try:
                piece = stream.decompress(given, min(4 * _STEP_BYTES, limit_bytes + 1 - inflated.tell()))
            except zlib.error as error:
                raise BadRequest(f"the body is not valid {name} data: {str(error).rpartition(': ')[2]}") from None
            if not (given or piece or stream.eof):
                raise BadRequest(f"the {name} body is truncated")
            rest = rest[len(given) - len(stream.unused_data if stream.eof else stream.unconsumed_tail) :]
            if inflated.tell() + len(piece) > limit_bytes:
                raise _too_large(limit_bytes)
            on_growth(inflated.tell() + len(piece))
            inflated.write(piece)
        if not rest:
            return inflated.getvalue()
    raise BadRequest(f"{len(rest)} bytes are left over after the {name} data")


def announced_size(body: bytes, content_encoding: bytes, limit_bytes: int) -> int:
    """The size that a gzip body ends with, which may be a lie. 0 for any other, and for one that cannot be right."""
    if content_encoding.strip().lower() not in (b"gzip", b"x-gzip"):
        return 0
    size_bytes = int.from_bytes(body[-4:], "little")
    return size_bytes if size_bytes <= min(limit_bytes, _MOST_RATIO * len(body)) else 0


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


def compress(chunks: Iterable[bytes | memoryview], encoding: bytes) -> Iterator[bytes]:
    """A step at a time. `encoding` is one that `choose_encoding` returned."""
    stream = zlib.compressobj(_FASTEST_LEVEL, wbits=_WINDOW_BITS[encoding])
    for chunk in chunks:
        for start in range(0, len(chunk), _STEP_BYTES):
            yield stream.compress(memoryview(chunk)[start : start + _STEP_BYTES])
    yield stream.flush()


def _has_zlib_header(body: bytes) -> bool:
    return len(body) >= 2 and body[0] & 0x0F == zlib.DEFLATED and int.from_bytes(body[:2]) % 31 == 0


def _too_large(limit_bytes: int) -> TooLarge:
    return TooLarge(f"the uncompressed body is over the limit of {limit_bytes} bytes (--http-max-input-size)")

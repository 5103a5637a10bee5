"""Undoes a download's Content-Encoding as it arrives. Object stores send one whatever the client accepts."""

import itertools
import zlib
from collections.abc import Iterator

_INFLATED = ("gzip", "x-gzip", "deflate")
_REFUSED = ("br", "zstd", "compress")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_PIECE_BYTES = 1 << 20
# Enough compressed data to hold a tar archive's first header.
_START_BYTES = 4096
_TAR_MARK = slice(257, 262)


def decoded(chunks: Iterator[bytes], content_encoding: str) -> Iterator[bytes]:
    """Raises ValueError, also while it is iterated. A value that is no compression, like `aws-chunked`, is ignored."""
    for coding in reversed([each.strip() for each in content_encoding.lower().split(",")]):
        if coding in _REFUSED:
            raise ValueError(f"its Content-Encoding is {coding}; store it with gzip, or with none")
        if coding in _INFLATED:
            chunks = _inflated_unless_archive(chunks, coding)
    return chunks


def _inflated_unless_archive(chunks: Iterator[bytes], coding: str) -> Iterator[bytes]:
    """Some servers label a `.tar.gz` as gzip without compressing it again. That is the archive itself."""
    start = b""
    while len(start) < _START_BYTES and (chunk := next(chunks, None)) is not None:
        start += chunk
    whole = itertools.chain([start], chunks)
    is_tar = next(_inflated(iter([start]), coding), b"")[_TAR_MARK] == b"ustar"
    yield from whole if is_tar else _inflated(whole, coding)


def _inflated(chunks: Iterator[bytes], coding: str) -> Iterator[bytes]:
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        for chunk in chunks:
            while chunk:
                if stream.eof:
                    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
                yield stream.decompress(chunk, _PIECE_BYTES)
                chunk = stream.unused_data if stream.eof else stream.unconsumed_tail
    except zlib.error as error:
        raise ValueError(f"its {coding} data is damaged: {str(error).rpartition(': ')[2]}") from None
    if not stream.eof:
        raise ValueError(f"its {coding} data is cut short")

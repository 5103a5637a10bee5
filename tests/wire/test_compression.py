"""Content codings."""

import gzip
import tracemalloc
import zlib

import pytest

from edge.core.errors import BadRequest, TooLarge, UnsupportedEncoding
from edge.wire.compression import choose_encoding, compress, inflate

TEXT = b"0123456789" * 100
ENCODED = [
    (b"gzip", gzip.compress(TEXT, mtime=0)),
    (b" GZip ", gzip.compress(TEXT[:10], mtime=0) + gzip.compress(TEXT[10:], mtime=0)),
    (b"deflate", zlib.compress(TEXT)),
    (b"deflate", zlib.compress(TEXT, wbits=-15)),
]


@pytest.mark.parametrize(("coding", "body"), [*ENCODED, (b"identity", TEXT), (b"", TEXT)], ids=range(6))
def test_a_body_inflates_up_to_the_limit_and_no_further(coding, body):
    assert inflate(body, coding, len(TEXT)) == TEXT
    with pytest.raises(TooLarge, match="--http-max-input-size"):
        inflate(body, coding, len(TEXT) - 1)


@pytest.mark.parametrize(("coding", "body"), ENCODED, ids=range(4))
def test_a_damaged_body_is_a_bad_request(coding, body):
    for damaged in (b"", body[:5], body[:-1], body + b"junk", b"\xff" * 20):
        with pytest.raises(BadRequest):
            inflate(damaged, coding, 10_000)


def test_a_bomb_is_stopped_while_it_inflates():
    bomb = b"".join(compress([bytes(2**20)] * 32, b"gzip"))
    tracemalloc.start()
    try:
        with pytest.raises(TooLarge):
            inflate(bomb, b"gzip", 2**16)
        assert tracemalloc.get_traced_memory()[1] < 2**23
    finally:
        tracemalloc.stop()


def test_endless_empty_gzip_members_are_refused():
    with pytest.raises(BadRequest, match="left over"):
        inflate(gzip.compress(b"") * 10_000, b"gzip", 100)


@pytest.mark.parametrize("coding", [b"br", b"gzip, gzip", b"\xff"])
def test_other_codings_are_unsupported(coding):
    with pytest.raises(UnsupportedEncoding, match="use gzip or deflate"):
        inflate(TEXT, coding, 10_000)


@pytest.mark.parametrize(
    ("header", "coding"),
    [
        (b"", None),
        (b"br, identity", None),
        (b"deflate, GZIP", b"gzip"),
        (b"deflate", b"deflate"),
        (b"gzip;q=0", None),
        (b"gzip; q=0.5, deflate ;q=0.8", b"deflate"),
        (b"gzip;q=0.5, identity", None),
        (b"*", b"gzip"),
        (b"*, gzip;q=0", b"deflate"),
        (b"gzip, *;q=0", b"gzip"),
        (b"gzip;q=x, deflate;q=nan", None),
    ],
)
def test_the_callers_preference_is_honoured(header, coding):
    assert choose_encoding(header) == coding


@pytest.mark.parametrize(("coding", "decompress"), [(b"gzip", gzip.decompress), (b"deflate", zlib.decompress)])
def test_chunks_compress_to_one_stream(coding, decompress):
    assert decompress(b"".join(compress([TEXT, memoryview(TEXT)], coding))) == TEXT * 2

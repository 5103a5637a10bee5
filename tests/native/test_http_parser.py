"""The HTTP/1.1 parser, by example and against httptools."""

import random

import pytest

from edge._native.http_parser import Parser
from edge.core.errors import BadRequest, HeadersTooLarge
from edge.core.inference import MADE_UP_ID
from tests.support.http_parsers import CHUNKED, GET, POST, Reference, parse

# The reader judges these, after the parser. A chunk's extension is ignored.
JUDGED_LATER = ("method", "url", "encoding", "close", "exten")
TOKENS = [b"\r\n", b"\r", b"\n", b" ", b"\t", b":", b";", b'"', b"\0", b"\x7f", b"\xff", b"0", b"f", b"-", b"+", b","]
TOKENS += [b"Content-Length: 2\r\n", b"Transfer-Encoding: chunked\r\n", b"9" * 20]


def test_requests_are_read_alike_wherever_their_bytes_are_cut():
    headers = {b"host": b"box", b"x-tag": b"one, two", b"content-length": b"005", b"empty": b""}
    expected = [
        (b"POST", b"/a?b=c", headers, b"hello"),
        (b"PUT", b"/", {b"transfer-encoding": b"chunked"}, b"hello\r\nworld"),
        (b"GET", b"/v2", {b"connection": b"keep-alive"}, b""),
    ]
    data = POST + CHUNKED + GET
    for cut in range(len(data)):
        assert parse(data[:cut], data[cut:]) == (expected, None)
    assert parse(*(bytes([byte]) for byte in data)) == (expected, None)


@pytest.mark.parametrize(
    "data",
    [
        b"\x16\x03\x01",
        b"GET /\r\n",
        b"GET  HTTP/1.1\r\n",
        b"GET /a b HTTP/1.1\r\n",
        b"PRI * HTTP/2.0\r\n",
        b"GET / HTTP/1.1\n",
        *(
            b"POST / HTTP/1.1\r\n%b\r\n\r\n" % lines
            for lines in (
                b"Name : value",
                b": value",
                b"A: b\r\n folded",
                b"A: b\rC: d",
                b"A: \0",
                b"Content-Length: 1\r\nContent-Length: 1",
                b"Content-Length: 1, 1",
                b"Content-Length: +1",
                b"Content-Length:",
                b"Content-Length: 18446744073709551617",
                b"Content-Length: 0\r\nTransfer-Encoding: chunked",
                *(
                    b"Transfer-Encoding: chunked\r\n\r\n%b" % chunks
                    for chunks in (b"0x1", b"-1", b"1 ", b";", b"1" + b"0" * 16, b"1\r\nab", b"0\r\nContent-Length: 1")
                ),
            )
        ),
    ],
)
def test_what_two_servers_could_read_differently_is_refused(data):
    requests, error = parse(data)
    assert (requests, type(error)) == ([], BadRequest)


@pytest.mark.parametrize("start", [b"GET /", b"GET / HTTP/1.1\r\n", CHUNKED[: CHUNKED.index(b"Z:1")]])
@pytest.mark.parametrize("filler", [b"a", b"A:b\r\n"])
def test_no_head_or_trailer_grows_past_the_limit(start, filler):
    requests, error = parse(start, *[filler * 1000] * 70)
    assert requests == []
    assert type(error) is (BadRequest if (start, filler) == (b"GET /", b"A:b\r\n") else HeadersTooLarge)


def test_a_made_up_id_replaces_the_callers():
    parser = Parser()
    data = bytearray(b"GET / HTTP/1.1\r\nX-Request-Id: a b\r\n\r\n")
    parser.feed(data, len(data))
    headers = parser.next()
    assert (headers.get(b"x-request-id"), MADE_UP_ID in headers) == (b"a b", False)
    headers.made_up_id = b"ours"
    assert (headers.get(b"x-request-id"), MADE_UP_ID in headers) == (b"ours", True)
    assert dict(headers.items()) == {b"x-request-id": b"ours", MADE_UP_ID: b""}


def test_httptools_reads_damaged_requests_in_the_same_way_or_refuses_them_too():
    randomness, agreed = random.Random(1), 0
    for _ in range(20_000):
        data = bytearray(randomness.choice([POST + GET, CHUNKED + POST, POST + CHUNKED]))
        for _ in range(randomness.randint(1, 3)):
            at = randomness.randrange(len(data))
            data[at : at + randomness.randint(0, 2)] = randomness.choice([b"", *TOKENS])
        cut = randomness.randrange(len(data))
        ours, reference = parse(bytes(data[:cut]), bytes(data[cut:]))[0], Reference(bytes(data))
        shared = min(len(ours), len(reference.requests))
        assert ours[:shared] == reference.requests[:shared], data
        if len(ours) > shared:
            assert any(word in str(reference.error).lower() for word in JUDGED_LATER), data
        agreed += shared
    assert agreed > 5000

"""Fuzzes the HTTP/1.1 parser: where the bytes are cut must not matter, and httptools must read them alike."""

from harness import fuzz

from tests.support.http_parsers import CHUNKED, GET, POST, Reference, parse


def target(data):
    cut = data[0] * len(data) // 256 if data else 0
    whole, error = parse(data[1:])
    in_pieces, other_error = parse(data[1 : cut + 1], data[cut + 1 :])
    assert (whole, type(error)) == (in_pieces, type(other_error))
    theirs = Reference(data[1:]).requests
    assert whole[: len(theirs)] == theirs[: len(whole)] or b"upgrade" in data.lower() or b"CONNECT" in data


if __name__ == "__main__":
    fuzz(target, [b"\x80" + each for each in (POST + GET, CHUNKED + POST)])

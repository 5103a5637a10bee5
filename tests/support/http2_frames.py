"""HTTP/2 frames, written and read by hand, for callers that no client library would be."""

from bench.hpack import LIBRARY as LIBRARY
from bench.hpack import HeaderReader as HeaderReader

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
END_STREAM = ACK = 1
END_HEADERS = 4


def frame(kind, flags, stream, payload=b""):
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def message(data, flags=0):
    return bytes([flags]) + len(data).to_bytes(4) + data


def header_block(path, more=None):
    """Nothing is indexed or compressed."""
    headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    headers |= {"content-type": "application/grpc", "te": "trailers", **(more or {})}
    return b"".join(b"\0" + _literal(name) + _literal(value) for name, value in headers.items())


def _literal(text):
    length, rest = bytearray([min(len(text), 127)]), len(text) - 127
    while rest >= 0:
        length.append(rest % 128 + (128 if rest >= 128 else 0))
        rest = rest // 128 or -1
    return bytes(length) + text.encode()


def split_frames(data):
    """Yields each frame's kind, flags, stream and payload."""
    at = 0
    while at < len(data):
        end = at + 9 + int.from_bytes(data[at : at + 3])
        assert end <= len(data)
        yield data[at + 3], data[at + 4], int.from_bytes(data[at + 5 : at + 9]), data[at + 9 : end]
        at = end

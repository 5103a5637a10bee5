"""HTTP/2 frames, written and read by hand, for callers that no client library would be."""

import ctypes

PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
DATA, HEADERS, RESET, SETTINGS, PING, GOAWAY, WINDOW_UPDATE, CONTINUATION = 0, 1, 3, 4, 6, 7, 8, 9
END_STREAM = ACK = 1
END_HEADERS = 4
LIBRARY = "libnghttp2.so.14"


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


class _Header(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_void_p),
        ("value", ctypes.c_void_p),
        ("name_bytes", ctypes.c_size_t),
        ("value_bytes", ctypes.c_size_t),
        ("flags", ctypes.c_uint8),
    )


class HeaderReader:
    """Decodes one connection's header blocks, which must all be given to it in order."""

    def __init__(self):
        self._library, self._inflater = ctypes.CDLL(LIBRARY), ctypes.c_void_p()
        self._library.nghttp2_hd_inflate_new(ctypes.byref(self._inflater))

    def read(self, block):
        headers, header, flags = {}, _Header(), ctypes.c_int()
        while not flags.value & 1:
            used = self._library.nghttp2_hd_inflate_hd2(
                self._inflater, ctypes.byref(header), ctypes.byref(flags), block, ctypes.c_size_t(len(block)), 1
            )
            assert used >= 0
            block = block[used:]
            if flags.value & 2:
                name = ctypes.string_at(header.name, header.name_bytes)
                headers[name] = ctypes.string_at(header.value, header.value_bytes)
        self._library.nghttp2_hd_inflate_end_headers(self._inflater)
        return headers

"""Reads HTTP/2 headers with libnghttp2, for callers that handle their own frames."""

import ctypes

LIBRARY = "libnghttp2.so.14"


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

    _FINAL, _EMITTED = 1, 2

    def __init__(self) -> None:
        self._library, self._inflater = ctypes.CDLL(LIBRARY), ctypes.c_void_p()
        self._library.nghttp2_hd_inflate_new(ctypes.byref(self._inflater))

    def read(self, block: bytes) -> dict[bytes, bytes]:
        headers, header, flags = {}, _Header(), ctypes.c_int()
        while not flags.value & self._FINAL:
            used_bytes = self._library.nghttp2_hd_inflate_hd2(
                self._inflater, ctypes.byref(header), ctypes.byref(flags), block, ctypes.c_size_t(len(block)), 1
            )
            if used_bytes < 0:
                raise ConnectionError("the server's headers cannot be decoded")
            if flags.value & self._EMITTED:
                name = ctypes.string_at(header.name, header.name_bytes)
                headers[name] = ctypes.string_at(header.value, header.value_bytes)
            block = block[used_bytes:]
        self._library.nghttp2_hd_inflate_end_headers(self._inflater)
        return headers

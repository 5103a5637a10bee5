"""The small steps of HTTP/1.1 that are too slow in Python: a reply's text, request ids, and a body's block."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport uint64_t
from libc.string cimport memcpy, strlen

from edge.core.call cimport Reply

import os

cdef enum:
    # All of a head but the lines that are given.
    OWN_TEXT_BYTES = 160

cdef const char *VERSION_HEADER = "edge-model-version: "


cdef extern from "<charconv>" namespace "std":
    cppclass to_chars_result:
        char *ptr

    to_chars_result to_chars(char *start, char *end, uint64_t number)


def server_timing(double queue_s, double run_s, /):
    """The whole header line."""
    cdef char text[OWN_TEXT_BYTES]
    return text[:put_server_timing(text, queue_s, run_s) - text]


def write_reply(bytes status_line not None, bytes lines not None, bytes request_id not None, Reply reply not None,
                bint with_body, /):
    """A reply's head, with these further header lines, and its body too if that is wanted. Pieces have no length."""
    cdef Py_ssize_t body_bytes = reply.size_bytes()
    cdef char own[OWN_TEXT_BYTES]
    cdef char *end = put_server_timing(own, reply.queue_s, reply.run_s) if reply.run_s >= 0 else own
    if reply.pieces is None:
        end = put(put_number(put(end, "content-length: "), body_bytes), "\r\n")
    end = put(end, "x-request-id: ")
    cdef Py_ssize_t size = len(status_line) + len(reply.header_lines) + len(lines) + end - own + len(request_id) + 4
    cdef Py_ssize_t version_bytes
    cdef const char *version = PyUnicode_AsUTF8AndSize(reply.version, &version_bytes)
    if version_bytes:
        size += strlen(VERSION_HEADER) + version_bytes + 2
    text = PyBytes_FromStringAndSize(NULL, size + body_bytes * with_body)
    cdef char *at = put_bytes(put_bytes(put_bytes(PyBytes_AS_STRING(text), status_line), reply.header_lines), lines)
    if version_bytes:
        at = put(at, VERSION_HEADER)
        memcpy(at, version, version_bytes)
        at = put(at + version_bytes, "\r\n")
    memcpy(at, own, end - own)
    at = put(put_bytes(at + (end - own), request_id), "\r\n\r\n")
    for chunk in reply.chunks if with_body else ():
        at = put_bytes(at, chunk if type(chunk) is bytes else bytes(chunk)[:len(chunk)])
    return text


cdef inline char *put(char *at, const char *text) noexcept:
    memcpy(at, text, strlen(text))
    return at + strlen(text)


cdef inline char *put_bytes(char *at, bytes text) noexcept:
    memcpy(at, PyBytes_AS_STRING(text), PyBytes_GET_SIZE(text))
    return at + PyBytes_GET_SIZE(text)


cdef inline char *put_number(char *at, uint64_t number) noexcept:
    return to_chars(at, at + 20, number).ptr


cdef char *put_milliseconds(char *at, double seconds) noexcept:
    cdef uint64_t microseconds = <uint64_t>(min(seconds, 1e9) * 1e6 + 0.5) if seconds > 0 else 0
    # The thousand gives the three decimals their leading zeros, and its own digit becomes the point.
    at = put_number(put_number(at, microseconds // 1000), 1000 + microseconds % 1000)
    at[-4] = c"."
    return at


cdef char *put_server_timing(char *at, double queue_s, double run_s) noexcept:
    at = put_milliseconds(put(at, "server-timing: queue;dur="), queue_s)
    return put(put_milliseconds(put(at, ", run;dur="), run_s), "\r\n")


@cython.final
cdef class RequestIds:
    """Makes up ids: one random prefix for the process, and a count."""

    cdef char text[40]
    cdef char *count_at
    cdef uint64_t count

    def __cinit__(self):
        self.count_at = put_bytes(self.text, os.urandom(6).hex().encode() + b"-")

    def next(self):
        self.count += 1
        return self.text[:put_number(self.count_at, self.count) - self.text]


@cython.final
cdef class Unfilled:
    """A `bytes` that has no content yet, and a writable view of it. Only writing to it touches its pages."""

    cdef readonly bytes content

    def __cinit__(self, Py_ssize_t size_bytes):
        self.content = PyBytes_FromStringAndSize(NULL, size_bytes)

    def view(self):
        return memoryview(self)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, PyBytes_AS_STRING(self.content), PyBytes_GET_SIZE(self.content), 0, flags)

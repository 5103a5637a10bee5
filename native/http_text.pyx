"""The bits of HTTP text that every request needs, and that Python's `%` and string methods make too slowly."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_FillInfo, PyBuffer_Release, PyObject_GetBuffer
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport uint64_t
from libcpp.string cimport string

from edge.core.call cimport Reply


cdef extern from "http_text.h" namespace "http_text":
    void add_number(string &text, uint64_t number) except +
    void add_server_timing(string &text, double queue_s, double run_s) except +
    void end_head(string &text, size_t body_bytes, const char *request_id) except +


cdef inline bytes as_bytes(const string &text):
    return PyBytes_FromStringAndSize(text.data(), text.size())


cdef inline int add(string &text, bytes part) except -1:
    text.append(PyBytes_AS_STRING(part), PyBytes_GET_SIZE(part))
    return 0


def server_timing(double queue_s, double run_s, /):
    """The whole header line."""
    cdef string text
    add_server_timing(text, queue_s, run_s)
    return as_bytes(text)


def write_reply(bytes status_line not None, bytes lines not None, bytes request_id not None, Reply reply not None,
                bint with_body, /):
    """A reply's head, with these further header lines, and its body too if that is wanted."""
    cdef Py_buffer view
    cdef Py_ssize_t body_bytes = reply.size_bytes()
    cdef string text
    text.reserve(384 + body_bytes * with_body)
    add(text, status_line)
    add(text, reply.header_lines)
    add(text, lines)
    if reply.run_s >= 0:
        add_server_timing(text, reply.queue_s, reply.run_s)
    end_head(text, body_bytes, request_id)
    if with_body:
        for chunk in reply.chunks:
            PyObject_GetBuffer(chunk, &view, PyBUF_SIMPLE)
            try:
                text.append(<const char *>view.buf, view.len)
            finally:
                PyBuffer_Release(&view)
    return as_bytes(text)


def add_header(dict headers not None, bytes name not None, bytes value not None, /):
    """Stores a request header under its lower-case name. Repeats are joined with commas."""
    cdef Py_ssize_t index, size = PyBytes_GET_SIZE(name)
    cdef bytes key = PyBytes_FromStringAndSize(NULL, size)
    cdef char *given = PyBytes_AS_STRING(name)
    cdef char *lower = PyBytes_AS_STRING(key)
    for index in range(size):
        lower[index] = given[index] | 0x20 if c"A" <= given[index] <= c"Z" else given[index]
    size = PyBytes_GET_SIZE(value)
    if size and PyBytes_AS_STRING(value)[size - 1] in b" \t":
        value = value.rstrip(b" \t")
    size = len(headers)
    earlier = headers.setdefault(key, value)
    if len(headers) == size:
        headers[key] = earlier + b", " + value


@cython.final
cdef class RequestIds:
    cdef string text
    cdef size_t prefix_bytes
    cdef uint64_t count

    def __init__(self, bytes prefix not None):
        self.text = prefix
        self.prefix_bytes = len(prefix)

    def next(self):
        self.count += 1
        self.text.resize(self.prefix_bytes)
        add_number(self.text, self.count)
        return as_bytes(self.text)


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

"""The bits of HTTP text that every request needs, and that Python's `%` and string methods make too slowly."""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport uint64_t
from libcpp.string cimport string, to_string


cdef inline bytes as_bytes(const string &text):
    return PyBytes_FromStringAndSize(text.data(), text.size())


cdef inline int add(string &text, bytes part) except -1:
    text.append(PyBytes_AS_STRING(part), PyBytes_GET_SIZE(part))
    return 0


cdef int add_milliseconds(string &text, double seconds) except -1:
    cdef uint64_t microseconds = <uint64_t>(min(seconds, 1e9) * 1e6 + 0.5) if seconds > 0 else 0
    text.append(to_string(microseconds // 1000)).append(b".").append(to_string(1000 + microseconds % 1000), 1, 3)
    return 0


def server_timing(double queue_s, double run_s, /):
    """The whole header line."""
    cdef string text
    text.reserve(96)
    text.append(b"server-timing: queue;dur=")
    add_milliseconds(text, queue_s)
    text.append(b", run;dur=")
    add_milliseconds(text, run_s)
    text.append(b"\r\n")
    return as_bytes(text)


def reply_head(bytes status_line not None, bytes date_line not None, bytes lines not None,
               bytes request_id not None, size_t body_bytes, /):
    """Everything before a reply's body. Each line given ends in CRLF."""
    cdef string text
    text.reserve(384)
    add(text, status_line)
    add(text, date_line)
    add(text, lines)
    text.append(b"content-length: ").append(to_string(body_bytes)).append(b"\r\nx-request-id: ")
    add(text, request_id)
    text.append(b"\r\n\r\n")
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
    cdef string prefix
    cdef uint64_t count

    def __init__(self, bytes prefix not None):
        self.prefix = prefix

    def next(self):
        self.count += 1
        return as_bytes(self.prefix + to_string(self.count))

# Appends fields in protobuf's wire format. One that is empty is left out.

from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport uint64_t
from libcpp.string cimport string


cdef inline int add_varint(string &text, uint64_t value) except -1:
    while value >= 128:
        text.push_back(<char>(value | 128))
        value >>= 7
    text.push_back(<char>value)
    return 0


cdef inline int add_field(string &text, char tag, const char *data, size_t size) except -1:
    if size:
        text.push_back(tag)
        add_varint(text, size)
        text.append(data, size)
    return 0


cdef inline int add_text(string &text, char tag, str value) except -1:
    cdef Py_ssize_t size
    cdef const char *data = PyUnicode_AsUTF8AndSize(value, &size)
    return add_field(text, tag, data, size)

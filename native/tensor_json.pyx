"""Tensor data to and from JSON, and the checks on binary data that are too slow in Python.

Bad input raises ValueError, with a message fit for the caller. Nothing here keeps state, and large data is handled with
the GIL released.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "tensor_json.h" namespace "tensor_json":
    enum Datatype:
        BYTES

    const char **DATATYPE_NAMES
    const size_t *ITEM_BYTES

    cppclass Shape:
        int rank
        int64_t *dims
        void add(int64_t dim) except +
        size_t elements() except +

    cppclass Target:
        Datatype datatype
        Shape shape
        bint null_is_nan

    cppclass Cursor:
        pass

    cppclass Child:
        bint has_key
        string key
        size_t start, end

    cppclass Buffer:
        int hold(object owner) except -1

    void scan_body(const Buffer &body, string &envelope) except +
    Cursor span_of(const Buffer &body, size_t start, size_t end) except +
    size_t parse_span(Cursor span, const Target &target, char *memory, size_t room) except +
    size_t infer_span(Cursor span, Shape &shape) except +
    void list_span(Cursor span, size_t limit, vector[Child] &children) except +
    bytes write_array(const Buffer &data, Datatype datatype, const Shape *nested) except +
    void check_values(const Buffer &data, Datatype datatype, size_t elements) except +
    void check_all_utf8(const Buffer &data) except +


cdef dict DATATYPES = {DATATYPE_NAMES[code].decode(): code for code in range(<int>BYTES + 1)}


cdef inline Datatype datatype_code(str name) except *:
    return <Datatype><int>DATATYPES[name]


cdef int read_shape(tuple dims, Shape &shape) except -1:
    cdef int overflowed
    for dim in dims:
        shape.add(PyLong_AsLongLongAndOverflow(dim, &overflowed))
        if overflowed:
            raise ValueError("the shape has an axis that does not fit in 64 bits")
    return 0


def scan(body, /):
    """The body's envelope: valid JSON in which each tensor's `data` is replaced by a span for `parse`.

    Raises OverflowError if the envelope would be over 1 MiB.
    """
    cdef Buffer text
    cdef string envelope
    text.hold(body)
    scan_body(text, envelope)
    return PyBytes_FromStringAndSize(envelope.data(), envelope.size())


cdef bytes parse_values(Cursor span, Target &target, size_t values):
    cdef size_t size = values * ITEM_BYTES[<int>target.datatype]
    if values != target.shape.elements() or target.datatype == BYTES:
        # A pass that stores nothing: it finds out exactly what is wrong, or measures the strings.
        size = parse_span(span, target, NULL, 0)
    data = PyBytes_FromStringAndSize(NULL, size)
    parse_span(span, target, PyBytes_AS_STRING(data), size)
    return data


def parse(body, list span not None, str datatype, tuple dims not None, /):
    """The bytes of the tensor whose JSON, flat or nested, lies at a span that `scan` gave for `body`."""
    cdef Buffer text
    cdef Target target
    cdef size_t start, end, values
    text.hold(body)
    start, end, values = span
    target.datatype = datatype_code(datatype)
    read_shape(dims, target.shape)
    return parse_values(span_of(text, start, end), target, values)


def parse_inferred(body, size_t start, size_t end, str datatype, bint null_is_nan=False):
    """The shape that the nesting of `body[start:end]` gives, and the tensor's bytes."""
    cdef Buffer text
    cdef Target target
    text.hold(body)
    cdef Cursor span = span_of(text, start, end)
    target.datatype = datatype_code(datatype)
    target.null_is_nan = null_is_nan
    data = parse_values(span, target, infer_span(span, target.shape))
    return tuple([target.shape.dims[axis] for axis in range(target.shape.rank)]), data


def children(body, size_t start, size_t end, size_t limit):
    """The key (None in an array), start and end of each item of the container at `body[start:end]`."""
    cdef Buffer text
    cdef vector[Child] found
    text.hold(body)
    list_span(span_of(text, start, end), limit, found)
    return [(child.key.decode() if child.has_key else None, child.start, child.end) for child in found]


def write(data, str datatype, /):
    """A tensor's bytes as a flat JSON array. BYTES elements must be UTF-8."""
    cdef Buffer values
    values.hold(data)
    return write_array(values, datatype_code(datatype), NULL)


def write_nested(data, str datatype, tuple dims not None, /):
    """As `write`, but nested as the shape is. A scalar is a bare value."""
    cdef Buffer values
    cdef Shape shape
    values.hold(data)
    read_shape(dims, shape)
    return write_array(values, datatype_code(datatype), &shape)


def count_elements(tuple dims not None, /):
    """The number of elements in a shape, if a tensor may have that shape."""
    cdef Shape shape
    read_shape(dims, shape)
    return shape.elements()


def check_binary(data, str datatype, size_t elements, /):
    """Checks that BYTES data is exactly `elements` strings, and that each BOOL is 0 or 1."""
    cdef Buffer values
    values.hold(data)
    check_values(values, datatype_code(datatype), elements)


def check_text(data, /):
    """Checks that every element of BYTES data is UTF-8."""
    cdef Buffer values
    values.hold(data)
    check_all_utf8(values)

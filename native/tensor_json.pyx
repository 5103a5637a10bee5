"""Tensor data to and from JSON, and the checks on tensors that are too slow in Python.

Bad input raises ValueError, with a message fit for the caller. Nothing here keeps state, and large data is handled with
the GIL released.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcpy
from libcpp.string_view cimport string_view

from edge.core.slots cimport Tensor, TensorSpec

from edge.core.errors import BadRequest, quoted


cdef extern from "tensor_json.h" namespace "tensor_json":
    enum Datatype:
        FP32, BYTES

    const char **DATATYPE_NAMES
    const size_t *ITEM_BYTES

    cppclass Shape:
        void add(int64_t dim) except +
        size_t elements() except +

    cppclass Buffer:
        int hold(object owner) except -1
        size_t size()
        string_view text()

    cppclass Writer:
        int open(size_t room) except -1
        bytes close()
        void word(const char *text)
        void number(int64_t value)
        void text(const char *utf8, size_t size)
        void values(const Buffer &data, Datatype datatype) except +

    bytes scan_body(const Buffer &body) except +
    size_t parse_span(const Buffer &body, size_t start, size_t end, Datatype, const Shape &, char *, size_t) except +
    size_t json_size_bound(Datatype datatype, size_t size)
    void check_values(const Buffer &data, Datatype datatype, size_t elements) except +
    void check_all_utf8(const Buffer &data) except +


cdef extern from "tensor_json.h" namespace "tensor_json" nogil:
    size_t count_byte(const char *start, size_t size, char wanted)


cdef dict DATATYPES = {DATATYPE_NAMES[code].decode(): code for code in range(<int>BYTES + 1)}
# The commonest name needs no lookup where it is interned, as it is in every schema and signature.
cdef str FP32_NAME = "FP32"


cdef inline Datatype datatype_code(str name) except *:
    return FP32 if name is FP32_NAME else <Datatype><int>DATATYPES[name]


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
    text.hold(body)
    return scan_body(text)


def parse(body, list span not None, str datatype, tuple dims not None, /):
    """The bytes of the tensor whose JSON lies at `span` of `body`."""
    cdef Buffer text
    cdef Shape shape
    cdef Datatype code = datatype_code(datatype)
    cdef size_t start, end, values, elements, size
    text.hold(body)
    start, end, values = span
    read_shape(dims, shape)
    elements = shape.elements()
    if code == BYTES or values != elements:
        # A pass that stores nothing: it measures strings, or finds out exactly what is wrong.
        size = parse_span(text, start, end, code, shape, NULL, 0)
    else:
        size = elements * ITEM_BYTES[<int>code]
    data = PyBytes_FromStringAndSize(NULL, size)
    parse_span(text, start, end, code, shape, PyBytes_AS_STRING(data), size)
    return data


def write(data, str datatype, /):
    """A tensor's bytes as a flat JSON array. BYTES elements must be UTF-8."""
    cdef Buffer values
    cdef Writer writer
    values.hold(data)
    writer.open(json_size_bound(datatype_code(datatype), values.size()))
    writer.values(values, datatype_code(datatype))
    return writer.close()


def count_commas(text, /):
    """JSON has at most one value more."""
    cdef Buffer held
    held.hold(text)
    cdef const char *start = held.text().data()
    cdef size_t size = held.size(), commas
    with nogil:
        commas = count_byte(start, size, c",")
    return commas


def strings_end(data, size_t most_elements, size_t most_bytes, /):
    """Where the first elements of BYTES data end: as many as there are within both bounds."""
    cdef Buffer values
    cdef uint32_t length
    values.hold(data)
    cdef size_t end = 0, limit = min(values.size(), most_bytes)
    while most_elements and limit - end >= 4:
        memcpy(&length, values.text().data() + end, 4)
        if length > limit - end - 4:
            break
        end += 4 + <size_t>length
        most_elements -= 1
    return end


def write_response(str model not None, str version not None, str id not None, list tensors not None,
                   are_binary not None, /):
    """The JSON of an InferenceResponse, in which a binary tensor has only its size. Raises BadRequest.

    `are_binary` has a flag for each tensor, or is empty if none is binary. A flag of None leaves the data out.
    """
    cdef Buffer values
    cdef Writer writer
    cdef Py_ssize_t index
    # A character takes at most six bytes, and an axis 21.
    cdef size_t room = 64 + 6 * (len(model) + len(version) + len(id))
    cdef Tensor tensor
    cdef tuple shape
    cdef bint has_flags = len(are_binary)
    for index, tensor in enumerate(tensors):
        room += 112 + 6 * len(tensor.name) + 21 * len(tensor.shape)
        values.hold(tensor.data)
        if not (has_flags and are_binary[index] is True):
            room += json_size_bound(datatype_code(tensor.datatype), values.size())
    writer.open(room)
    write_field(writer, '{"model_name":', model)
    write_field(writer, ',"model_version":', version)
    writer.word(',"outputs":[')
    for index, tensor in enumerate(tensors):
        name, datatype, shape, data = tensor.name, tensor.datatype, tensor.shape, tensor.data
        write_field(writer, ',{"name":' if index else '{"name":', name)
        write_field(writer, ',"datatype":', datatype)
        writer.word(',"shape":[')
        for axis in range(len(shape)):
            writer.word("," if axis else "")
            writer.number(shape[axis])
        values.hold(data)
        if has_flags and are_binary[index] is True:
            writer.word('],"parameters":{"binary_data_size":')
            writer.number(values.size())
            writer.word("}}")
            continue
        if has_flags and are_binary[index] is None:
            writer.word("]}")
            continue
        writer.word('],"data":')
        try:
            writer.values(values, datatype_code(datatype))
        except ValueError as error:
            raise BadRequest(
                f"tensor {quoted(name)} cannot be written as JSON: {error}; "
                "ask for it as binary, with the parameter 'binary_data'"
            ) from None
        writer.word("}")
    writer.word("]")
    if id:
        write_field(writer, ',"id":', id)
    writer.word("}")
    return writer.close()


cdef int write_field(Writer &writer, const char *key, str value) except -1:
    cdef Py_ssize_t size
    cdef const char *utf8 = PyUnicode_AsUTF8AndSize(value, &size)
    writer.word(key)
    writer.text(utf8, size)
    return 0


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


def conforms(list tensors not None, tuple specs not None, /):
    """Whether each tensor has the name, datatype and shape of the TensorSpec in the same place."""
    cdef tuple shape, pattern
    cdef Py_ssize_t index, axis
    cdef Tensor tensor
    cdef TensorSpec spec
    if len(tensors) != len(specs):
        return False
    for index in range(len(specs)):
        tensor, spec = tensors[index], specs[index]
        if <str?>tensor.name != <str?>spec.name or <str?>tensor.datatype != <str?>spec.datatype:
            return False
        shape, pattern = tensor.shape, spec.shape
        if pattern is None:
            continue
        if len(shape) != len(pattern):
            return False
        for axis in range(len(pattern)):
            if pattern[axis] is not shape[axis] and pattern[axis] != -1 and pattern[axis] != shape[axis]:
                return False
    return True

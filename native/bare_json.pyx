# cython: binding=False
"""Tensors to and from JSON that states no shape or datatype, by the rules of `tensor_json` for every value.

Bad input raises ValueError, with a message fit for the caller. Large data is handled with the GIL released.
"""

from libc.stdint cimport int64_t
from libcpp.string cimport string
from libcpp.vector cimport vector


cdef extern from "bare_json.h" namespace "tensor_json":
    enum Datatype:
        BYTES

    const char **DATATYPE_NAMES

    cppclass Shape:
        int rank
        int64_t *dims
        void add(int64_t dim) except +

    cppclass Buffer:
        int hold(object owner) except -1
        size_t size()


cdef extern from "bare_json.h" namespace "bare_json":
    cppclass Column:
        string name
        Datatype datatype
        Shape shape
        size_t values
        string data

    cppclass Reader:
        vector[Column] columns
        int bare_column
        bint named
        bint has_instances
        size_t instances
        void check(const Buffer &body) except +
        void read(const Buffer &body) except +

    cppclass Field:
        string key
        Datatype datatype
        Shape shape
        vector[string] class_keys
        string data

    cppclass Writer:
        vector[Field] fields
        string text
        void write(size_t records) except +


cdef dict DATATYPES = {DATATYPE_NAMES[code].decode(): code for code in range(<int>BYTES + 1)}


def check(body, /):
    """Checks that the body is one JSON value, which may follow a BOM and hold NaN or Infinity."""
    cdef Buffer text
    cdef Reader reader
    text.hold(body)
    reader.check(text)


def read(body, list inputs not None, int bare_index, /):
    """Reads a value, an object of them, or {"instances": [...]} of either. `inputs` are names and datatypes.

    A value without a name is for the input at `bare_index`; -1 refuses it. Returns whether names were used, the number
    of instances (None without that key), and for each input that was given its index, one value's shape and all data.
    """
    cdef Buffer text
    cdef Reader reader
    cdef Column *column
    cdef size_t index
    if bare_index >= len(inputs):
        raise IndexError("bare_index names no input")
    text.hold(body)
    reader.bare_column = bare_index
    reader.columns.resize(len(inputs))
    for index, (name, datatype) in enumerate(inputs):
        reader.columns[index].name = <bytes>name.encode()
        reader.columns[index].datatype = <Datatype><int>DATATYPES[datatype]
    reader.read(text)
    given = []
    for index in range(reader.columns.size()):
        column = &reader.columns[index]
        if column.values:
            shape = tuple([column.shape.dims[axis] for axis in range(column.shape.rank)])
            given.append((index, shape, <bytes>column.data))
    return reader.named, reader.instances if reader.has_instances else None, given


def write(list fields not None, size_t records, /):
    """Records, separated by commas. A field is its key, datatype, shape in one record, class keys, and all its data.

    Keys are JSON strings and a colon. A lone field may have an empty key, and then a record is just its value.
    """
    cdef Writer writer
    cdef Field *field
    cdef size_t index
    writer.fields.resize(len(fields))
    for index, (key, datatype, shape, class_keys, data) in enumerate(fields):
        field = &writer.fields[index]
        field.key = key
        field.datatype = <Datatype><int>DATATYPES[datatype]
        for dim in shape:
            field.shape.add(dim)
        field.class_keys = class_keys
        field.data = bytes(data)
    writer.write(records)
    return <bytes>writer.text

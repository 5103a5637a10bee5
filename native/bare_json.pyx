# cython: binding=False
"""Tensors to and from JSON that states no shape or datatype, by the rules of `tensor_json` for every value.

Bad input raises ValueError, with a message fit for the caller. Large data is handled with the GIL released.
"""

cimport cython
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
        void write(size_t records, char separator) except +


cdef extern from "bare_json_records.h" namespace "bare_json":
    cppclass Key:
        string name
        size_t count
        size_t first_row
        int column

    cppclass RecordColumn:
        size_t input
        bint may_be_absent

    cppclass RecordReader:
        vector[Key] keys
        vector[RecordColumn] columns
        vector[Column] inputs
        const char *layout
        size_t rows
        size_t row
        int column
        void scan(const Buffer &body, size_t max_keys, size_t first_line) except +
        void fill(const Buffer &body, bint is_lenient) except +

    size_t count_separators(const Buffer &body)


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


def write(list fields not None, size_t records, bytes separator not None=b",", /):
    """Records, with one byte between. A field is its key, datatype, shape in one record, class keys, and all its data.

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
    writer.write(records, separator[0])
    return <bytes>writer.text


def count_cells(body, /):
    """The most cells that the body can have as CSV."""
    cdef Buffer text
    text.hold(body)
    return count_separators(text) + 1


@cython.final
cdef class Records:
    """Objects with a value for each column, read in two passes: `scan` finds their keys, and `fill` their values.

    After a ValueError, `place` says where the reader stood.
    """

    cdef Buffer text
    cdef RecordReader reader

    def __cinit__(self, body):
        self.text.hold(body)

    @property
    def layout(self):
        """One of "list", "lines", "object" and "instances"."""
        return self.reader.layout.decode()

    @property
    def rows(self):
        return self.reader.rows

    @property
    def place(self):
        """The row, which for lines is the line, or 0; and the column, or -1."""
        return self.reader.row, self.reader.column

    def scan(self, size_t max_keys, size_t first_line, /):
        """Each key, how often it comes, and its first row. A `first_line` other than 0 says that these are lines."""
        cdef size_t index
        cdef Key *key
        self.reader.scan(self.text, max_keys, first_line)
        found = []
        for index in range(self.reader.keys.size()):
            key = &self.reader.keys[index]
            found.append(((<bytes>key.name).decode(), key.count, key.first_row))
        return found

    def fill(self, list key_columns not None, list inputs not None, bint is_lenient, /):
        """The data of each input, given its datatype, its count of columns, and whether they may be left out.

        `key_columns` has each key's column, counted through all inputs, or -1. If `is_lenient`, true and false are
        numbers too, and null is an empty string.
        """
        cdef size_t index
        cdef RecordColumn column
        self.reader.columns.clear()
        self.reader.inputs.clear()
        self.reader.inputs.resize(len(inputs))
        for index, (datatype, width, may_be_absent) in enumerate(inputs):
            self.reader.inputs[index].datatype = <Datatype><int>DATATYPES[datatype]
            self.reader.inputs[index].values = width
            column.input, column.may_be_absent = index, may_be_absent
            self.reader.columns.resize(self.reader.columns.size() + <size_t>width, column)
        for index in range(self.reader.keys.size()):
            if key_columns[index] >= <int>self.reader.columns.size():
                raise IndexError("a key has a column that no input has")
            self.reader.keys[index].column = key_columns[index]
        self.reader.fill(self.text, is_lenient)
        return [<bytes>self.reader.inputs[index].data for index in range(self.reader.inputs.size())]

"""OTLP's Span in protobuf's wire format. The SDK's span objects and encoder take many times as long."""

cimport cython
from libc.math cimport llround
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libcpp.string cimport string

from edge._native.protobuf_fields cimport add_field, add_text, add_varint

# Tags: of ScopeSpans, then of Span, KeyValue, AnyValue and Status.
cdef enum:
    SPAN = 0x12
    TRACE_ID = 0x0A
    SPAN_ID = 0x12
    TRACE_STATE = 0x1A
    PARENT_ID = 0x22
    NAME = 0x2A
    KIND = 0x30
    START = 0x39
    END = 0x41
    ATTRIBUTE = 0x4A
    STATUS = 0x7A
    FLAGS = 0x85  # two bytes, as a varint
    KEY = 0x0A
    VALUE = 0x12
    STRING_VALUE = 0x0A
    INT_VALUE = 0x18
    MESSAGE = 0x12
    CODE = 0x18

cdef enum:
    KIND_INTERNAL = 1
    KIND_SERVER = 2
    CODE_ERROR = 2
    LOCAL_PARENT = 0x100
    REMOTE_PARENT = 0x300


@cython.final
cdef class SpanWriter:
    """Writes the spans of one trace. `epoch_ns` is the Unix time at which their clock read zero."""

    cdef string of_trace
    cdef int64_t epoch_ns

    def __init__(self, bytes trace_id not None, str state not None, int64_t epoch_ns):
        add_field(self.of_trace, TRACE_ID, trace_id, len(trace_id))
        add_text(self.of_trace, TRACE_STATE, state)
        self.epoch_ns = epoch_ns

    def write(
        self, str name not None, uint64_t span_id, uint64_t parent_id, double began, double ended,
        dict attributes=None, str error not None="", bint is_root=False,
    ):
        """One span, as a field of ScopeSpans. A root's parent is in another process, or is 0 for none."""
        cdef string span = self.of_trace, part
        cdef uint32_t flags = REMOTE_PARENT if is_root and parent_id else LOCAL_PARENT
        add_id(span, SPAN_ID, span_id)
        add_id(span, PARENT_ID, parent_id)
        add_text(span, NAME, name)
        span.push_back(KIND)
        span.push_back(KIND_SERVER if is_root else KIND_INTERNAL)
        add_time(span, START, self.epoch_ns + llround(began * 1e9))
        add_time(span, END, self.epoch_ns + llround(ended * 1e9))
        if attributes is not None:
            for key, value in attributes.items():
                add_attribute(span, key, value)
        if error:
            add_text(part, MESSAGE, error)
            part.push_back(CODE)
            part.push_back(CODE_ERROR)
            add_field(span, STATUS, part.data(), part.size())
            part.clear()
        add_varint(span, FLAGS)
        span.append(<const char *>&flags, 4)
        add_field(part, SPAN, span.data(), span.size())
        return <bytes>part


cdef int add_id(string &text, char tag, uint64_t value) except -1:
    cdef char big_endian[8]
    cdef int place
    for place in range(8):
        big_endian[place] = <char>(value >> (56 - 8 * place))
    return add_field(text, tag, big_endian, 8 if value else 0)


cdef int add_time(string &text, char tag, int64_t nanoseconds) except -1:
    text.push_back(tag)
    text.append(<const char *>&nanoseconds, 8)
    return 0


cdef int add_attribute(string &text, str key, value) except -1:
    cdef string pair, held
    if isinstance(value, str):
        add_text(held, STRING_VALUE, value)
    else:
        held.push_back(INT_VALUE)
        add_varint(held, <uint64_t><int64_t>value)
    add_text(pair, KEY, key)
    add_field(pair, VALUE, held.data(), held.size())
    return add_field(text, ATTRIBUTE, pair.data(), pair.size())

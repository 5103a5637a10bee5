"""ModelInferRequest and ModelInferResponse in protobuf's wire format, with large tensors never copied.

Nothing here refuses a message. Whatever is unusual or wrong is left for the protobuf library and edge/wire/protobuf.py,
which have the rules and the error messages.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libcpp.string cimport string

from edge._native.protobuf_fields cimport add_field, add_text, add_varint

import edge.core.inference
import edge.core.tensors
from edge._native.tensor_json import check_binary, count_elements

cdef object InferRequest = edge.core.inference.InferRequest
cdef object RequestedOutput = edge.core.inference.RequestedOutput
cdef object Tensor = edge.core.tensors.Tensor
cdef dict ITEM_BYTES = edge.core.tensors.ITEM_BYTES
# The parameter `triton_final_response`, as a whole field but for the byte of its value.
cdef bytes FINAL_RESPONSE = b"\x22\x1b\x0a\x15triton_final_response\x12\x02\x08"

# A field's tag is its number times 8, plus 2 if a length and that many bytes follow.
cdef enum:
    MODEL = 1 * 8 + 2, VERSION = 2 * 8 + 2, ID = 3 * 8 + 2, PARAMETERS = 4 * 8 + 2
    INPUT = 5 * 8 + 2, REQUESTED_OUTPUT = 6 * 8 + 2, RAW_INPUT = 7 * 8 + 2
    OUTPUT = 5 * 8 + 2, RAW_OUTPUT = 6 * 8 + 2, STREAMED_RESPONSE = 2 * 8 + 2
    NAME = 1 * 8 + 2, DATATYPE = 2 * 8 + 2, SHAPE = 3 * 8 + 2
    TYPED_CONTENTS = 5 * 8 + 2, FP32_CONTENTS = 6 * 8 + 2

# The kinds of message in a request.
cdef enum:
    REQUEST, TENSOR, CONTENTS

cdef enum:
    # Smaller tensors are cheaper to copy than to pass on by reference.
    COPIED_BYTES = 2048
    # Past this many fields or axes a message is unusual, so that none can make millions of objects here.
    MAX_PARTS = 4096
    # What the protobuf library takes for a message, at most.
    OBJECT_BYTES = 256


cdef struct Span:
    const char *start
    const char *end


cdef inline bint read_varint(Span *span, uint64_t *value, int max_bytes) noexcept nogil:
    cdef uint8_t byte
    cdef int index
    value[0] = 0
    for index in range(min(max_bytes, span.end - span.start)):
        byte = span.start[index]
        value[0] |= <uint64_t>(byte & 127) << 7 * index
        if byte < 128:
            span.start += index + 1
            return True
    return False


cdef inline int read_field(Span *span, Span *field) noexcept nogil:
    """Takes the next field and returns its tag, if that is one byte and a length follows. Otherwise returns 0."""
    cdef uint64_t size
    if span.start == span.end or span.start[0] & 0x87 != 2:
        return 0
    cdef int tag = span.start[0]
    field[0] = Span(span.start + 1, span.end)
    if not read_varint(field, &size, 5) or size > <uint64_t>(field.end - field.start):
        return 0
    span.start = field.end = field.start + size
    return tag


cdef inline Span span_of(bytes message) noexcept:
    return Span(PyBytes_AS_STRING(message), PyBytes_AS_STRING(message) + PyBytes_GET_SIZE(message))


cdef inline str text_of(Span span):
    return span.start[:span.end - span.start].decode()


cdef object data_of(bytes message, Span span):
    if span.end - span.start <= COPIED_BYTES:
        return span.start[:span.end - span.start]
    return memoryview(message)[span.start - PyBytes_AS_STRING(message):span.end - PyBytes_AS_STRING(message)]


def read_names(bytes message not None, /):
    """The model, version and id, as far as the start of a message that may be broken or cut off shows them."""
    cdef Span field, span = span_of(message)
    names = {MODEL: "", VERSION: "", ID: ""}
    for _ in range(MAX_PARTS):
        if (tag := read_field(&span, &field)) in names:
            names[tag] = field.start[:field.end - field.start].decode(errors="replace")
        elif not tag:
            break
    return tuple(names.values())


def parsing_bytes(bytes message not None, /):
    """The most memory that the protobuf library and the packing of typed contents can take for a request."""
    cdef Span span = span_of(message)
    cdef Py_ssize_t size_bytes
    with nogil:
        size_bytes = cost_of(span, REQUEST)
    return size_bytes


cdef Py_ssize_t cost_of(Span span, int kind) noexcept nogil:
    """Two bytes of a message can become an object, and one byte of packed integers eight, in an array that doubles."""
    cdef Span field
    cdef Py_ssize_t size, count = 0, cost = 0
    cdef int tag
    while True:
        tag = read_field(&span, &field)
        if not tag:
            # The rest is not packed, or is broken.
            return cost + (span.end - span.start) * OBJECT_BYTES // (2 if kind != CONTENTS else 8)
        size, count = field.end - field.start, count + 1
        cost += OBJECT_BYTES // (4 if kind == CONTENTS else 1)
        if kind == REQUEST and tag in (INPUT, REQUESTED_OUTPUT):
            cost += cost_of(field, TENSOR)
        elif kind == TENSOR and tag == TYPED_CONTENTS:
            cost += cost_of(field, CONTENTS)
        elif (kind == TENSOR and tag == SHAPE) or (kind == CONTENTS and tag < FP32_CONTENTS):
            cost += 32 * count_varints(field)
        elif not (kind == REQUEST and tag == RAW_INPUT and count <= MAX_PARTS):
            cost += 4 * size


cdef Py_ssize_t count_varints(Span span) noexcept nogil:
    cdef Py_ssize_t index, count = 0
    for index in range(span.end - span.start):
        count += <uint8_t>span.start[index] < 128
    return count


def split_raw_contents(bytes message not None, /):
    """The message without its first `raw_input_contents`, which is usually all of them, and those."""
    cdef Span field, span = span_of(message)
    cdef const char *kept = span.start
    cdef const char *before
    cdef list rest = [], raw = []
    while len(raw) < MAX_PARTS:
        before = span.start
        if (tag := read_field(&span, &field)) == RAW_INPUT:
            rest.append(data_of(message, Span(kept, before)))
            raw.append(data_of(message, field))
            kept = span.start
        elif not tag:
            break
    return (b"".join([*rest, data_of(message, Span(kept, span.end))]) if raw else message), raw


def read_usual_request(bytes message not None, /):
    """Reads a request whose inputs are all raw and valid. Returns None for any other.

    Returns the request, and a ModelInferRequest with the parameters and outputs that are still to be applied to it,
    which is empty unless there are parameters.
    """
    cdef Span field, name, span = span_of(message)
    cdef const char *before
    cdef string rest
    cdef bint has_parameters = False
    cdef list entries = [], inputs = [], outputs = []
    cdef int tag
    model = version = request_id = ""
    try:
        for _ in range(MAX_PARTS):
            before = span.start
            tag = read_field(&span, &field)
            if tag == MODEL:
                model = text_of(field)
            elif tag == VERSION:
                version = text_of(field)
            elif tag == ID:
                request_id = text_of(field)
            elif tag == INPUT:
                entries.append(read_entry(field))
            elif tag == RAW_INPUT and len(inputs) < len(entries):
                inputs.append(make_tensor(entries[len(inputs)], data_of(message, field)))
            elif tag == REQUESTED_OUTPUT or tag == PARAMETERS:
                rest.append(before, span.start - before)
                if tag == REQUESTED_OUTPUT and read_field(&field, &name) == NAME and field.start == field.end:
                    outputs.append(RequestedOutput(text_of(name)))
                else:
                    has_parameters = True
            elif before == span.end and len(inputs) == len(entries):
                request = InferRequest(model, version, inputs, request_id, outputs or ())
                return request, (<bytes>rest if has_parameters else b"")
            else:
                break
    except (ValueError, KeyError):
        pass
    return None


cdef tuple read_entry(Span span):
    """An input's name, datatype and shape. Raises ValueError if it has anything else."""
    cdef Span name, datatype, axes = Span(NULL, NULL)
    cdef uint64_t axis
    cdef list shape = []
    if read_field(&span, &name) != NAME or read_field(&span, &datatype) != DATATYPE:
        raise ValueError
    if span.start != span.end and read_field(&span, &axes) != SHAPE:
        raise ValueError
    while len(shape) < MAX_PARTS and read_varint(&axes, &axis, 9):
        shape.append(<int64_t>axis)
    if span.start != span.end or axes.start != axes.end:
        raise ValueError
    return text_of(name), text_of(datatype), tuple(shape)


cdef object make_tensor(tuple entry, data):
    name, datatype, shape = entry
    cdef size_t item_bytes = ITEM_BYTES[datatype], elements = count_elements(shape)
    if item_bytes and elements * item_bytes != <size_t>len(data):
        raise ValueError
    if item_bytes <= 1:
        check_binary(data, datatype, elements)
    return Tensor(name, datatype, shape, data)


def write_response(str model not None, str version not None, str request_id not None, list outputs not None,
                   bint is_streamed, bint is_final=True, /):
    """The chunks of a ModelInferResponse with raw contents, or of a ModelStreamInferResponse that holds one."""
    cdef string text, entry, axes
    cdef list chunks = []
    add_text(text, MODEL, model)
    add_text(text, VERSION, version)
    add_text(text, ID, request_id)
    if is_streamed:
        text.append(<string>FINAL_RESPONSE)
        text.push_back(<char>is_final)
    for tensor in outputs:
        entry.clear()
        axes.clear()
        add_text(entry, NAME, tensor.name)
        add_text(entry, DATATYPE, tensor.datatype)
        for axis in <tuple?>tensor.shape:
            add_varint(axes, axis)
        add_field(entry, SHAPE, axes.data(), axes.size())
        add_field(text, OUTPUT, entry.data(), entry.size())
    for tensor in outputs:
        data = tensor.data
        text.push_back(RAW_OUTPUT)
        add_varint(text, len(data))
        if type(data) is bytes and len(data) <= COPIED_BYTES:
            text.append(PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data))
        else:
            chunks += <bytes>text, data
            text.clear()
    chunks.append(<bytes>text)
    if is_streamed:
        text.assign(1, <char>STREAMED_RESPONSE)
        add_varint(text, sum(map(len, chunks)))
        chunks.insert(0, <bytes>text)
    return chunks

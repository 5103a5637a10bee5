"""The express lane's inner loop, for a caller that sends the same request again with other values.

It knows no rule of HTTP or of the protocol. Its stencils are cut from a request and a reply that the general code has
handled, and whatever does not fit them goes back to that code. See edge/api/http/stencils.py.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport int64_t
from libcpp.string cimport string
from libcpp.vector cimport vector

from edge._native.batcher cimport Job

from edge.core.inference import InferRequest
from edge.core.tensors import Tensor


cdef extern from "http_text.h" namespace "http_text":
    void add_server_timing(string &text, double queue_s, double run_s) except +
    void end_head(string &text, size_t body_bytes, const char *request_id) except +


cdef extern from "stencil.h" namespace "tensor_json":
    enum Datatype:
        BYTES

    const char **DATATYPE_NAMES

    cppclass Shape:
        void add(int64_t dim) except +


cdef extern from "stencil.h" namespace "stencil":
    enum HoleKind:
        CONTENT_LENGTH, REQUEST_ID, BODY, ID, JSON_DATA, BINARY_DATA

    cppclass View "std::string_view":
        const char *data()
        size_t size()

    cppclass Hole:
        HoleKind kind
        string after
        size_t tensor, size
        Datatype datatype
        Shape shape
        View filling

    cppclass Text "stencil::Stencil":
        string start
        vector[Hole] holes
        size_t min_body, max_body
        bint fits(const char *data, size_t size)

    bint read_values(const Hole &hole, char *memory) except +
    void write_values(const Hole &hole, const char *data, string &message) except +


cdef extern from "<sys/socket.h>":
    enum:
        MSG_DONTWAIT, MSG_NOSIGNAL

    ssize_t send(int fd, const void *data, size_t size, int flags)


cdef dict KINDS = {
    "content-length": CONTENT_LENGTH, "request-id": REQUEST_ID, "body": BODY, "id": ID,
    "json": JSON_DATA, "binary": BINARY_DATA,
}
cdef dict DATATYPES = {DATATYPE_NAMES[code].decode(): code for code in range(<int>BYTES)}
# Scratch for every reply, so that none allocates. Only the event loop writes replies.
cdef string BODY_TEXT, REPLY_TEXT


cdef int cut(Text &text, bytes message, holes, list tensors) except -1:
    cdef Hole *hole
    holes = sorted(holes)
    starts = [each[0] for each in holes] + [len(message)]
    text.start = message[:starts[0]]
    text.holes.resize(len(holes))
    for position, (_, end, kind, index) in enumerate(holes):
        hole = &text.holes[position]
        hole.kind = KINDS[kind]
        hole.after = message[end:starts[position + 1]]
        if hole.kind in (JSON_DATA, BINARY_DATA):
            tensor = tensors[index]
            hole.tensor, hole.datatype, hole.size = index, DATATYPES[tensor.datatype], len(tensor.data)
            for dim in tensor.shape:
                hole.shape.add(dim)
    return 0


@cython.final
cdef class RequestStencil:
    """`request` is what `message` decodes to. Each hole is (start, end, kind, index of its tensor)."""

    cdef Text text
    cdef object model, version, outputs, binary_outputs, timeout_s, method, id
    cdef dict headers
    cdef list tensors

    def __init__(self, bytes message not None, holes, request, size_t min_body_bytes, size_t max_body_bytes):
        cut(self.text, message, holes, request.inputs)
        self.text.min_body, self.text.max_body = min_body_bytes, max_body_bytes
        self.tensors = [(tensor.name, tensor.datatype, tensor.shape) for tensor in request.inputs]
        self.model, self.version, self.id, self.method = request.model, request.version, request.id, request.method
        self.outputs, self.binary_outputs, self.timeout_s = request.outputs, request.binary_outputs, request.timeout_s
        self.headers = dict(request.headers)

    cpdef read(self, bytes message, next_request_id):
        """What the general code would decode from a whole HTTP message, or None if it must look itself."""
        cdef Hole *hole
        cdef size_t position
        cdef tuple tensor
        if message is None or not self.text.fits(PyBytes_AS_STRING(message), PyBytes_GET_SIZE(message)):
            return None
        cdef list inputs = [None] * len(self.tensors)
        cdef dict headers = self.headers.copy()
        request_id, id = None, self.id
        for position in range(self.text.holes.size()):
            hole = &self.text.holes[position]
            if hole.kind == CONTENT_LENGTH:
                headers[b"content-length"] = hole.filling.data()[:hole.filling.size()]
            elif hole.kind == REQUEST_ID:
                request_id = hole.filling.data()[:hole.filling.size()]
            elif hole.kind == ID:
                id = hole.filling.data()[:hole.filling.size()].decode("ascii")
            elif hole.kind != BODY:
                data = PyBytes_FromStringAndSize(NULL, hole.size)
                if not read_values(hole[0], PyBytes_AS_STRING(data)):
                    return None
                tensor = self.tensors[hole.tensor]
                inputs[hole.tensor] = Tensor(tensor[0], tensor[1], tensor[2], data)
        headers[b"x-request-id"] = next_request_id() if request_id is None else request_id
        return InferRequest(
            self.model, self.version, inputs, id, self.outputs, self.binary_outputs, self.timeout_s, self.method,
            headers,
        )


@cython.final
cdef class ReplyStencil:
    """`body` answered `job`, under a head that began with `head`. It serves requests of that job's stencil only."""

    cdef Text text
    cdef string head
    cdef object facts, version
    cdef list shapes
    cdef Py_ssize_t id_length

    def __init__(self, bytes head not None, bytes body not None, holes, job, bint keeps_id_length):
        cut(self.text, body, holes, job.outputs)
        self.head, self.facts, self.version = head, job.facts, job.version
        self.shapes = [tensor.shape for tensor in job.outputs]
        self.id_length = len(job.request.id) if keeps_id_length else -1

    cpdef write(self, Job job, bytes date_line):
        """The whole HTTP reply that the general code would send, or None if it must do that itself."""
        cdef Hole *hole
        cdef size_t position
        cdef Py_ssize_t index
        cdef bytes data
        cdef string *body = &BODY_TEXT
        cdef string *reply = &REPLY_TEXT
        if job is None:
            return None
        cdef list outputs = job.outputs
        request = job.request
        if job.facts is not self.facts or job.version != self.version or len(outputs) != len(self.shapes):
            return None
        if self.id_length > 0 and len(request.id) != self.id_length:
            return None
        for index in range(len(outputs)):
            if outputs[index].shape != self.shapes[index]:
                return None
        body.assign(self.text.start)
        for position in range(self.text.holes.size()):
            hole = &self.text.holes[position]
            if hole.kind == ID:
                data = request.id.encode()
                body.append(<const char *>data)
            else:
                data = outputs[hole.tensor].data
                if <size_t>len(data) != hole.size:
                    return None
                write_values(hole[0], data, body[0])
            body.append(hole.after)
        reply.assign(self.head).append(<const char *>date_line)
        add_server_timing(reply[0], job.queue_s, job.run_s)
        data = request.headers[b"x-request-id"]
        end_head(reply[0], body.size(), data)
        reply.append(body[0])
        return PyBytes_FromStringAndSize(reply.data(), reply.size())


@cython.final
cdef class Lane:
    """Stands between a transport and its connection, and answers what fits while the connection is at rest."""

    #: The connection keeps this true only while it has no call in hand, even in part, and may write.
    cdef public bint is_open
    cdef public RequestStencil requests
    cdef public ReplyStencil replies
    #: Set by each reply.
    cdef public bint has_replied
    #: The transport's socket, if what is written to the transport goes there unchanged; otherwise -1.
    cdef public int plain_fd
    cdef object connection, server, transport, is_closing, unsent_bytes, submit, next_request_id, on_done
    cdef Job job
    cdef bint is_submitting

    def __init__(self, connection, server, transport):
        self.connection, self.server, self.transport, self.plain_fd = connection, server, transport, -1
        self.is_closing, self.unsent_bytes = transport.is_closing, transport.get_write_buffer_size
        self.submit, self.next_request_id = server.context.engine.submit, server.next_request_id
        self.on_done = self._on_done

    def data_received(self, bytes data, /):
        if self.is_open and self.job is None and self.requests is not None:
            request = self.requests.read(data, self.next_request_id)
            if request is not None:
                self.is_submitting = True
                try:
                    self.job = self.submit(request, self.on_done)
                finally:
                    self.is_submitting = False
                if self.job.on_done is None:  # It was refused at once.
                    self.hand_over()
                return
        self.hand_over()
        self.connection.read(data)

    cpdef hand_over(self):
        """Gives the connection the call that is in flight here, if there is one, to finish as its own."""
        job, self.job = self.job, None
        if job is not None:
            self.connection.adopt(job)

    def close(self):
        """Breaks the cycles, because the collector seldom runs."""
        self.is_open = False
        self.connection = self.on_done = self.transport = self.is_closing = self.unsent_bytes = None

    def _on_done(self, Job job not None, /):
        if self.is_submitting:
            return
        if self.replies is not None and self.is_open and job.error is None and self.server.keeps_connections:
            reply = self.replies.write(job, self.server.date_header)
            if reply is not None:
                self.job, self.has_replied = None, True
                self.write(reply)
                return
        self.hand_over()

    cdef int write(self, bytes reply) except -1:
        """The transport's queue costs a twentieth of a small request. It gets what is left, and meets any error."""
        cdef ssize_t sent = 0
        # Once the transport is closing, the descriptor may be another connection's.
        if self.plain_fd >= 0 and not self.is_closing() and not self.unsent_bytes():
            sent = max(0, send(self.plain_fd, PyBytes_AS_STRING(reply), len(reply), MSG_DONTWAIT | MSG_NOSIGNAL))
        if sent < len(reply):
            self.transport.write(reply[sent:])
        return 0

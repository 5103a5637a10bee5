"""The server's side of gRPC over HTTP/2, with no I/O and no clock: bytes to events, and replies to bytes.

nghttp2 does the framing, HPACK and flow control. This adds gRPC's message prefixes and trailers. The stub describes the
events. A handler may call any method from one, except a Session's `receive`, `start_turn` and `take_output`.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_GET_SIZE
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport UINT32_MAX, int32_t, uint8_t, uint32_t
from libc.string cimport memcmp, memcpy, strlen
from libcpp.string cimport string

from edge._native cimport nghttp2_api as h2
from edge._native.nghttp2_api cimport Bytes, Frame, Handle, Header, Setting, Source

import binascii
import os

cpdef enum:
    MAX_STREAMS = 1024
    MAX_HEADER_BYTES = 16 * 1024
    MAX_RESETS = 5000
    # New calls and messages. Those that fail at once fill no window, so only this makes a connection give way.
    STEPS_PER_TURN = 256

cdef enum:
    PREFIX_BYTES = 5
    FRAME_HEAD_BYTES = 9
    # An image arrives with no wait for a window. This is also the most that a paused stream can hold.
    STREAM_WINDOW_BYTES = 2 << 20
    # The streams' windows and the server's budget bound memory, so the connection's need not.
    CONNECTION_WINDOW_BYTES = 1 << 30
    # A smaller piece of a reply is cheaper to copy than to pass on as a view.
    VIEW_BYTES = 8192
    PARTIAL_STEP_BYTES = 64 << 10
    OUTPUT_ROUND_BYTES = 256 << 10
    # Known only to newer headers. It spares the library a tree of priorities.
    SETTINGS_NO_RFC7540_PRIORITIES = 9

cdef h2.Callbacks *callbacks = NULL
cdef h2.Options *options = NULL


def load_library(path):
    """Returns whether a usable libnghttp2 is loaded, from this path or an earlier one. A Session needs that."""
    if callbacks != NULL or not h2.load(os.fsencode(path)):
        return callbacks != NULL
    if h2.option_new(&options) or h2.session_callbacks_new(&callbacks):
        raise MemoryError
    h2.option_set_no_auto_window_update(options, True)
    h2.option_set_no_closed_streams(options, True)
    if h2.option_set_stream_reset_rate_limit != NULL:
        # Its default of 33 a second would cut off callers whose deadlines pass. `resets_left` applies to every version.
        h2.option_set_stream_reset_rate_limit(options, UINT32_MAX, UINT32_MAX)
    h2.session_callbacks_set_on_begin_headers_callback(callbacks, on_begin_headers)
    h2.session_callbacks_set_on_header_callback(callbacks, on_header)
    h2.session_callbacks_set_on_data_chunk_recv_callback(callbacks, on_data)
    h2.session_callbacks_set_on_frame_recv_callback(callbacks, on_frame_received)
    h2.session_callbacks_set_on_frame_send_callback(callbacks, on_frame_sent)
    h2.session_callbacks_set_on_stream_close_callback(callbacks, on_stream_close)
    h2.session_callbacks_set_send_data_callback(callbacks, write_data)
    return True


@cython.final
cdef class Session:
    """One connection."""

    cdef Handle *handle
    cdef object on_call, on_output
    cdef readonly dict streams
    cdef readonly bint has_preface
    cdef public Py_ssize_t resets_left
    cdef public bint has_received
    cdef readonly Py_ssize_t backlog_bytes, sent_bytes
    cdef Stream opening  # whose headers are arriving
    # Once a turn's steps are spent, these wait for the next: streams with a backlog, and input that is not parsed yet.
    cdef Py_ssize_t steps_left
    cdef dict deferred
    cdef string unparsed
    cdef bint has_output, has_failed
    # While output is being taken: the finished pieces, the bytes after them, and the size of both.
    cdef list pieces
    cdef string text
    cdef size_t output_bytes

    def __cinit__(self, on_call, on_output):
        if callbacks == NULL or h2.session_server_new2(&self.handle, callbacks, <void *>self, options):
            raise RuntimeError("libnghttp2 is not loaded, or has no memory")
        self.on_call, self.on_output, self.streams, self.resets_left = on_call, on_output, {}, MAX_RESETS
        self.steps_left, self.deferred = STEPS_PER_TURN, {}
        cdef Setting[5] settings = [
            Setting(h2.NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, MAX_STREAMS),
            Setting(h2.NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE, STREAM_WINDOW_BYTES),
            Setting(h2.NGHTTP2_SETTINGS_MAX_FRAME_SIZE, STREAM_WINDOW_BYTES),
            Setting(h2.NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE, MAX_HEADER_BYTES),
            Setting(SETTINGS_NO_RFC7540_PRIORITIES, 1),
        ]
        h2.submit_settings(self.handle, 0, settings, 5)
        h2.session_set_local_window_size(self.handle, 0, 0, CONNECTION_WINDOW_BYTES)

    def __dealloc__(self):
        if self.handle != NULL:
            h2.session_del(self.handle)

    @property
    def is_over(self):
        """Whether the connection should be closed, once the output that was taken has been written."""
        return self.has_failed or not (h2.session_want_read(self.handle) or h2.session_want_write(self.handle))

    @property
    def is_turn_spent(self):
        return self.steps_left <= 0

    def receive(self, bytearray data not None, size_t size_bytes):
        """Reads the first bytes of `data`, and keeps no reference to it. Returns whether any input has to wait."""
        if size_bytes > <size_t>PyByteArray_GET_SIZE(data):
            raise ValueError("the size is past the end of the data")
        self.parse(<Bytes>PyByteArray_AS_STRING(data), size_bytes)
        self.has_received = self.has_preface
        return self.steps_left <= 0 or self.backlog_bytes > 0

    def start_turn(self):
        """Allows STEPS_PER_TURN again, and goes on with the input that waited for that. Returns as `receive` does."""
        cdef string unparsed
        cdef bint was_spent = self.steps_left <= 0
        self.steps_left = STEPS_PER_TURN
        if was_spent:
            while self.deferred and self.steps_left > 0:
                (<Stream>self.deferred.pop(next(iter(self.deferred)))).read_backlog()
            unparsed.swap(self.unparsed)
            # Even if it is empty: the library may have stopped just short of the end of a frame.
            self.parse(<Bytes>unparsed.data(), unparsed.size())
        return self.steps_left <= 0 or self.backlog_bytes > 0

    def take_output(self):
        """What to write next. If there is more, or the turn is spent, `on_output` is called again."""
        cdef Bytes data
        cdef ssize_t size = 1
        self.pieces, self.output_bytes, self.has_output = [], 0, True
        while size > 0 and self.output_bytes < OUTPUT_ROUND_BYTES and not self.has_failed:
            self.has_failed = True
            size = h2.session_mem_send(self.handle, &data)
            self.has_failed = size < 0
            if size > 0:
                self.add_bytes(data, size)
        self.end_piece()
        self.text.shrink_to_fit()
        pieces, self.pieces, self.has_output = self.pieces, None, False
        if self.output_bytes >= OUTPUT_ROUND_BYTES or self.steps_left <= 0:
            self.announce_output()
        return pieces

    def ping(self):
        h2.submit_ping(self.handle, 0, NULL)
        self.announce_output()

    def warn_of_shutdown(self):
        """Sends a GOAWAY that refuses nothing: the caller starts its next calls on another connection."""
        h2.submit_shutdown_notice(self.handle)
        self.announce_output()

    def terminate(self):
        """Sends the last GOAWAY, in place of all else that has not been taken."""
        h2.session_terminate_session(self.handle, h2.NGHTTP2_NO_ERROR)
        self.announce_output()

    def close(self):
        """For when the connection is lost: closes every stream."""
        self.has_failed = True
        self.on_call = self.on_output = self.opening = None
        while self.streams:
            (<Stream>self.streams.popitem()[1]).close()

    cdef int parse(self, Bytes data, size_t size) except -1:
        cdef ssize_t used = 0
        if self.has_failed:
            return 0
        if self.steps_left > 0:
            # The library must not be given more after an error, and that includes a handler's exception.
            self.has_failed = True
            used = h2.session_mem_recv(self.handle, data, size)
            self.has_failed = used < 0
        if self.steps_left <= 0 and not self.has_failed:
            self.unparsed.append(<const char *>data + used, size - used)
        if self.steps_left <= 0 or self.is_over or h2.session_want_write(self.handle):
            self.announce_output()
        return 0

    cdef int announce_output(self) except -1:
        if not self.has_output and self.on_output is not None:
            self.has_output = True
            self.on_output()
        return 0

    cdef int add_bytes(self, const void *data, size_t size) except -1:
        self.text.append(<const char *>data, size)
        self.output_bytes += size
        return 0

    cdef int end_piece(self) except -1:
        if not self.text.empty():
            self.pieces.append(<bytes>self.text)
            self.text.clear()
        return 0


@cython.final
cdef class Stream:
    """One call."""

    cdef public object handler
    cdef readonly dict headers
    cdef readonly Py_ssize_t header_bytes, unsent_bytes, moved_bytes
    cdef readonly bint is_paused
    cdef Session session
    cdef int32_t id
    cdef bint is_reading, is_within_read, has_input_ended, has_head, has_ended

    # The message that is arriving. `message` is None until its prefix is whole, and may be shorter than `size`.
    cdef uint8_t[PREFIX_BYTES] prefix
    cdef bytes message
    cdef bint is_set_aside
    cdef size_t size, filled, skipped
    cdef size_t partial_steps  # as of the last `on_partial`
    cdef string backlog  # what came while it was paused or the turn was spent, and has been read up to `backlog_start`
    cdef size_t backlog_start

    cdef list outbox  # of bytes, the first of which has been sent up to `offset`
    cdef size_t offset
    cdef bytes code, details  # the status

    @property
    def is_finished(self):
        return self.code is not None

    @property
    def is_window_shut(self):
        return h2.session_get_stream_remote_window_size(self.session.handle, self.id) <= 0

    def send(self, chunks):
        """Queues one message."""
        cdef size_t size = 0
        cdef uint8_t[PREFIX_BYTES] prefix
        if self.has_ended or self.code is not None:
            return
        for chunk in chunks:
            size += len(chunk)
        if size > UINT32_MAX:
            raise OverflowError("a gRPC message is at most 4 GiB")
        prefix[:] = [0, size >> 24, size >> 16 & 255, size >> 8 & 255, size & 255]
        self.outbox.append(PyBytes_FromStringAndSize(<char *>prefix, PREFIX_BYTES))
        for chunk in chunks:
            if len(chunk):
                self.outbox.append(chunk if type(chunk) is bytes else bytes(chunk))
        self.unsent_bytes += PREFIX_BYTES + size
        self.send_head()

    cpdef send_head(self):
        """Sends the reply's headers, which the first message would otherwise do."""
        cdef Header[3] head
        cdef h2.Provider provider
        if self.has_ended:
            return
        if self.has_head:
            h2.session_resume_data(self.session.handle, self.id)
        else:
            self.has_head, provider.read_callback = True, measure_data
            h2.submit_response(self.session.handle, self.id, head, add_head(head, "200"), &provider)
        self.session.announce_output()

    def finish(self, bytes code not None, bytes details not None=b"", bytes http_status not None=b"200"):
        """Ends the call, after the messages that are queued. `details` is percent-encoded already."""
        cdef Header[5] head
        cdef size_t count
        if self.has_ended or self.code is not None:
            return
        self.stop_reading()
        self.code, self.details = code, details
        if not self.has_head:
            count = add_head(head, http_status)
            h2.submit_response(self.session.handle, self.id, head, count + self.add_status(head + count), NULL)
        elif not self.unsent_bytes:
            self.send_trailers()
        self.session.announce_output()

    def abort(self, bytes code not None, bytes details not None):
        """Ends the call at once, whatever flow control allows, and drops the messages that are queued."""
        if not self.has_ended:
            self.code, self.outbox, self.unsent_bytes = None, [], 0
            self.finish(code, details)

    cpdef stop_reading(self):
        """Drops what has come of the next message, and all later input."""
        self.is_reading = self.is_paused = False
        self.message = None
        if not self.backlog.empty():
            self.session.deferred.pop(self.id, None)
            self.drop_backlog(self.backlog.size() - self.backlog_start)

    def skip_message(self):
        """Drops the message that is arriving, if there is one, and returns what had come of it."""
        if self.message is None:
            return b""
        start, self.message = self.message[:self.filled], None
        self.skipped, self.filled = self.size - self.filled, 0
        return start

    def pause(self):
        """Gives no further message until `resume`, and lets the caller's window run out."""
        self.is_paused = self.is_reading

    def resume(self):
        cdef bint was_paused = self.is_paused
        self.is_paused = False
        if was_paused and not self.is_within_read:
            self.read_backlog()

    cdef int take_data(self, Bytes data, size_t size) except -1:
        cdef size_t used = self.read(data, size) if self.backlog.empty() else 0
        if used < size:
            self.backlog.append(<const char *>data + used, size - used)
            self.session.backlog_bytes += size - used
            self.defer()
        return 0

    cdef int read_backlog(self) except -1:
        cdef size_t size = self.backlog.size() - self.backlog_start
        size = self.read(<Bytes>self.backlog.data() + self.backlog_start, size)
        if self.is_reading:
            self.drop_backlog(size)
            self.defer()
            self.check_end()
        return self.session.announce_output()

    cdef int drop_backlog(self, size_t size) except -1:
        cdef string rest
        self.session.backlog_bytes -= size
        self.backlog_start += size
        # Only once half has been read, so that the copies add up to no more than the input.
        if 2 * self.backlog_start >= self.backlog.size():
            rest.append(self.backlog.data() + self.backlog_start, self.backlog.size() - self.backlog_start)
            self.backlog.swap(rest)
            self.backlog_start = 0
        return 0

    cdef int defer(self) except -1:
        if not self.backlog.empty() and not self.is_paused:
            self.session.deferred[self.id] = self
        return 0

    cdef Py_ssize_t read(self, Bytes data, size_t size) except -1:
        """Returns how much it used or dropped. The rest has to wait."""
        cdef size_t part, used = 0
        self.is_within_read = True
        while used < size and self.is_reading and not self.is_paused and self.session.steps_left > 0:
            if part := min(size - used, self.skipped):
                self.skipped -= part
                used += part
            elif self.message is None:
                self.prefix[self.filled] = data[used]
                self.filled += 1
                used += 1
                if self.filled == PREFIX_BYTES:
                    self.begin_message()
            else:
                used += self.fill(data + used, min(size - used, self.size - self.filled))
            if self.message is None:
                continue
            if self.filled == self.size:
                message, self.message, self.filled = self.message, None, 0
                self.session.steps_left -= 1
                self.handler.on_message(message, self.prefix[0])
            elif not self.is_set_aside and self.filled // PARTIAL_STEP_BYTES != self.partial_steps:
                self.partial_steps = self.filled // PARTIAL_STEP_BYTES
                self.handler.on_partial(self.filled)
        self.is_within_read = False
        self.moved_bytes += used
        used = used if self.is_reading else size
        h2.session_consume_stream(self.session.handle, self.id, used)
        return used

    cdef int begin_message(self) except -1:
        self.size = self.filled = self.partial_steps = 0
        for byte in self.prefix[1:PREFIX_BYTES]:
            self.size = self.size << 8 | byte
        self.is_set_aside = self.handler.on_prefix(self.size)
        if self.is_reading:
            self.message = PyBytes_FromStringAndSize(NULL, self.size if self.is_set_aside else 0)
        return 0

    cdef Py_ssize_t fill(self, Bytes data, size_t size) except -1:
        if self.filled + size > <size_t>PyBytes_GET_SIZE(self.message):
            larger = PyBytes_FromStringAndSize(NULL, min(2 * (self.filled + size), self.size))
            memcpy(PyBytes_AS_STRING(larger), PyBytes_AS_STRING(self.message), self.filled)
            self.message = larger
        memcpy(PyBytes_AS_STRING(self.message) + self.filled, data, size)
        self.filled += size
        return size

    cdef int check_end(self) except -1:
        cdef bint is_cut_off = self.message is not None or self.filled or self.skipped
        if self.has_input_ended and self.is_reading and not self.is_paused and self.backlog.empty():
            self.stop_reading()
            self.handler.on_end(is_cut_off)
        return 0

    cdef size_t add_status(self, Header *headers) noexcept:
        self.has_ended = True
        headers[0] = header("grpc-status", PyBytes_AS_STRING(self.code))
        headers[1] = header("grpc-message", PyBytes_AS_STRING(self.details))
        return 2 if PyBytes_GET_SIZE(self.details) else 1

    cdef void send_trailers(self) noexcept:
        cdef Header[2] trailers
        h2.submit_trailer(self.session.handle, self.id, trailers, self.add_status(trailers))

    cdef int close(self) except -1:
        self.stop_reading()
        self.has_ended, self.outbox, self.unsent_bytes = True, [], 0
        handler, self.handler = self.handler, None
        if handler is not None:
            handler.on_close()
        return 0


cdef inline Header header(const char *name, const char *value) noexcept:
    return Header(<uint8_t *>name, <uint8_t *>value, strlen(name), strlen(value), 0)


cdef size_t add_head(Header *headers, const char *http_status) noexcept:
    headers[0] = header(":status", http_status)
    headers[1] = header("content-type", "application/grpc")
    headers[2] = header("grpc-accept-encoding", "identity,deflate,gzip")
    return 3


cdef bytes from_base64(bytes text):
    try:
        # gRPC may leave out the padding.
        return binascii.a2b_base64(text + b"==")
    except binascii.Error:
        return text


cdef inline Stream find(void *session, int32_t stream_id):
    return (<Session>session).streams.get(stream_id)


cdef inline int pause_if_spent(void *session) noexcept:
    return h2.NGHTTP2_ERR_PAUSE if (<Session>session).steps_left <= 0 else 0


cdef int on_begin_headers(Handle *_handle, const Frame *frame, void *session) except -902:
    cdef Stream stream = None
    # A caller's trailers mean nothing in gRPC.
    if find(session, frame.stream_id) is None:
        stream = (<Session>session).streams[frame.stream_id] = Stream.__new__(Stream)
        stream.session, stream.id, stream.headers, stream.outbox = <Session>session, frame.stream_id, {}, []
    (<Session>session).opening = stream
    return 0


cdef int on_header(Handle *handle, const Frame *_frame, Bytes name, size_t name_size, Bytes value, size_t value_size,
                   uint8_t _flags, void *session) except -902:
    cdef Stream stream = (<Session>session).opening
    if stream is not None:
        # HTTP/2 counts 32 bytes for each header.
        stream.header_bytes += name_size + value_size + 32
        if stream.header_bytes <= MAX_HEADER_BYTES:
            text = (<char *>value)[:value_size]
            is_binary = name_size > 4 and memcmp(name + name_size - 4, b"-bin", 4) == 0
            stream.headers[(<char *>name)[:name_size]] = from_base64(text) if is_binary else text
        elif stream.header_bytes > 16 * MAX_HEADER_BYTES:
            h2.session_terminate_session(handle, h2.NGHTTP2_ENHANCE_YOUR_CALM)
    return pause_if_spent(session)


cdef int on_data(Handle *handle, uint8_t _flags, int32_t stream_id, Bytes data, size_t size, void *session) except -902:
    h2.session_consume_connection(handle, size)
    cdef Stream stream = find(session, stream_id)
    if stream is not None:
        stream.take_data(data, size)
    return pause_if_spent(session)


cdef int on_frame_received(Handle *_handle, const Frame *frame, void *user_data) except -902:
    cdef Session session = <Session>user_data
    cdef Stream stream = find(user_data, frame.stream_id)
    session.has_preface = True
    if stream is None or frame.type not in (h2.NGHTTP2_DATA, h2.NGHTTP2_HEADERS):
        return 0
    if stream is session.opening and frame.type == h2.NGHTTP2_HEADERS:
        session.opening, stream.is_reading = None, True
        session.steps_left -= 1
        session.on_call(stream)
    if frame.flags & h2.NGHTTP2_FLAG_END_STREAM:
        stream.has_input_ended = True
        stream.check_end()
    return 0


cdef int on_frame_sent(Handle *handle, const Frame *frame, void *session) except -902:
    cdef bint is_last = frame.type == h2.NGHTTP2_HEADERS and frame.flags & h2.NGHTTP2_FLAG_END_STREAM
    cdef Stream stream = find(session, frame.stream_id) if is_last or frame.type == h2.NGHTTP2_DATA else None
    if stream is None:
        return 0
    if is_last and not stream.has_input_ended:
        # Tells the caller to send no more. Any sooner, it would take the place of the trailers.
        h2.submit_rst_stream(handle, 0, stream.id, h2.NGHTTP2_NO_ERROR)
    elif not stream.has_ended:
        stream.handler.on_sent()
    return 0


cdef int on_stream_close(Handle *handle, int32_t stream_id, uint32_t error_code, void *user_data) except -902:
    cdef Session session = <Session>user_data
    cdef Stream stream = session.streams.pop(stream_id, None)
    if stream is None:
        return 0
    if error_code or not stream.has_ended:
        session.resets_left -= 1
        if session.resets_left < 0:
            h2.session_terminate_session(handle, h2.NGHTTP2_ENHANCE_YOUR_CALM)
    return stream.close()


cdef ssize_t measure_data(Handle *_handle, int32_t stream_id, uint8_t *_buffer, size_t room, uint32_t *flags,
                          Source *_source, void *session) except -902:
    """The size of a stream's next DATA frame, which `write_data` is then asked for."""
    cdef Stream stream = find(session, stream_id)
    if stream is None or not stream.unsent_bytes:
        return h2.NGHTTP2_ERR_DEFERRED
    if stream.code is not None and <size_t>stream.unsent_bytes <= room:
        flags[0] |= h2.NGHTTP2_DATA_FLAG_EOF | h2.NGHTTP2_DATA_FLAG_NO_END_STREAM
        stream.send_trailers()
    flags[0] |= h2.NGHTTP2_DATA_FLAG_NO_COPY
    return min(<size_t>stream.unsent_bytes, room)


cdef int write_data(Handle *_handle, Frame *frame, Bytes head, size_t size, Source *_source,
                    void *user_data) except -902:
    cdef Session session = <Session>user_data
    cdef Stream stream = session.streams[frame.stream_id]
    cdef size_t part, done = 0
    cdef bytes chunk
    session.add_bytes(head, FRAME_HEAD_BYTES)
    stream.unsent_bytes -= size
    stream.moved_bytes += size
    session.sent_bytes += size
    while size:
        chunk = stream.outbox[done]
        part = min(size, len(chunk) - stream.offset)
        if part < VIEW_BYTES:
            session.add_bytes(PyBytes_AS_STRING(chunk) + stream.offset, part)
        else:
            session.end_piece()
            session.pieces.append(memoryview(chunk)[stream.offset:stream.offset + part])
            session.output_bytes += part
        size -= part
        stream.offset += part
        if stream.offset == <size_t>len(chunk):
            stream.offset = 0
            done += 1
    del stream.outbox[:done]
    return h2.NGHTTP2_ERR_PAUSE if session.output_bytes >= OUTPUT_ROUND_BYTES else 0

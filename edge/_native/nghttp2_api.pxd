# native/nghttp2_api.h, for Cython. A callback that raises returns -902, which makes the library stop at once.

from libc.stdint cimport int32_t, uint8_t, uint32_t, uint64_t


cdef extern from "nghttp2_api.h":
    ctypedef struct Handle "nghttp2_session"
    ctypedef struct Callbacks "nghttp2_session_callbacks"
    ctypedef struct Options "nghttp2_option"
    ctypedef struct Source "nghttp2_data_source"
    ctypedef struct Header "nghttp2_nv":
        uint8_t *name
        uint8_t *value
        size_t namelen, valuelen
        uint8_t flags
    ctypedef struct Setting "nghttp2_settings_entry":
        int32_t settings_id
        uint32_t value
    ctypedef struct Frame "nghttp2_frame":
        int32_t stream_id "hd.stream_id"
        uint8_t type "hd.type", flags "hd.flags"
    ctypedef struct Provider "nghttp2_data_provider":
        ssize_t (*read_callback)(Handle *, int32_t, uint8_t *, size_t, uint32_t *, Source *, void *) except -902
    enum:
        NGHTTP2_DATA, NGHTTP2_HEADERS, NGHTTP2_FLAG_END_STREAM, NGHTTP2_ERR_DEFERRED, NGHTTP2_ERR_PAUSE
        NGHTTP2_DATA_FLAG_EOF, NGHTTP2_DATA_FLAG_NO_END_STREAM, NGHTTP2_DATA_FLAG_NO_COPY
        NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS, NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE
        NGHTTP2_SETTINGS_MAX_FRAME_SIZE, NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE
        NGHTTP2_NO_ERROR, NGHTTP2_ENHANCE_YOUR_CALM

ctypedef const uint8_t *Bytes
ctypedef int (*FrameCallback)(Handle *, const Frame *, void *) except -902

cdef extern from "nghttp2_api.h" namespace "h2":
    bint load(const char *path)
    int session_callbacks_new(Callbacks **)
    void session_callbacks_set_on_begin_headers_callback(Callbacks *, FrameCallback)
    void session_callbacks_set_on_frame_recv_callback(Callbacks *, FrameCallback)
    void session_callbacks_set_on_frame_send_callback(Callbacks *, FrameCallback)
    void session_callbacks_set_on_header_callback(
        Callbacks *, int (*)(Handle *, const Frame *, Bytes, size_t, Bytes, size_t, uint8_t, void *) except -902)
    void session_callbacks_set_on_data_chunk_recv_callback(
        Callbacks *, int (*)(Handle *, uint8_t, int32_t, Bytes, size_t, void *) except -902)
    void session_callbacks_set_on_stream_close_callback(
        Callbacks *, int (*)(Handle *, int32_t, uint32_t, void *) except -902)
    void session_callbacks_set_send_data_callback(
        Callbacks *, int (*)(Handle *, Frame *, Bytes, size_t, Source *, void *) except -902)
    int option_new(Options **)
    void option_set_no_auto_window_update(Options *, int)
    void option_set_no_closed_streams(Options *, int)
    void (*option_set_stream_reset_rate_limit)(Options *, uint64_t burst, uint64_t rate) noexcept
    int session_server_new2(Handle **, Callbacks *, void *user_data, Options *)
    void session_del(Handle *)
    ssize_t session_mem_recv(Handle *, Bytes, size_t) except *
    ssize_t session_mem_send(Handle *, Bytes *) except *
    bint session_want_read(Handle *)
    bint session_want_write(Handle *)
    int session_resume_data(Handle *, int32_t)
    int session_consume_connection(Handle *, size_t)
    int session_consume_stream(Handle *, int32_t, size_t)
    int32_t session_get_stream_remote_window_size(Handle *, int32_t)
    int session_set_local_window_size(Handle *, uint8_t flags, int32_t, int32_t size)
    int session_terminate_session(Handle *, uint32_t error_code)
    int submit_settings(Handle *, uint8_t flags, Setting *, size_t)
    int submit_response(Handle *, int32_t, Header *, size_t, Provider *)
    int submit_trailer(Handle *, int32_t, Header *, size_t)
    int submit_rst_stream(Handle *, uint8_t flags, int32_t, uint32_t error_code)
    int submit_ping(Handle *, uint8_t flags, Bytes)
    int submit_shutdown_notice(Handle *)

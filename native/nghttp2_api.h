// The part of libnghttp2's interface that Edge uses, and its loader. Most machines have the library but not its headers.
// tests/native/test_http2.py compiles this with and without the real ones, and compares.
#pragma once

#include <dlfcn.h>
#include <sys/types.h>

#include <cstdint>

#ifndef NGHTTP2_H
struct nghttp2_session;
struct nghttp2_session_callbacks;
struct nghttp2_option;
struct nghttp2_nv { uint8_t *name; uint8_t *value; size_t namelen; size_t valuelen; uint8_t flags; };
struct nghttp2_settings_entry { int32_t settings_id; uint32_t value; };
struct nghttp2_frame_hd { size_t length; int32_t stream_id; uint8_t type; uint8_t flags; uint8_t reserved; };
// Only the library makes one of these, so the other members are left out.
union nghttp2_frame { nghttp2_frame_hd hd; };
union nghttp2_data_source { int fd; void *ptr; };
typedef ssize_t (*nghttp2_data_source_read_callback)(nghttp2_session *, int32_t, uint8_t *, size_t, uint32_t *,
                                                     nghttp2_data_source *, void *);
struct nghttp2_data_provider { nghttp2_data_source source; nghttp2_data_source_read_callback read_callback; };
enum {
    NGHTTP2_DATA = 0, NGHTTP2_HEADERS = 1, NGHTTP2_FLAG_END_STREAM = 1,
    NGHTTP2_DATA_FLAG_EOF = 1, NGHTTP2_DATA_FLAG_NO_END_STREAM = 2, NGHTTP2_DATA_FLAG_NO_COPY = 4,
    NGHTTP2_SETTINGS_MAX_CONCURRENT_STREAMS = 3, NGHTTP2_SETTINGS_INITIAL_WINDOW_SIZE = 4,
    NGHTTP2_SETTINGS_MAX_FRAME_SIZE = 5, NGHTTP2_SETTINGS_MAX_HEADER_LIST_SIZE = 6,
    NGHTTP2_NO_ERROR = 0, NGHTTP2_ENHANCE_YOUR_CALM = 11,
    NGHTTP2_ERR_DEFERRED = -508, NGHTTP2_ERR_PAUSE = -526, NGHTTP2_ERR_CALLBACK_FAILURE = -902,
};
#endif

namespace h2 {

using Session = nghttp2_session *;
using Callbacks = nghttp2_session_callbacks *;
using Frame = const nghttp2_frame *;
using Bytes = const uint8_t *;

#define H2_CALLBACK(X, name, ...) X(void, session_callbacks_set_##name##_callback, Callbacks, int (*)(__VA_ARGS__))
#define H2_FUNCTIONS(X)                                                                                     \
    X(int, session_callbacks_new, Callbacks *)                                                              \
    H2_CALLBACK(X, on_begin_headers, Session, Frame, void *)                                                \
    H2_CALLBACK(X, on_header, Session, Frame, Bytes, size_t, Bytes, size_t, uint8_t, void *)                \
    H2_CALLBACK(X, on_data_chunk_recv, Session, uint8_t, int32_t, Bytes, size_t, void *)                    \
    H2_CALLBACK(X, on_frame_recv, Session, Frame, void *)                                                   \
    H2_CALLBACK(X, on_frame_send, Session, Frame, void *)                                                   \
    H2_CALLBACK(X, on_stream_close, Session, int32_t, uint32_t, void *)                                     \
    H2_CALLBACK(X, send_data, Session, nghttp2_frame *, Bytes, size_t, nghttp2_data_source *, void *)       \
    X(int, option_new, nghttp2_option **)                                                                   \
    X(void, option_set_no_auto_window_update, nghttp2_option *, int)                                        \
    X(void, option_set_no_closed_streams, nghttp2_option *, int)                                            \
    X(int, session_server_new2, Session *, const nghttp2_session_callbacks *, void *, const nghttp2_option *) \
    X(void, session_del, Session)                                                                           \
    X(ssize_t, session_mem_recv, Session, Bytes, size_t)                                                    \
    X(ssize_t, session_mem_send, Session, Bytes *)                                                          \
    X(int, session_want_read, Session)                                                                      \
    X(int, session_want_write, Session)                                                                     \
    X(int, session_resume_data, Session, int32_t)                                                           \
    X(int, session_consume_connection, Session, size_t)                                                     \
    X(int, session_consume_stream, Session, int32_t, size_t)                                                \
    X(int32_t, session_get_stream_remote_window_size, Session, int32_t)                                     \
    X(int, session_set_local_window_size, Session, uint8_t, int32_t, int32_t)                               \
    X(int, session_terminate_session, Session, uint32_t)                                                    \
    X(int, submit_settings, Session, uint8_t, const nghttp2_settings_entry *, size_t)                       \
    X(int, submit_response, Session, int32_t, const nghttp2_nv *, size_t, const nghttp2_data_provider *)    \
    X(int, submit_trailer, Session, int32_t, const nghttp2_nv *, size_t)                                    \
    X(int, submit_rst_stream, Session, uint8_t, int32_t, uint32_t)                                          \
    X(int, submit_ping, Session, uint8_t, Bytes)                                                            \
    X(int, submit_shutdown_notice, Session)
// Null with a library from before version 1.57.
#define H2_OPTIONAL_FUNCTIONS(X) X(void, option_set_stream_reset_rate_limit, nghttp2_option *, uint64_t, uint64_t)

#define H2_DECLARE(result, name, ...) static result (*name)(__VA_ARGS__);
H2_FUNCTIONS(H2_DECLARE)
H2_OPTIONAL_FUNCTIONS(H2_DECLARE)

// Whether the library at this path has all that is needed.
inline bool load(const char *path) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) return false;
    bool is_whole = true;
#define H2_BIND(result, name, ...) name = reinterpret_cast<decltype(name)>(dlsym(library, "nghttp2_" #name));
#define H2_CHECK(result, name, ...) is_whole = is_whole && name;
    H2_FUNCTIONS(H2_BIND)
    H2_OPTIONAL_FUNCTIONS(H2_BIND)
    H2_FUNCTIONS(H2_CHECK)
    return is_whole;
}

}  // namespace h2

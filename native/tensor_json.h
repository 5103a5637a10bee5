// The codec's entry points: where Python's buffers and the GIL meet code that knows neither.
#pragma once

#include <Python.h>

#include <utility>

#include "tensor_json_parse.h"
#include "tensor_json_scan.h"
#include "tensor_json_write.h"

namespace tensor_json {

// Getting the GIL back can take a whole switch interval, so short work keeps it.
constexpr size_t RELEASE_GIL_FROM_BYTES = 32 * 1024;

class GilReleased {
  public:
    explicit GilReleased(size_t work_bytes)
        : state(work_bytes >= RELEASE_GIL_FROM_BYTES ? PyEval_SaveThread() : nullptr) {}
    GilReleased(const GilReleased &) = delete;
    ~GilReleased() {
        if (state) PyEval_RestoreThread(state);
    }

  private:
    PyThreadState *state;
};

// A Python object's bytes, held until the end of the scope.
class Buffer {
  public:
    Buffer() { view.obj = nullptr; }
    Buffer(const Buffer &) = delete;
    ~Buffer() { release(); }

    int hold(PyObject *owner) {
        release();
        if (!PyBytes_CheckExact(owner)) return PyObject_GetBuffer(owner, &view, PyBUF_SIMPLE);
        view.obj = Py_NewRef(owner), view.buf = PyBytes_AS_STRING(owner), view.len = PyBytes_GET_SIZE(owner);
        return 0;
    }
    size_t size() const { return view.len; }
    std::string_view text() const { return {static_cast<const char *>(view.buf), size()}; }

  private:
    Py_buffer view;

    void release() {
        if (view.obj && PyBytes_CheckExact(view.obj)) Py_CLEAR(view.obj);
        if (view.obj) PyBuffer_Release(&view);
    }
};

inline PyObject *scan_body(const Buffer &body) {
    // Each thread keeps its room for the next body, which is at most a little over MAX_ENVELOPE_BYTES.
    static thread_local std::string kept;
    std::string &envelope = kept;
    envelope.clear();
    {
        GilReleased released(body.size());
        Scanner(body.text().data(), body.size(), envelope).run();
    }
    return PyBytes_FromStringAndSize(envelope.data(), envelope.size());
}

inline size_t parse_span(const Buffer &body, size_t start, size_t end, Datatype datatype, const Shape &shape,
                         char *memory, size_t room) {
    if (start > end || end > body.size()) throw std::invalid_argument("the data lies outside the body");
    GilReleased released(end - start);
    const char *text = body.text().data();
    return parse_data({text, text + start, text + end}, datatype, shape, {memory, room});
}

// JSON that is written into a `bytes` of enough room. Pages that are never written cost nothing.
class Writer {
  public:
    Writer() = default;
    Writer(const Writer &) = delete;
    ~Writer() { Py_XDECREF(bytes); }

    int open(size_t room) {
        if (!(bytes = PyBytes_FromStringAndSize(nullptr, room))) return -1;
        at = PyBytes_AS_STRING(bytes);
        return 0;
    }
    PyObject *close() {
        _PyBytes_Resize(&bytes, at - PyBytes_AS_STRING(bytes));  // Leaves a null pointer if it fails.
        return std::exchange(bytes, nullptr);
    }
    __attribute__((always_inline)) void word(const char *text) { at = write_word(at, text); }
    void number(int64_t value) { at = std::to_chars(at, at + 20, value).ptr; }
    void text(const char *utf8, size_t size) { at = write_string(at, {utf8, size}); }
    void values(const Buffer &data, Datatype datatype) {
        GilReleased released(data.size());
        at += write_data(at, datatype, data.text());
    }

  private:
    PyObject *bytes = nullptr;
    char *at = nullptr;
};

inline void check_values(const Buffer &data, Datatype datatype, size_t elements) {
    if (datatype != BYTES && datatype != BOOL) return;
    GilReleased released(data.size());
    datatype == BYTES ? check_strings(data.text(), elements) : check_bools(data.text());
}

inline void check_all_utf8(const Buffer &data) {
    GilReleased released(data.size());
    for_each_string(data.text(), check_utf8);
}

}  // namespace tensor_json

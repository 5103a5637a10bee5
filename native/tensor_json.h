// The codec's entry points: where Python's buffers and the GIL meet code that knows neither.
#pragma once

#include <Python.h>

#include "tensor_json_parse.h"
#include "tensor_json_scan.h"
#include "tensor_json_walk.h"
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
    ~Buffer() { PyBuffer_Release(&view); }

    int hold(PyObject *owner) { return PyObject_GetBuffer(owner, &view, PyBUF_SIMPLE); }
    size_t size() const { return view.len; }
    std::string_view text() const { return {static_cast<const char *>(view.buf), size()}; }

  private:
    Py_buffer view;
};

inline void scan_body(const Buffer &body, std::string &envelope) {
    GilReleased released(body.size());
    Scanner(body.text().data(), body.size(), envelope).run();
}

inline Cursor span_of(const Buffer &body, size_t start, size_t end) {
    if (start > end || end > body.size()) throw std::invalid_argument("the data lies outside the body");
    const char *text = body.text().data();
    Cursor cursor{text, text + start, text + end};
    cursor.skip_byte_order_mark();
    return cursor;
}

inline size_t parse_span(Cursor span, const Target &target, char *memory, size_t room) {
    GilReleased released(span.end - span.at);
    return parse_data(span, target, {memory, room});
}

inline size_t infer_span(Cursor span, Shape &shape) {
    GilReleased released(span.end - span.at);
    return infer_shape(span, shape);
}

inline void list_span(Cursor span, size_t limit, std::vector<Child> &children) {
    GilReleased released(span.end - span.at);
    find_children(span, limit, children);
}

// Writes a flat array if the shape is null.
inline PyObject *write_array(const Buffer &data, Datatype datatype, const Shape *nested) {
    Shape flat;
    const Shape &shape = nested ? *nested : flat;
    size_t bound;
    {
        GilReleased released(datatype == BYTES ? data.size() : 0);
        if (!nested) flat.add(count_values(datatype, data.text()));
        bound = json_size_bound(datatype, shape, data.text());
    }
    char small[4096];
    if (bound <= sizeof small) return PyBytes_FromStringAndSize(small, write_data(small, datatype, shape, data.text()));
    PyObject *text = PyBytes_FromStringAndSize(nullptr, bound);
    if (!text) return nullptr;
    size_t size;
    try {
        GilReleased released(bound);
        size = write_data(PyBytes_AS_STRING(text), datatype, shape, data.text());
    } catch (...) {
        Py_DECREF(text);
        throw;
    }
    _PyBytes_Resize(&text, size);  // Leaves a null pointer if it fails.
    return text;
}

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

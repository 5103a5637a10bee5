// The codec's entry points: where Python's buffers and the GIL meet code that knows neither.
#pragma once

#include <Python.h>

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

inline size_t parse_span(const Buffer &body, size_t start, size_t end, Datatype datatype, const Shape &shape,
                         char *memory, size_t room) {
    if (start > end || end > body.size()) throw std::invalid_argument("the data lies outside the body");
    GilReleased released(end - start);
    const char *text = body.text().data();
    return parse_data({text, text + start, text + end}, datatype, shape, {memory, room});
}

inline PyObject *write_array(const Buffer &data, Datatype datatype) {
    char small[4096];
    size_t bound = json_size_bound(datatype, data.size());
    if (bound <= sizeof small) return PyBytes_FromStringAndSize(small, write_data(small, datatype, data.text()));
    PyObject *text = PyBytes_FromStringAndSize(nullptr, bound);
    if (!text) return nullptr;
    size_t size;
    try {
        GilReleased released(data.size());
        size = write_data(PyBytes_AS_STRING(text), datatype, data.text());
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

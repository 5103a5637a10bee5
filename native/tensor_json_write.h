// A tensor's bytes to JSON.
#pragma once

#include <charconv>
#include <type_traits>

#include "tensor_json_binary.h"

namespace tensor_json {

// The longest is a double such as -1234567890123456774144.0.
constexpr size_t MAX_VALUE_BYTES = 25;

// Nested empty arrays take no memory as a tensor, so nothing else bounds their text.
constexpr size_t MAX_EMPTY_ARRAYS = 1 << 22;

// Enough room for `write_data`; pages that are never written cost nothing. Throws unless the data fits the shape.
inline size_t json_size_bound(Datatype datatype, const Shape &shape, std::string_view data) {
    size_t elements = shape.elements(), arrays = 0;
    if (count_values(datatype, data) != elements) throw std::invalid_argument("the data does not fit " + shape.text());
    for (size_t axis = 0, across = 1; axis < size_t(shape.rank); across *= shape.dims[axis++]) arrays += across;
    if (elements == 0 && arrays > MAX_EMPTY_ARRAYS)
        throw std::invalid_argument("shape " + shape.text() + " is too large");
    // A string's byte can become \u00XX, and the room for its length covers its quotes and comma.
    return arrays * 3 + (datatype == BYTES ? data.size() * 6 : elements * (MAX_VALUE_BYTES + 1));
}

inline char *write_word(char *to, std::string_view word) { return std::copy(word.begin(), word.end(), to); }

template <class T>
char *write_float(char *to, T value) {
    if (!std::isfinite(value)) return write_word(to, std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity");
    // Clients read a double and then narrow it. This is the one float whose shortest digits do not survive that.
    if constexpr (std::is_same_v<T, float>)
        if (std::fabs(value) == 7.038531e-26f) return write_float(to, double(value));
    char *end = std::to_chars(to, to + MAX_VALUE_BYTES, value).ptr;
    // Without a point, a client would read an integer and lose the sign of -0. Plain digits are chosen only when
    // they are no longer than the form with an exponent, which is 23 bytes for such a number.
    bool plain_digits = std::none_of(to, end, [](char c) { return c == '.' || c == 'e'; });
    return plain_digits ? write_word(end, ".0") : end;
}

inline char *write_string(char *to, std::string_view text) {
    *to++ = '"';
    for (char c : text) {
        if (c == '"' || c == '\\') {
            *to++ = '\\';
            *to++ = c;
        } else if (uint8_t(c) >= ' ') {
            *to++ = c;
        } else if (c == '\n' || c == '\r' || c == '\t') {
            to = write_word(to, c == '\n' ? "\\n" : c == '\r' ? "\\r" : "\\t");
        } else {
            to = write_word(to, c < 16 ? "\\u000" : "\\u001");
            *to++ = "0123456789abcdef"[c & 15];
        }
    }
    *to++ = '"';
    return to;
}

// Writes the brackets and commas of a shape's arrays around the leaves, which come in order.
class Nesting {
  public:
    Nesting(const Shape &shape, char *to) : to(to), shape(shape) {
        // The arrays of an empty axis are the leaves, and the axes below it leave no trace.
        while (depth < shape.rank && shape.dims[depth] > 0) {
            leaves *= shape.dims[depth];
            indexes[depth++] = 0;
            *this->to++ = '[';
        }
    }

    char *to;
    size_t leaves = 1;

    void after_leaf() {
        int axis = depth;
        for (; axis > 0 && ++indexes[axis - 1] == shape.dims[axis - 1]; --axis) {
            indexes[axis - 1] = 0;
            *to++ = ']';
        }
        if (axis == 0) return;
        *to++ = ',';
        for (; axis < depth; ++axis) *to++ = '[';
    }

  private:
    const Shape &shape;
    int depth = 0;
    int64_t indexes[MAX_RANK];
};

template <class T>
char *write_value(char *to, const char *from) {
    if constexpr (std::is_same_v<T, bool>)
        return write_word(to, *from ? "true" : "false");
    else if constexpr (std::is_integral_v<T>)
        return std::to_chars(to, to + MAX_VALUE_BYTES, load<T>(from)).ptr;
    else if constexpr (std::is_floating_point_v<T>)
        return write_float(to, load<T>(from));
    else
        return write_float(to, float(load<T>(from)));
}

// Returns the number of bytes written. `json_size_bound` must have accepted the same arguments.
inline size_t write_data(char *memory, Datatype datatype, const Shape &shape, std::string_view data) {
    Nesting nesting(shape, memory);
    for (size_t leaf = 0; data.empty() && leaf < nesting.leaves; ++leaf) {
        nesting.to = write_word(nesting.to, "[]");
        nesting.after_leaf();
    }
    with_element_type(datatype, [&](auto element) {
        using T = decltype(element);
        if constexpr (std::is_same_v<T, std::string_view>) {
            for_each_string(data, [&](size_t index, std::string_view text) {
                check_utf8(index, text);
                nesting.to = write_string(nesting.to, text);
                nesting.after_leaf();
            });
        } else {
            for (size_t offset = 0; offset < data.size(); offset += sizeof(T)) {
                nesting.to = write_value<T>(nesting.to, data.data() + offset);
                nesting.after_leaf();
            }
        }
    });
    return nesting.to - memory;
}

}  // namespace tensor_json

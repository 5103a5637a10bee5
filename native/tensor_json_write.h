// A tensor's bytes to a flat JSON array.
#pragma once

#include <charconv>
#include <type_traits>

#include "tensor_json_binary.h"

namespace tensor_json {

// The longest is a double such as -1234567890123456774144.0.
constexpr size_t MAX_VALUE_BYTES = 25;

// Enough room for `write_data`. Pages that are never written cost nothing.
inline size_t json_size_bound(Datatype datatype, size_t size) {
    // A string's byte can become \u00XX, and the room for its length covers its quotes and comma.
    return 2 + (datatype == BYTES ? size * 6 : size / ITEM_BYTES[datatype] * (MAX_VALUE_BYTES + 1));
}

inline char *write_word(char *to, std::string_view word) { return std::copy(word.begin(), word.end(), to); }

template <class T>
char *write_float(char *to, T value) {
    if (!std::isfinite(value)) return write_word(to, std::isnan(value) ? "NaN" : value > 0 ? "Infinity" : "-Infinity");
    // Clients read a double and then narrow it. This is the one float whose shortest digits do not survive that.
    if constexpr (std::is_same_v<T, float>)
        if (std::fabs(value) == 7.038531e-26f) return write_float(to, double(value));
    char *end = std::to_chars(to, to + MAX_VALUE_BYTES, value).ptr;
    // Without a point, a client would read an integer and lose the sign of -0.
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

// Writes each value and a comma after it.
template <class T>
char *write_values(char *to, std::string_view data) {
    if constexpr (std::is_same_v<T, std::string_view>) {
        for_each_string(data, [&](size_t index, std::string_view element) {
            check_utf8(index, element);
            to = write_string(to, element);
            *to++ = ',';
        });
    } else {
        for (; data.size() >= sizeof(T); data.remove_prefix(sizeof(T))) {
            if constexpr (std::is_same_v<T, bool>)
                to = write_word(to, data[0] ? "true" : "false");
            else if constexpr (std::is_integral_v<T>)
                to = std::to_chars(to, to + MAX_VALUE_BYTES, load<T>(data.data())).ptr;
            else if constexpr (std::is_floating_point_v<T>)
                to = write_float(to, load<T>(data.data()));
            else
                to = write_float(to, float(load<T>(data.data())));
            *to++ = ',';
        }
    }
    return to;
}

// Returns the number of bytes written.
inline size_t write_data(char *memory, Datatype datatype, std::string_view data) {
    *memory = '[';
    char *to =
        with_element_type(datatype, [&](auto element) { return write_values<decltype(element)>(memory + 1, data); });
    if (to[-1] == ',') --to;
    *to++ = ']';
    return to - memory;
}

}  // namespace tensor_json

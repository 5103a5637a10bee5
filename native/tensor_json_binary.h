// Checks on a tensor's bytes.
#pragma once

#include "tensor_json_cursor.h"

namespace tensor_json {

// Calls `visit(index, element)` for each length-prefixed BYTES element, and returns their number.
template <class Visit>
size_t for_each_string(std::string_view data, Visit visit) {
    size_t index = 0;
    for (; !data.empty(); ++index) {
        if (data.size() < sizeof(uint32_t))
            throw std::invalid_argument("element " + std::to_string(index) + " ends inside its 4-byte length");
        size_t length = load<uint32_t>(data.data());
        data.remove_prefix(sizeof(uint32_t));
        if (length > data.size())
            throw std::invalid_argument("element " + std::to_string(index) + " gives its length as " +
                                        std::to_string(length) + " bytes, but " + std::to_string(data.size()) +
                                        " are left");
        visit(index, data.substr(0, length));
        data.remove_prefix(length);
    }
    return index;
}

// Blocks of a fixed size, which the compiler turns into vector code.
inline size_t count_byte(const char *start, size_t size, char wanted) {
    size_t count = 0, at = 0;
    for (; at + 128 <= size; at += 128) {
        uint8_t in_block = 0;
        for (size_t index = 0; index < 128; ++index) in_block += start[at + index] == wanted;
        count += in_block;
    }
    return count + std::count(start + at, start + size, wanted);
}

inline void check_utf8(size_t index, std::string_view element) {
    for (const char *at = element.data(), *end = at + element.size(); at < end;) {
        size_t length = uint8_t(*at) < 0x80 ? 1 : multibyte_length(at, end);
        if (length == 0)
            throw std::invalid_argument("element " + std::to_string(index) + " is not UTF-8 at byte " +
                                        std::to_string(at - element.data()));
        at += length;
    }
}

inline void check_strings(std::string_view data, size_t elements) {
    size_t found = for_each_string(data, [](size_t, std::string_view) {});
    if (found != elements)
        throw std::invalid_argument("the shape needs " + std::to_string(elements) + " elements, but the data has " +
                                    std::to_string(found));
}

// Any other byte in a C++ bool is undefined behaviour inside the model's kernels.
inline void check_bools(std::string_view data) {
    auto bad = std::find_if(data.begin(), data.end(), [](uint8_t byte) { return byte > 1; });
    if (bad != data.end())
        throw std::invalid_argument("expected 0 or 1 for BOOL, found " + std::to_string(uint8_t(*bad)) +
                                    " in element " + std::to_string(bad - data.begin()));
}

}  // namespace tensor_json

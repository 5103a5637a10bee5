// The text of an HTTP message with holes where one message differs from the next.
#pragma once

#include <vector>

#include "tensor_json_parse.h"
#include "tensor_json_write.h"

namespace stencil {

using tensor_json::Datatype;

enum HoleKind { CONTENT_LENGTH, REQUEST_ID, BODY, ID, JSON_DATA, BINARY_DATA };

constexpr size_t MAX_ID_BYTES = 128;

struct Hole {
    HoleKind kind;
    std::string after;  // The fixed text up to the next hole.
    size_t tensor = 0;
    Datatype datatype = tensor_json::BOOL;
    tensor_json::Shape shape;
    size_t size = 0;          // Of the tensor's bytes.
    std::string_view filling;  // What the latest message that fitted had here.
};

struct Stencil {
    std::string start;
    std::vector<Hole> holes;
    size_t min_body = 0, max_body = 0;

    // Whether the message is this text, with something of the right kind in each hole. Values are not yet read.
    bool fits(const char *data, size_t size) {
        std::string_view rest(data, size);
        size_t length = 0;
        if (!take(rest, start)) return false;
        for (Hole &hole : holes) {
            size_t width = hole.kind == BODY ? 0 : hole.kind == BINARY_DATA ? hole.size : rest.find(hole.after);
            if (width > rest.size()) return false;
            hole.filling = rest.substr(0, width);
            rest.remove_prefix(width);
            if (hole.kind == CONTENT_LENGTH && !read_length(hole.filling, length)) return false;
            if (hole.kind == BODY && (rest.size() != length || length < min_body || length > max_body)) return false;
            if ((hole.kind == REQUEST_ID || hole.kind == ID) && !is_plain_id(hole.filling)) return false;
            if (!take(rest, hole.after)) return false;
        }
        return rest.empty();
    }

  private:
    static bool take(std::string_view &rest, const std::string &text) {
        if (rest.substr(0, text.size()) != text) return false;
        rest.remove_prefix(text.size());
        return true;
    }

    static bool read_length(std::string_view text, size_t &length) {
        auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), length);
        return text.size() < 10 && error == std::errc() && end == text.data() + text.size();
    }

    // One that means the same in a header and in a JSON string.
    static bool is_plain_id(std::string_view text) {
        auto is_plain = [](uint8_t c) { return c > ' ' && c < 0x7F && c != '"' && c != '\\'; };
        return !text.empty() && text.size() <= MAX_ID_BYTES && std::all_of(text.begin(), text.end(), is_plain);
    }
};

// Writes a tensor's `hole.size` bytes. False if the codec refuses the values.
inline bool read_values(const Hole &hole, char *memory) {
    const char *text = hole.filling.data();
    if (hole.kind == BINARY_DATA) return std::copy_n(text, hole.size, memory), true;
    try {
        tensor_json::parse_data({text, text, text + hole.filling.size()}, hole.datatype, hole.shape, {memory, hole.size});
        return true;
    } catch (const std::invalid_argument &) {
        return false;
    }
}

// Adds a tensor's bytes to a message. The datatype is not BYTES, so the codec cannot refuse them.
inline void write_values(const Hole &hole, const char *data, std::string &message) {
    if (hole.kind == BINARY_DATA) return void(message.append(data, hole.size));
    size_t before = message.size();
    message.resize(before + tensor_json::json_size_bound(hole.datatype, hole.size));
    message.resize(before + tensor_json::write_data(&message[before], hole.datatype, {data, hole.size}));
}

}  // namespace stencil

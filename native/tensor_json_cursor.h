// A bounded position in JSON text: whitespace, words, strings, and errors that say where.
#pragma once

#include <algorithm>
#include <cstdio>

#include "tensor_json_types.h"

namespace tensor_json {

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }
inline bool is_space(char c) { return c == ' ' || c == '\n' || c == '\r' || c == '\t'; }

// The length of the UTF-8 character of two or more bytes at `at`, or 0 if there is none.
inline size_t multibyte_length(const char *at, const char *end) {
    uint8_t lead = *at;
    size_t length = lead < 0xC2 ? 0 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : lead < 0xF5 ? 4 : 0;
    if (length == 0 || size_t(end - at) < length) return 0;
    // The second byte's range rules out overlong forms, surrogates and anything past U+10FFFF.
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    if (uint8_t(at[1]) < low || uint8_t(at[1]) > high) return 0;
    for (size_t i = 2; i < length; ++i)
        if ((at[i] & 0xC0) != 0x80) return 0;
    return length;
}

// Counts every byte that it is given, and keeps those that fit. With no room, a pass measures without allocating.
struct Sink {
    char *memory = nullptr;
    size_t room = 0;
    size_t size = 0;

    void put_at(size_t offset, const void *from, size_t length) {
        if (length && offset + length <= room) std::memcpy(memory + offset, from, length);
    }

    void put(const void *from, size_t length) {
        put_at(size, from, length);
        size += length;
    }
};

struct Cursor {
    const char *body;  // Positions in messages count from here.
    const char *at;
    const char *end;

    char peek() const { return at < end ? *at : '\0'; }

    // The next character that is not whitespace.
    char next() {
        while (at < end && is_space(*at)) ++at;
        return peek();
    }

    bool take(char c) {
        if (at == end || *at != c) return false;
        ++at;
        return true;
    }

    bool take(std::string_view word) {
        if (size_t(end - at) < word.size() || std::memcmp(at, word.data(), word.size()) != 0) return false;
        at += word.size();
        return true;
    }

    // At the start of a body: drops UTF-8's byte order mark, and refuses UTF-16 by name. That has a mark of its own,
    // or else a zero in every other byte.
    void begin_text() {
        if (take("\xEF\xBB\xBF") || end - at < 4) return;
        std::string_view mark(at, 2);
        bool alternates = !at[0] == !at[2] && !at[1] == !at[3] && !at[0] != !at[1];
        if (mark == "\xFF\xFE" || mark == "\xFE\xFF" || alternates) fail("expected UTF-8 text, found UTF-16", at);
    }

    [[noreturn]] __attribute__((cold)) void fail(const std::string &problem, const char *where) const {
        const char *line = where;
        while (line > body && line[-1] != '\n') --line;
        throw std::invalid_argument(problem + " at byte " + std::to_string(where - body) + " (line " +
                                    std::to_string(std::count(body, line, '\n') + 1) + ", column " +
                                    std::to_string(where - line + 1) + ")");
    }

    [[noreturn]] __attribute__((cold)) void expected(std::string_view what, const char *where) const {
        const char *before = where;
        while (before > body && is_space(before[-1])) --before;
        bool is_trailing = where < end && (*where == ']' || *where == '}') && before > body && before[-1] == ',';
        std::string found = excerpt(where) + (is_trailing ? " after a trailing comma" : "");
        fail("expected " + std::string(what) + ", found " + found, where);
    }

    // The token at `where` in printable ASCII, so that it cannot forge a log line.
    std::string excerpt(const char *where) const {
        if (where == end) return "the end of the text";
        auto ends_token = [](char c) { return std::string_view(",:[]{}").find(c) != std::string_view::npos; };
        std::string text = "'";
        for (const char *c = where; c < end; ++c) {
            if (c > where && (ends_token(*c) || ends_token(*where) || is_space(*c))) break;
            if (c - where == 32) return text + "'...";
            char shown[5];
            std::snprintf(shown, sizeof shown, *c >= ' ' && *c <= '~' ? "%c" : "\\x%02x", uint8_t(*c));
            text += shown;
        }
        return text + "'";
    }

    // Reads the string whose opening quote is at the cursor, and gives its UTF-8 to the sink.
    void string(Sink &sink) {
        const char *opening = at++, *run = at;
        for (;;) {
            const char *c = at;
            while (c < end && int8_t(*c) >= ' ' && *c != '"' && *c != '\\') ++c;
            at = c;
            if (at == end) fail("unterminated string, which starts", opening);
            if (uint8_t(*at) < ' ') fail("a string holds the unescaped control character " + byte_text(), at);
            if (uint8_t(*at) >= 0x80) {
                size_t length = multibyte_length(at, end);
                if (length == 0) fail("a string is not UTF-8: it holds " + byte_text(), at);
                at += length;
                continue;
            }
            sink.put(run, at - run);
            if (take('"')) return;
            escape(sink);
            run = at;
        }
    }

    void skip_string() {
        Sink nowhere;
        string(nowhere);
    }

  private:
    std::string byte_text() const { return Cursor{body, at, at + 1}.excerpt(at); }

    void escape(Sink &sink) {
        const char *start = at++;
        if (!take('u')) {
            size_t found = std::string_view("\"\\/bfnrt").find(peek());
            if (found == std::string_view::npos) expected("a JSON escape", start);
            ++at;
            return sink.put(&"\"\\/\b\f\n\r\t"[found], 1);
        }
        uint32_t code = hex_digits(start);
        if (code >= 0xD800 && code <= 0xDFFF) {
            uint32_t low = code < 0xDC00 && take("\\u") ? hex_digits(start) : 0;
            if (low < 0xDC00 || low > 0xDFFF) expected("a whole surrogate pair", start);
            code = 0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00);
        }
        constexpr uint8_t LEADS[] = {0, 0, 0xC0, 0xE0, 0xF0};
        size_t length = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
        uint8_t encoded[4];
        for (size_t i = length - 1; i > 0; --i, code >>= 6) encoded[i] = uint8_t(0x80 | (code & 0x3F));
        encoded[0] = uint8_t(LEADS[length] | code);
        sink.put(encoded, length);
    }

    uint32_t hex_digits(const char *escape_start) {
        uint32_t code = 0;
        for (int i = 0; i < 4; ++i, ++at) {
            char c = peek(), lower = char(c | 0x20);
            if (!is_digit(c) && (lower < 'a' || lower > 'f')) expected("four hex digits after \\u", escape_start);
            code = code * 16 + (is_digit(c) ? c - '0' : lower - 'a' + 10);
        }
        return code;
    }
};

}  // namespace tensor_json

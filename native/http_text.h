// The parts of an HTTP reply's head that differ from one reply to the next.
#pragma once

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <string>

namespace http_text {

inline void add_number(std::string &text, uint64_t number) {
    char digits[20];
    text.append(digits, std::to_chars(digits, digits + sizeof digits, number).ptr - digits);
}

inline void add_milliseconds(std::string &text, double seconds) {
    uint64_t microseconds = seconds > 0 ? uint64_t(std::min(seconds, 1e9) * 1e6 + 0.5) : 0;
    add_number(text, microseconds / 1000);
    add_number(text, 1000 + microseconds % 1000);
    text[text.size() - 4] = '.';
}

inline void add_server_timing(std::string &text, double queue_s, double run_s) {
    add_milliseconds(text.append("server-timing: queue;dur="), queue_s);
    add_milliseconds(text.append(", run;dur="), run_s);
    text.append("\r\n");
}

inline void end_head(std::string &text, size_t body_bytes, const char *request_id) {
    add_number(text.append("content-length: "), body_bytes);
    text.append("\r\nx-request-id: ").append(request_id).append("\r\n\r\n");
}

}  // namespace http_text

// Checks a body's JSON syntax and lifts the tensors' `data` out of it.
#pragma once

#include <utility>

#include "tensor_json_number.h"

namespace tensor_json {

constexpr size_t MAX_ENVELOPE_BYTES = 1 << 20;
constexpr int MAX_ENVELOPE_DEPTH = 32;

// The envelope is the body with each tensor's `data` replaced by `[start,end,values]`: where that text lies in the
// body, and how many values it has. The values' own syntax is checked when they are parsed.
class Scanner {
  public:
    Scanner(const char *body, size_t size, std::string &envelope)
        : cursor{body, body, body + size}, envelope(envelope) {}

    void run() {
        cursor.begin_text();
        copied = cursor.at;
        if (cursor.next() != '{') cursor.expected("a JSON object", cursor.at);
        open();
        for (bool first = true; depth > 0;) {
            check_size();
            Level &level = levels[depth - 1];
            cursor.next();
            if (cursor.take(level.closer)) {
                --depth;
                first = false;
                continue;
            }
            if (!first && !cursor.take(','))
                cursor.expected(level.closer == '}' ? "',' or '}'" : "',' or ']'", cursor.at);
            if (level.closer == '}') key(level);
            first = value(level);
        }
        check_size();
        envelope.append(copied, cursor.at);
        cursor.next();
        if (cursor.at != cursor.end) cursor.expected("nothing after the JSON object", cursor.at);
    }

  private:
    enum Key { INPUTS, OUTPUTS, EXPECTED, DATA, NAME, SHAPE, DATATYPE, PARAMETERS, ID, OTHER };
    static constexpr std::string_view KEYS[] = {"inputs", "outputs",  "expected",   "data", "name",
                                                "shape",  "datatype", "parameters", "id"};

    struct Level {
        char closer;
        Key key;        // Of the member being read.
        unsigned seen;  // A bit for each Key.
    };

    Cursor cursor;
    std::string &envelope;
    const char *copied = nullptr;  // The envelope covers the body up to here.
    Level levels[MAX_ENVELOPE_DEPTH];
    int depth = 0;

    void check_size() const {
        if (envelope.size() + (cursor.at - copied) > MAX_ENVELOPE_BYTES)
            throw std::overflow_error("the JSON around the tensors' data is over the limit of " +
                                      std::to_string(MAX_ENVELOPE_BYTES) + " bytes");
    }

    void open() {
        if (depth == MAX_ENVELOPE_DEPTH) cursor.fail("the nesting is too deep", cursor.at);
        levels[depth++] = {*cursor.at++ == '{' ? '}' : ']', OTHER, 0};
    }

    bool in_tensor() const { return depth == 3 && levels[0].key <= EXPECTED && levels[1].closer == ']'; }

    // Each known key is first tried as it is plainly spelled, which compiles to a comparison or two of whole words.
    template <size_t... INDEXES>
    Key read_key(std::index_sequence<INDEXES...>) {
        Key found = OTHER;
        auto is_at = [&](std::string_view key) __attribute__((always_inline)) {
            const char *at = cursor.at + 1;
            if (size_t(cursor.end - at) <= key.size() || std::memcmp(at, key.data(), key.size())) return false;
            return at[key.size()] == '"' && (cursor.at = at + key.size() + 1);
        };
        if (((is_at(KEYS[INDEXES]) && (found = Key(INDEXES), true)) || ...)) return found;
        char text[16];
        Sink sink{text, sizeof text};
        cursor.string(sink);
        if (sink.size > sizeof text) return OTHER;
        return Key(std::find(KEYS, KEYS + OTHER, std::string_view(text, sink.size)) - KEYS);
    }

    void key(Level &level) {
        if (cursor.next() != '"') cursor.expected("a key in double quotes", cursor.at);
        const char *start = cursor.at;
        level.key = read_key(std::make_index_sequence<OTHER>());
        if (depth != 1 && !in_tensor()) level.key = OTHER;
        // Decoders disagree on which of two equal keys counts, so neither is chosen.
        if (level.key != OTHER && level.seen & 1u << level.key)
            cursor.fail("the key '" + std::string(KEYS[level.key]) + "' is repeated", start);
        level.seen |= 1u << level.key;
        cursor.next();
        if (!cursor.take(':')) cursor.expected("':'", cursor.at);
    }

    // True if the value opens an object or an array, whose members come next.
    bool value(const Level &level) {
        char c = cursor.next();
        if (c == 'n' && cursor.take("null")) return false;
        if (level.key == DATA && c != '{' && in_tensor()) {
            lift_data();
        } else if (c == '{' || c == '[') {
            open();
            return true;
        } else if (Number number; number.read(cursor)) {
            respell_if_whole(number);
        } else {
            skip_scalar();
        }
        return false;
    }

    // Some languages write every number as a float, so `2.0` becomes `2`, which the schema takes as a size.
    void respell_if_whole(const Number &number) {
        int64_t whole;
        if (std::all_of(number.digits, number.end, is_digit) || !number.to_integer(whole)) return;
        if (std::abs(double(whole)) >= 0x1p53) return;  // Its writer may have rounded it.
        envelope.append(copied, number.start - copied).append(std::to_string(whole));
        copied = number.end;
    }

    void skip_scalar() {
        if (cursor.peek() == '"')
            cursor.skip_string();
        else if (!Number().read(cursor) && !cursor.take("true") && !cursor.take("false"))
            cursor.expected("a JSON value", cursor.at);
    }

    void lift_data() {
        check_size();
        const char *start = cursor.at;
        size_t values = 1;
        if (cursor.peek() == '[')
            values = skip_array();
        else if (!cursor.take("NaN") && !cursor.take("Infinity") && !cursor.take("-Infinity"))
            skip_scalar();
        char text[64], *at = text, separator = '[';
        for (size_t number : {size_t(start - cursor.body), size_t(cursor.at - cursor.body), values}) {
            *at++ = separator;
            at = std::to_chars(at, at + 20, number).ptr;
            separator = ',';
        }
        *at++ = ']';
        envelope.append(copied, start - copied).append(text, at - text);
        copied = cursor.at;
    }

    // Returns the number of values. A tree has one more leaf than commas, and a leaf is a value or an empty array.
    size_t skip_array() {
        size_t commas = 0, empty_arrays = 0;
        int nesting = 0;
        do {
            commas += skip_to_structure();
            if (cursor.peek() == '"') {
                cursor.skip_string();
            } else if (cursor.take('[')) {
                if (++nesting > MAX_RANK) cursor.fail("the nesting is too deep", cursor.at - 1);
                empty_arrays += cursor.next() == ']';
            } else if (cursor.take(']')) {
                --nesting;
            } else {
                cursor.expected("a value or ']' in a tensor's data", cursor.at);
            }
        } while (nesting > 0);
        return commas + 1 - std::min(empty_arrays, commas + 1);
    }

    // Stops at a quote, bracket or brace, and returns the number of commas on the way.
    size_t skip_to_structure() {
        // GCC's vector extension becomes SSE2 or NEON. Setting bit 5 turns each bracket into its brace.
        typedef uint8_t Block __attribute__((vector_size(16)));
        typedef uint64_t Words __attribute__((vector_size(16)));
        const char *at = cursor.at, *end = cursor.end;
        size_t commas = 0;
        for (bool is_clear = true; is_clear && end - at >= 16;) {
            // Each byte counts the commas in its place, and is emptied before the sum of eight could overflow.
            Block counts = {};
            for (const char *last = at + std::min<ptrdiff_t>(end - at - 16, 30 * 16); at <= last; at += 16) {
                Block block = load<Block>(at), folded = block | 0x20;
                Words stops = Words((folded == '{') | (folded == '}') | (block == '"'));
                if (!(is_clear = !(stops[0] | stops[1]))) break;
                counts -= Block(block == ',');
            }
            commas += (Words(counts)[0] * 0x0101010101010101 >> 56) + (Words(counts)[1] * 0x0101010101010101 >> 56);
        }
        for (; at < end && *at != '"' && (*at | 0x20) != '{' && (*at | 0x20) != '}'; ++at) commas += *at == ',';
        cursor.at = at;
        return commas;
    }
};

}  // namespace tensor_json

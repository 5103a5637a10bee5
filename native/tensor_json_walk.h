// Finds the way around JSON that has no schema: a container's members, and the shape of nested arrays.
#pragma once

#include <vector>

#include "tensor_json_number.h"

namespace tensor_json {

struct Child {
    bool has_key;
    std::string key;
    size_t start, end;
};

// Checks the value at the cursor, and calls `visit(depth, key, start)` as each value in it ends, itself last. The
// outermost value has depth 0, and `key` points at a quote or is null.
template <class Visit>
void walk(Cursor &cursor, Visit visit) {
    struct Place {
        const char *key, *start;
    } places[2 * MAX_RANK + 1];
    auto closer = [&](int depth) { return *places[depth].start == '{' ? '}' : ']'; };
    for (int depth = 0;;) {
        Place &place = places[depth];
        place.key = nullptr;
        if (depth > 0 && closer(depth - 1) == '}') {
            if (cursor.next() != '"') cursor.expected("a key in double quotes", cursor.at);
            place.key = cursor.at;
            cursor.skip_string();
            cursor.next();
            if (!cursor.take(':')) cursor.expected("':'", cursor.at);
        }
        char c = cursor.next();
        place.start = cursor.at;
        if (c == '{' || c == '[') {
            if (depth == 2 * MAX_RANK) cursor.fail("the nesting is too deep", cursor.at);
            ++cursor.at;
            cursor.next();
            if (!cursor.take(closer(depth))) {
                ++depth;
                continue;
            }
        } else if (!skip_scalar(cursor) && !skip_non_finite(cursor)) {
            cursor.expected("a JSON value", cursor.at);
        }
        for (;; --depth) {
            visit(depth, places[depth].key, places[depth].start);
            cursor.next();
            if (depth == 0) {
                if (cursor.at != cursor.end) cursor.expected("nothing after the JSON value", cursor.at);
                return;
            }
            if (cursor.take(',')) break;
            if (!cursor.take(closer(depth - 1)))
                cursor.expected(closer(depth - 1) == '}' ? "',' or '}'" : "',' or ']'", cursor.at);
        }
    }
}

inline void find_children(Cursor cursor, size_t limit, std::vector<Child> &children) {
    if (cursor.next() != '{' && cursor.peek() != '[') cursor.expected("an object or an array", cursor.at);
    walk(cursor, [&](int depth, const char *key, const char *start) {
        if (depth != 1) return;
        if (children.size() == limit) cursor.fail("there are more than " + std::to_string(limit) + " items", start);
        std::string text(key ? start - key : 0, '\0');
        Sink sink{text.data(), text.size()};
        if (key) Cursor{cursor.body, key, cursor.end}.string(sink);
        text.resize(sink.size);
        children.push_back({key != nullptr, std::move(text), size_t(start - cursor.body), size_t(cursor.at - cursor.body)});
    });
}

// Takes each axis from the first array at its depth, and returns the number of values. Parsing checks the rest.
inline size_t infer_shape(Cursor cursor, Shape &shape) {
    for (Cursor ahead = cursor; ahead.next() == '['; ++ahead.at) {
        if (shape.rank == MAX_RANK) cursor.fail("the nesting is too deep", ahead.at);
        shape.add(0);
    }
    int open_axes = shape.rank;  // Those whose first array has not ended yet.
    size_t values = 0;
    walk(cursor, [&](int depth, const char *, const char *start) {
        open_axes = std::min(open_axes, depth);
        if (depth > 0 && depth == open_axes) ++shape.dims[depth - 1];
        values += *start != '[';
    });
    return values;
}

}  // namespace tensor_json

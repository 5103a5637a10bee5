// One tensor's JSON `data` to its bytes.
#pragma once

#include <type_traits>

#include "tensor_json_number.h"

namespace tensor_json {

template <class T>
class Parser {
  public:
    Parser(Cursor cursor, Datatype datatype, const Shape &shape, Sink sink)
        : cursor(cursor), datatype(datatype), shape(shape), sink(sink) {}

    // Returns the size of the tensor's bytes, whether or not the sink had room for them.
    size_t run() {
        size_t values = 1, elements = shape.elements();
        if (!cursor.take('[')) {
            element();
        } else if (cursor.next() == '[') {
            nested();
            values = elements;
        } else {
            values = row();
        }
        if (cursor.at != cursor.end) cursor.expected("the end of the data", cursor.at);
        if (values != elements)
            throw std::invalid_argument("shape " + shape.text() + " needs " + std::to_string(elements) +
                                        " values, but data has " + std::to_string(values));
        return sink.size;
    }

  private:
    static constexpr int64_t UNSEEN = -1;

    Cursor cursor;
    Datatype datatype;
    const Shape &shape;
    Sink sink;

    // Reads the values after a '[', and its ']'.
    size_t row() {
        size_t values = 0;
        if (cursor.next() != ']') {
            do {
                if constexpr (std::is_same_v<T, float>) values += usual_floats();
                cursor.next();
                element();
                ++values;
            } while (cursor.next() == ',' && cursor.take(','));
        }
        if (!cursor.take(']')) cursor.expected("',' or ']'", cursor.at);
        return values;
    }

    // Reads floats as nearly all writers spell them, such as `-0.25,`, with everything in registers. It stops before
    // any other value, and before the last, which are left to `element`.
    size_t usual_floats() {
        const char *at = cursor.at, *end = cursor.end;
        char *memory = sink.memory + std::min(sink.size, sink.room);
        size_t count = 0, room = (sink.room - std::min(sink.size, sink.room)) / sizeof(float);
        for (float value; count < room && end - at >= Number::USUAL_BYTES && Number::read_usual(at, value); ++count)
            std::memcpy(memory + count * sizeof value, &value, sizeof value);
        cursor.at = at;
        sink.size += count * sizeof(float);
        return count;
    }

    // Reads the arrays after the outermost '['.
    void nested() {
        const char *start = cursor.at - 1;
        Shape nesting = expected_nesting();
        if (nesting.rank < 2) misnested("it is nested", cursor.at);
        size_t lengths[MAX_RANK] = {};
        int axis = 0;
        for (;;) {
            while (axis < nesting.rank - 1 && cursor.next() != ']') {
                open_array();
                lengths[++axis] = 0;
            }
            if (axis == nesting.rank - 1) {
                if (cursor.next() == '[') misnested("it is nested more deeply", cursor.at);
                lengths[axis] = row();
            } else {
                ++cursor.at;
            }
            // An array of `axis` has just closed.
            for (;;) {
                if (nesting.dims[axis] == UNSEEN) nesting.dims[axis] = lengths[axis];
                if (lengths[axis] != size_t(nesting.dims[axis]))
                    misnested("axis " + std::to_string(axis) + " has length " + std::to_string(lengths[axis]),
                              cursor.at - 1);
                if (axis == 0) {
                    if (!differ_only_in_ones(nesting, shape)) misnested("it is nested as " + nesting.text(), start);
                    return;
                }
                ++lengths[--axis];
                cursor.next();
                if (cursor.take(',')) break;
                if (!cursor.take(']')) cursor.expected("',' or ']'", cursor.at);
            }
            if (cursor.next() == ']') cursor.expected("'['", cursor.at);
        }
    }

    // Axes of size 1 do not change the order of the values, so the data may have more or fewer of them than the shape.
    // Where it might, each axis takes its length from its first array. The cursor is at the second '['.
    Shape expected_nesting() const {
        Shape found;
        found.add(UNSEEN);
        for (Cursor ahead = cursor; found.rank < MAX_RANK && ahead.next() == '['; ++ahead.at) found.add(UNSEEN);
        auto has = [&](int64_t size) { return std::count(shape.dims, shape.dims + shape.rank, size) > 0; };
        return has(0) || (found.rank == shape.rank && !has(1)) ? shape : found;
    }

    static bool differ_only_in_ones(Shape one, Shape other) {
        return std::equal(one.dims, std::remove(one.dims, one.dims + one.rank, 1), other.dims,
                          std::remove(other.dims, other.dims + other.rank, 1));
    }

    void open_array() {
        if (!cursor.take('[')) misnested("it has " + cursor.excerpt(cursor.at) + " in place of an array", cursor.at);
    }

    [[noreturn]] void misnested(const std::string &problem, const char *where) const {
        cursor.fail("data must be flat or nested as shape " + shape.text() + ", but " + problem, where);
    }

    __attribute__((always_inline)) void element() {
        const char *start = cursor.at;
        if constexpr (std::is_same_v<T, std::string_view>) {
            if (cursor.peek() != '"') refuse("a string", start);
            size_t prefix = sink.size;
            sink.size += sizeof(uint32_t);
            cursor.string(sink);
            size_t length = sink.size - prefix - sizeof(uint32_t);
            if (length > UINT32_MAX) cursor.fail("a string is too long", start);
            uint32_t narrow = uint32_t(length);
            sink.put_at(prefix, &narrow, sizeof narrow);
        } else {
            T value;
            if constexpr (std::is_same_v<T, bool>) {
                value = cursor.take("true");
                if (!value && !cursor.take("false")) refuse("true or false", start);
            } else if constexpr (std::is_integral_v<T>) {
                Number number;
                if (!number.read(cursor) || !number.to_integer(value))
                    refuse("an integer from " + std::to_string(std::numeric_limits<T>::min()) + " to " +
                               std::to_string(std::numeric_limits<T>::max()),
                           start);
            } else if (Number number; number.read(cursor)) {
                value = T(std::is_same_v<T, float> ? number.to_float_precision() : number.to_double());
                if (is_infinite(value)) refuse("a number in range", start);
            } else {
                value = T(non_finite());
            }
            sink.put(&value, sizeof value);
        }
    }

    static bool is_infinite(T value) {
        if constexpr (std::is_floating_point_v<T>)
            return std::isinf(value);
        else
            return (value.bits & ~T::SIGN) == T::INFINITE;
    }

    double non_finite() {
        if (cursor.take("NaN")) return NAN;
        if (cursor.take("Infinity")) return INFINITY;
        if (cursor.take("-Infinity")) return -INFINITY;
        refuse("a number", cursor.at);
    }

    [[noreturn]] __attribute__((cold)) void refuse(const std::string &wanted, const char *where) const {
        cursor.expected(wanted + " for " + DATATYPE_NAMES[datatype], where);
    }
};

inline size_t parse_data(Cursor cursor, Datatype datatype, const Shape &shape, Sink sink) {
    return with_element_type(
        datatype, [&](auto element) { return Parser<decltype(element)>(cursor, datatype, shape, sink).run(); });
}

}  // namespace tensor_json

// Datatypes, shapes and the 16-bit floats, as the codec's other headers use them.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are copied as they lie in memory");

namespace tensor_json {

enum Datatype { BOOL, UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64, FP16, BF16, FP32, FP64, BYTES };

constexpr const char *DATATYPE_NAMES[] = {"BOOL",  "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16",
                                          "INT32", "INT64", "FP16",   "BF16",   "FP32",   "FP64", "BYTES"};
constexpr size_t ITEM_BYTES[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 0};

template <class T>
T load(const void *from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T>
void store(void *to, T value) {
    std::memcpy(to, &value, sizeof value);
}

// An IEEE 754 float of 16 bits. Compilers offer no such type on every target.
template <int FRACTION_BITS>
struct Float16 {
    static constexpr int BIAS = (1 << (14 - FRACTION_BITS)) - 1;
    static constexpr int ONE = 1 << FRACTION_BITS;
    static constexpr int SIGN = 0x8000;
    static constexpr int INFINITE = SIGN - ONE;

    uint16_t bits;

    Float16() = default;

    // Rounds once, to nearest even; going through float would round twice.
    explicit Float16(double value) {
        double size = std::fabs(value);
        int magnitude = std::isnan(value) ? INFINITE | ONE / 2 : INFINITE;
        int exponent = int(load<uint64_t>(&size) >> 52) - 1023;
        if (exponent <= BIAS) {
            if (exponent < 1 - BIAS) exponent = 1 - BIAS;
            // The leading one, and any carry out of the fraction, add themselves to the exponent field.
            magnitude = (exponent + BIAS - 1) * ONE + int(std::nearbyint(std::ldexp(size, FRACTION_BITS - exponent)));
        }
        bits = uint16_t(magnitude | (std::signbit(value) ? SIGN : 0));
    }

    explicit operator float() const {
        int magnitude = bits & ~SIGN, exponent = magnitude / ONE, fraction = magnitude % ONE;
        float size = magnitude > INFINITE    ? NAN
                     : magnitude == INFINITE ? INFINITY
                     : exponent == 0         ? std::ldexp(float(fraction), 1 - BIAS - FRACTION_BITS)
                                             : std::ldexp(float(ONE + fraction), exponent - BIAS - FRACTION_BITS);
        return bits & SIGN ? -size : size;
    }
};

// Calls `action` with a value of the element type: `std::string_view` for BYTES.
template <class Action>
auto with_element_type(Datatype datatype, Action action) {
    switch (datatype) {
        case BOOL: return action(bool{});
        case UINT8: return action(uint8_t{});
        case UINT16: return action(uint16_t{});
        case UINT32: return action(uint32_t{});
        case UINT64: return action(uint64_t{});
        case INT8: return action(int8_t{});
        case INT16: return action(int16_t{});
        case INT32: return action(int32_t{});
        case INT64: return action(int64_t{});
        case FP16: return action(Float16<10>{});
        case BF16: return action(Float16<7>{});
        case FP32: return action(float{});
        case FP64: return action(double{});
        default: return action(std::string_view{});
    }
}

constexpr int MAX_RANK = 32;
constexpr uint64_t MAX_ELEMENTS = uint64_t(1) << 32;
// An empty tensor's rows cost its sender nothing, yet each one takes a place in a batch.
constexpr int64_t MAX_EMPTY_ROWS = 65536;

struct Shape {
    int rank = 0;
    int64_t dims[MAX_RANK];

    void add(int64_t dim) {
        if (rank == MAX_RANK) throw std::invalid_argument("a shape has at most " + std::to_string(MAX_RANK) + " axes");
        dims[rank++] = dim;
    }

    std::string text() const {
        std::string result = "[";
        for (int axis = 0; axis < rank; ++axis) result += (axis ? "," : "") + std::to_string(dims[axis]);
        return result + "]";
    }

    // Throws for a shape that no tensor may have.
    size_t elements() const {
        uint64_t product = 1;
        bool empty = false;
        for (int axis = 0; axis < rank; ++axis) {
            if (dims[axis] < 0)
                throw std::invalid_argument("shape " + text() + " has a negative axis; give each axis its real size");
            if (dims[axis] == 0)
                empty = true;
            else if (__builtin_mul_overflow(product, uint64_t(dims[axis]), &product) || product > MAX_ELEMENTS)
                throw std::invalid_argument("shape " + text() + " is too large");
        }
        if (empty && dims[0] > MAX_EMPTY_ROWS)
            throw std::invalid_argument("shape " + text() + " is too large: an empty tensor has at most " +
                                        std::to_string(MAX_EMPTY_ROWS) + " rows");
        return empty ? 0 : product;
    }
};

}  // namespace tensor_json

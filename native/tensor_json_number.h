// JSON numbers to exact integers and correctly rounded floats.
#pragma once

#include <locale.h>

#include <charconv>
#include <cstdlib>
#include <limits>

#include "tensor_json_cursor.h"

namespace tensor_json {

// The exact decimal form of any double is shorter than this.
constexpr ptrdiff_t MAX_NUMBER_BYTES = 2047;

// A number in JSON's grammar. Its size is the digits, read as one integer, times ten to the power of `exponent`.
struct Number {
    const char *start, *end;
    const char *digits, *digits_end;  // There may be a decimal point between them.
    uint64_t mantissa = 0;            // The digits as an integer, if `fits`.
    int exponent = 0;
    bool negative, fits;

    // Reads at the cursor. False if the text there is no number.
    __attribute__((always_inline)) bool read(Cursor &cursor) {
        const char *at = start = cursor.at, *limit = cursor.end;
        negative = at < limit && *at == '-';
        digits = at += negative;
        for (; at < limit && is_digit(*at); ++at) mantissa = mantissa * 10 + (*at - '0');
        ptrdiff_t count = at - digits;
        if (count == 0 || (count > 1 && *digits == '0')) return false;
        if (at < limit && *at == '.') {
            const char *fraction = ++at;
            for (; limit - at >= 8 && count_digits(at) == 8; at += 8) add_digits(at, 8);
            for (; at < limit && is_digit(*at); ++at) mantissa = mantissa * 10 + (*at - '0');
            if (at == fraction) return false;
            count += at - fraction;
            exponent = -int(std::min(at - fraction, MAX_NUMBER_BYTES));
        }
        digits_end = at;
        if (at < limit && (*at | 0x20) == 'e') {
            bool down = ++at < limit && *at == '-';
            at += at < limit && (*at == '-' || *at == '+');
            if (at == limit || !is_digit(*at)) return false;
            int written = 0;
            for (; at < limit && is_digit(*at); ++at) written = std::min(written * 10 + (*at - '0'), 100000);
            exponent += down ? -written : written;
        }
        if (at - start > MAX_NUMBER_BYTES) cursor.fail("a number is too long", start);
        for (const char *c = digits; count > 19 && (*c == '0' || *c == '.'); ++c) count -= *c == '0';
        fits = count <= 19;
        cursor.at = end = at;
        return true;
    }

    // The most that `read_usual` looks at.
    static constexpr ptrdiff_t USUAL_BYTES = 32;

    // Moves past an optional space, a number with one to three whole digits and no exponent, and a comma, if that is
    // what comes and its first 16 decimals settle its value. No branch depends on the count of decimals.
    __attribute__((always_inline)) static bool read_usual(const char *&from, float &value) {
        Number number;
        const char *at = from;
        if (*at == ' ') ++at;
        at += number.negative = *at == '-';
        const char *first = at;
        for (; at < first + 3 && is_digit(*at); ++at) number.mantissa = number.mantissa * 10 + (*at - '0');
        if (at == first || (*first == '0' && at > first + 1)) return false;
        if (*at == ',') return value = float(number.estimate()), from = at + 1, true;
        if (*at != '.') return false;
        int high = count_digits(++at), low = count_digits(at + 8) & -(high >> 3);
        int ignored = count_digits(at + 16) & -(low >> 3);
        number.add_digits(at, high);
        number.add_digits(at + 8, low);
        number.exponent = -(high + low);
        at += high + low + ignored;
        // The ignored digits are then under 2^-40 of the value, which is 2^13 units in the last place at most.
        bool is_close = (ignored == 0) | (number.mantissa >> 40 != 0);
        double estimate = number.estimate();
        if (!((high != 0) & (*at == ',') & is_close & settles_float(estimate, 1 << 14))) return false;
        value = float(estimate);
        from = at + 1;
        return true;
    }

    // False unless the number is whole and in the range of T.
    template <class T>
    bool to_integer(T &value) const {
        uint64_t size = mantissa;
        if (!(fits && exponent == 0) && !whole_size(size)) return false;
        using Limits = std::numeric_limits<T>;
        if (size > (negative ? 0 - uint64_t(Limits::min()) : uint64_t(Limits::max()))) return false;
        value = T(negative ? 0 - size : size);
        return true;
    }

    // The nearest double, or an infinity.
    double to_double() const { return can_estimate() && mantissa <= uint64_t(1) << 53 ? estimate() : convert(); }

    // A double that rounds to the same float as `to_double` does.
    double to_float_precision() const {
        if (!can_estimate()) return convert();
        // The estimate is off by two units in the last place at most.
        double value = estimate();
        return settles_float(value, 4) ? value : to_double();
    }

  private:
    // An error of this many units in the last place changes the float only if the 29 bits that a float lacks are
    // that near half way. No estimate is small enough to be a subnormal float.
    static bool settles_float(double estimate, uint64_t error) {
        return (load<uint64_t>(&estimate) & ((1 << 29) - 1)) - ((1 << 28) - error) > 2 * error;
    }

    // How many digits eight bytes begin with.
    static int count_digits(const char *at) {
        uint64_t word = load<uint64_t>(at);
        uint64_t others = ((word + 0x4646464646464646) | (word - 0x3030303030303030)) & 0x8080808080808080;
        return (__builtin_ctzll(others >> 7 | uint64_t(1) << 63) + 1) >> 3;
    }

    // Puts the first `count` of eight bytes, which are digits, after those of the mantissa.
    void add_digits(const char *at, int count) {
        static constexpr uint32_t SCALES[] = {1, 10, 100, 1000, 10000, 100000, 1000000, 10000000, 100000000};
        uint64_t digits = (load<uint64_t>(at) & 0x0F0F0F0F0F0F0F0F) << (32 - 4 * count) << (32 - 4 * count);
        uint64_t pairs = (digits * (1 + (10 << 8)) >> 8) & 0x00FF00FF00FF00FF;
        uint64_t fours = (pairs * (1 + (100 << 16)) >> 16) & 0x0000FFFF0000FFFF;
        mantissa = mantissa * SCALES[count] + (fours * (1 + (uint64_t(10000) << 32)) >> 32);
    }

    bool can_estimate() const { return fits && exponent >= -22 && exponent <= 22; }

    // Each of these powers is exact, so the result is correctly rounded whenever the mantissa is exact too.
    double estimate() const {
        static constexpr double POWERS[] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                            1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
        double size = exponent < 0 ? double(mantissa) / POWERS[-exponent] : double(mantissa) * POWERS[exponent];
        // Signs in real data are random, so a branch here would be mispredicted half of the time.
        uint64_t bits = load<uint64_t>(&size) | uint64_t(negative) << 63;
        return load<double>(&bits);
    }

    __attribute__((noinline)) double convert() const {
        double value;
        if (std::from_chars(start, end, value).ec == std::errc()) return value;
        // from_chars reports overflow and underflow alike, and in GCC 11 subnormals too, and gives no value.
        static const locale_t c_locale = newlocale(LC_ALL_MASK, "C", nullptr);
        return strtod_l(std::string(start, end).c_str(), nullptr, c_locale);
    }

    __attribute__((noinline)) bool whole_size(uint64_t &size) const {
        const char *last = digits_end;
        int zeros = exponent;
        for (; last > digits && (last[-1] == '0' || last[-1] == '.'); --last) zeros += last[-1] == '0';
        size = 0;
        if (last == digits) return true;
        if (zeros < 0) return false;
        for (const char *c = digits; c < last; ++c)
            if (*c != '.' && (__builtin_mul_overflow(size, 10, &size) || __builtin_add_overflow(size, *c - '0', &size)))
                return false;
        for (; zeros > 0; --zeros)
            if (__builtin_mul_overflow(size, 10, &size)) return false;
        return true;
    }
};

}  // namespace tensor_json

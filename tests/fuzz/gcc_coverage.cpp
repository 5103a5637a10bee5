// Gives libFuzzer the coverage of code built by GCC, so that fuzzing needs no Clang.
// GCC can only call a function in each basic block; libFuzzer reads a table of counters.

#include <cstddef>
#include <cstdint>

extern "C" {

void __sanitizer_cov_8bit_counters_init(uint8_t *start, uint8_t *end);
void __sanitizer_cov_pcs_init(const uintptr_t *start, const uintptr_t *end);

constexpr size_t SLOT_BITS = 15, SLOTS = 1 << SLOT_BITS;
static uint8_t counters[SLOTS];
static uintptr_t addresses[2 * SLOTS];  // An address and flags for each counter.

__attribute__((constructor)) static void register_counters() {
    __sanitizer_cov_8bit_counters_init(counters, counters + SLOTS);
    __sanitizer_cov_pcs_init(addresses, addresses + 2 * SLOTS);
}

// Hidden, because libFuzzer has a function of this name that only exits.
__attribute__((visibility("hidden"))) void __sanitizer_cov_trace_pc() {
    uintptr_t address = uintptr_t(__builtin_return_address(0));
    size_t slot = (address - uintptr_t(counters)) * 0x9E3779B97F4A7C15 >> (64 - SLOT_BITS);
    addresses[2 * slot] = address;
    ++counters[slot];
}
}

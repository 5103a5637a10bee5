// The layout of the memory through which the front and one worker pass messages.
#pragma once

#include <atomic>
#include <cstdint>

constexpr uint32_t BOX_BYTES = 8000;

// One direction. Message n lies in box n % 2. A side never has more than two unanswered, so a box is always free.
//
// No wake-up is lost: the writer stores `number` and then loads `reader_core`, and a reader that is about to sleep
// stores `reader_core` and then loads `number`. All four are sequentially consistent, so on any processor at least one
// side sees the other's store. Release and acquire alone would let both miss.
struct Mailbox {
    struct alignas(64) Box {
        std::atomic<uint32_t> number, size;
        char data[BOX_BYTES];
    } boxes[2];
    // 0 while the reader must be woken for a message; otherwise one more than the core that it was last seen on.
    alignas(64) std::atomic<uint32_t> reader_core;
};
static_assert(std::atomic<uint32_t>::is_always_lock_free, "a lock could not be shared between processes");

// Leaves the core's resources to its other hardware thread for a moment.
inline void relax() {
#if defined(__x86_64__)
    for (int turn = 0; turn < 8; turn++) __builtin_ia32_pause();
#elif defined(__aarch64__)
    for (int turn = 0; turn < 8; turn++) asm volatile("isb");
#endif
}

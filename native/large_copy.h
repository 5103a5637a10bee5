// Copies a block that is too large to stay in a processor's cache.
#pragma once

#include <cstdint>
#include <cstring>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

// An ordinary store first reads the line that it overwrites. glibc avoids that only past most of the host's whole
// cache, which is hundreds of MiB on a server, however small a share of it this machine has.
inline void large_copy(char *target, const char *source, size_t size) {
#ifdef __SSE2__
    if (size >= 8 << 20) {
        size_t at = -reinterpret_cast<uintptr_t>(target) % 64;
        memcpy(target, source, at);
        for (; at + 16 <= size; at += 16) {
            __m128i piece = _mm_loadu_si128(reinterpret_cast<const __m128i *>(source + at));
            _mm_stream_si128(reinterpret_cast<__m128i *>(target + at), piece);
        }
        _mm_sfence();
        target += at, source += at, size -= at;
    }
#endif
    memcpy(target, source, size);
}

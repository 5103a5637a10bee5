// The soft RLIMIT_DATA, and a handler for a failed `new` that raises it a little.
#pragma once

#include <sys/mman.h>
#include <sys/resource.h>

#include <atomic>
#include <cstdint>
#include <new>

inline std::atomic<uint64_t> highest_bytes;

// `new` tries again when this returns. It is not told the size, so it helps only when less is left than it can add:
// a region that was far too large must not use up what its table will need. Each call leaves a quarter for the next.
inline void overdraw() {
    rlimit limit;
    if (getrlimit(RLIMIT_DATA, &limit) || limit.rlim_cur + 65536 > highest_bytes) throw std::bad_alloc();
    const uint64_t left_bytes = highest_bytes - limit.rlim_cur;
    void *probe = mmap(nullptr, left_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (probe != MAP_FAILED) munmap(probe, left_bytes);
    limit.rlim_cur += left_bytes / 4 * 3;
    if (probe != MAP_FAILED || setrlimit(RLIMIT_DATA, &limit)) throw std::bad_alloc();
}

inline int set_limits(uint64_t size_bytes, uint64_t with_overdraft_bytes) {
    rlimit limit;
    if (getrlimit(RLIMIT_DATA, &limit)) return -1;
    limit.rlim_cur = size_bytes;
    highest_bytes = with_overdraft_bytes;
    std::set_new_handler(overdraw);
    return setrlimit(RLIMIT_DATA, &limit);
}

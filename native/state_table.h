// The layout of one row of the state table, and the thread that keeps a child's heartbeat.
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>

// Every field is one lock-free word with one writer, and means something by itself. So a reader never retries, and a
// writer that dies between two stores leaves nothing torn.
enum Field {
    // Written by the supervisor.
    PID, STATE, DEVICE, HAS_LOADED, RECOVERING_SINCE,
    // Written by the child, and by the supervisor only while there is no child.
    HEARTBEAT, BUSY_SINCE, RUNS_BEGUN, MEMORY_BYTES,
    FIELD_COUNT
};

struct RowData {
    std::atomic<int64_t> fields[FIELD_COUNT];

    int64_t get(Field field) const { return fields[field].load(std::memory_order_acquire); }
    void set(Field field, int64_t value) { fields[field].store(value, std::memory_order_release); }
};
static_assert(std::atomic<int64_t>::is_always_lock_free, "a lock could not be shared between processes");

inline int64_t monotonic_ns() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return int64_t{now.tv_sec} * 1000000000 + now.tv_nsec;
}

// It needs no GIL, so a silent heart means a frozen process and never a long call.
inline void *beat(void *argument) {
    auto *row = static_cast<RowData *>(argument);
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    const int statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    for (;;) {
        row->set(HEARTBEAT, monotonic_ns());
        char text[128] = {};
        long long resident_pages;
        if (pread(statm, text, sizeof text - 1, 0) > 0 && sscanf(text, "%*s %lld", &resident_pages) == 1)
            row->set(MEMORY_BYTES, resident_pages * sysconf(_SC_PAGESIZE));
        usleep(250000);
    }
}

inline int start_beating(RowData *row) {
    pthread_t thread;
    const int error = pthread_create(&thread, nullptr, beat, row);
    return error ? error : pthread_detach(thread);
}

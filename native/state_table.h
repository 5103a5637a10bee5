// The layout of one row of the state table, and the thread that keeps a child's heartbeat.
#pragma once

#include <fcntl.h>
#include <linux/futex.h>
#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>

// Every field is one lock-free word with one writer, and means something by itself. So a reader never retries, and a
// writer that dies between two stores leaves nothing torn.
enum Field {
    // Written by the supervisor.
    PID, STATE, DEVICE, HAS_LOADED, RECOVERING_SINCE, RECALLED_RUN, LOAD_LIMIT, ALLOWANCE,
    // Written by the child, and by the supervisor only while there is no child.
    HEARTBEAT, BUSY_SINCE, RUNS_BEGUN, MEMORY_BYTES, LOAD_PEAK, APPLIED, TAKEN,
    FIELD_COUNT
};

struct RowData {
    std::atomic<int64_t> fields[FIELD_COUNT];
    // The id of the child's heartbeat thread, which the kernel replaces with a mark when that thread ends.
    std::atomic<uint32_t> life;

    bool has_died() const { return life.load(std::memory_order_acquire) & FUTEX_OWNER_DIED; }
    void forget_life() { life.store(0, std::memory_order_release); }
    int64_t get(Field field) const { return fields[field].load(std::memory_order_acquire); }
    void set(Field field, int64_t value) { fields[field].store(value, std::memory_order_release); }
};
static_assert(std::atomic<int64_t>::is_always_lock_free, "a lock could not be shared between processes");

inline int64_t monotonic_ns() {
    timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return int64_t{now.tv_sec} * 1000000000 + now.tv_nsec;
}

// An exit is reported only after the process's memory is torn down, which is slow for a large model. A robust futex is
// marked before that. Nobody waits on this one. Where the call is refused, the exit is all there is.
inline void mark_at_death(RowData *row) {
    static thread_local robust_list_head head;
    static thread_local robust_list entry;
    head.list.next = &entry;
    entry.next = &head.list;
    head.futex_offset = reinterpret_cast<intptr_t>(&row->life) - reinterpret_cast<intptr_t>(&entry);
    row->life.store(syscall(SYS_gettid), std::memory_order_release);
    syscall(SYS_set_robust_list, &head, sizeof head);
}

// It needs no GIL, so a silent heart means a frozen process and never a long call.
//
// It also ends a load that outgrows its limit. That goes by the pages in use, because libraries map much more than they
// touch as they start, and a cap on mappings would fail loads that fit.
inline void *beat(void *argument) {
    auto *row = static_cast<RowData *>(argument);
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    mark_at_death(row);
    const int statm = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
    for (int64_t first_bytes = 0;;) {
        row->set(HEARTBEAT, monotonic_ns());
        const int64_t limit_bytes = row->get(LOAD_LIMIT);
        char text[128] = {};
        long long resident, shared;
        if (pread(statm, text, sizeof text - 1, 0) > 0 && sscanf(text, "%*s %lld %lld", &resident, &shared) == 2) {
            const int64_t page_bytes = sysconf(_SC_PAGESIZE), own_bytes = (resident - shared) * page_bytes;
            row->set(MEMORY_BYTES, resident * page_bytes);
            if (!first_bytes) first_bytes = own_bytes;
            const int64_t grown_bytes = own_bytes - first_bytes;
            if (limit_bytes && grown_bytes > row->get(LOAD_PEAK)) row->set(LOAD_PEAK, grown_bytes);
            if (limit_bytes && grown_bytes > limit_bytes) _exit(1);
        }
        usleep(limit_bytes ? 4000 : 250000);
    }
}

inline int start_beating(RowData *row) {
    pthread_t thread;
    const int error = pthread_create(&thread, nullptr, beat, row);
    return error ? error : pthread_detach(thread);
}

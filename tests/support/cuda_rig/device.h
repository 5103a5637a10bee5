// The rig's device: memory, streams, events and graphs, with CUDA's ordering rules and nothing of its speed.
//
// Work that is put on a stream does not run until someone waits for it, and then only as much of it as that wait is
// entitled to. So a missing wait reads stale memory every time, where a real card would do so now and then.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

enum Status {
    OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_KERNEL_IMAGE = 209, NOT_READY = 600, ILLEGAL_ADDRESS = 700,
    NOT_SUPPORTED = 801, NOT_WHILE_CAPTURING = 900,
};

using Work = std::function<void()>;
using Graph = std::vector<Work>;

struct Stream {
    int number = 0;
    // A blocking stream is also waited for by copies that name no stream.
    bool blocking = true;
    std::deque<Work> queue;
    uint64_t queued = 0, done = 0;
    Graph *capture = nullptr;
};

// A position in a stream.
struct Event {
    Stream *stream = nullptr;
    uint64_t position = 0;
    int queries = 0;
};

inline std::recursive_mutex device_lock;
#define LOCKED std::lock_guard<std::recursive_mutex> held(device_lock)

inline Stream null_stream;
inline std::vector<Stream *> streams{&null_stream};
// By start, with their sizes.
inline std::map<uintptr_t, size_t> device_blocks, locked_blocks;
inline size_t used_bytes;
inline int sticky_error, last_error;

inline long setting(const char *name, long otherwise = 0) {
    const char *value = getenv(name);
    return value ? atol(value) : otherwise;
}

inline size_t total_bytes() { return static_cast<size_t>(setting("RIG_MEMORY_MIB", 16384)) << 20; }

inline void trace(const char *format, ...) {
    static FILE *file = getenv("RIG_TRACE") ? fopen(getenv("RIG_TRACE"), "ae") : nullptr;
    if (!file) return;
    va_list arguments;
    va_start(arguments, format);
    vfprintf(file, format, arguments);
    va_end(arguments);
    fputc('\n', file);
    fflush(file);
}

inline bool is_held() { return getenv("RIG_HOLD") && access(getenv("RIG_HOLD"), F_OK) == 0; }

// The handles 1 and 2 are CUDA's other names for the default stream.
inline Stream &stream_of(void *handle) {
    return reinterpret_cast<uintptr_t>(handle) <= 2 ? null_stream : *static_cast<Stream *>(handle);
}

inline bool is_capturing() {
    for (Stream *stream : streams)
        if (stream->capture) return true;
    return false;
}

inline int enqueue(Stream &stream, Work work) {
    if (stream.capture) {
        stream.capture->push_back(std::move(work));
    } else {
        stream.queue.push_back(std::move(work));
        stream.queued++;
    }
    return OK;
}

inline int run_until(Stream &stream, uint64_t position) {
    if (stream.capture && position == stream.queued) return last_error = NOT_WHILE_CAPTURING;
    while (stream.done < position && is_held()) usleep(1000);
    while (stream.done < position) {
        Work work = std::move(stream.queue.front());
        stream.queue.pop_front();
        stream.done++;
        work();
    }
    return sticky_error;
}

inline int drain(Stream &stream) { return run_until(stream, stream.queued); }

inline int drain_all(bool only_blocking) {
    int status = OK;
    for (Stream *stream : streams)
        if (stream->blocking || !only_blocking) status = drain(*stream) ?: status;
    return status;
}

enum Overlap { OUTSIDE, INSIDE, STRADDLES };

inline Overlap locate(const std::map<uintptr_t, size_t> &blocks, const void *pointer, size_t size) {
    auto start = reinterpret_cast<uintptr_t>(pointer);
    auto next = blocks.upper_bound(start);
    if (next == blocks.begin()) return OUTSIDE;
    auto [base, length] = *--next;
    return start >= base + length ? OUTSIDE : start + size <= base + length ? INSIDE : STRADDLES;
}

inline int allocate(void **pointer, size_t size) {
    if (is_capturing()) return last_error = NOT_WHILE_CAPTURING;
    if (used_bytes + size > total_bytes()) return last_error = OUT_OF_MEMORY;
    *pointer = mmap(nullptr, size ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    device_blocks[reinterpret_cast<uintptr_t>(*pointer)] = size;
    trace("allocate bytes=%zu used=%zu", size, used_bytes += size);
    return OK;
}

inline int release(void *pointer) {
    auto block = device_blocks.find(reinterpret_cast<uintptr_t>(pointer));
    if (block == device_blocks.end()) return pointer ? INVALID_VALUE : OK;
    drain_all(false);
    trace("free bytes=%zu used=%zu", block->second, used_bytes -= block->second);
    munmap(pointer, block->second ?: 1);
    device_blocks.erase(block);
    return OK;
}

// With RIG_BLANK nothing is ever written to the device, so a model of any size answers zeros at once.
inline bool computes() { return !setting("RIG_BLANK"); }

// As on a card, pageable memory is read before the call returns, and a copy into it is waited for.
inline int copy(void *target, const void *source, size_t size, Stream &stream) {
    if (!size) return OK;
    Overlap to = locate(device_blocks, target, size), from = locate(device_blocks, source, size);
    Overlap locked = to && from ? INSIDE : locate(locked_blocks, to ? source : target, size);
    if (to == STRADDLES || from == STRADDLES || locked == STRADDLES) return last_error = INVALID_VALUE;
    const char *kind = to && from ? "copy_on_device" : to ? "copy_in" : "copy_out";
    trace("%s stream=%d bytes=%zu locked=%d", kind, stream.number, size, locked);
    if (to && !computes()) return sticky_error;
    if (to && !locked) {
        auto bytes = static_cast<const char *>(source);
        enqueue(stream, [target, staged = std::string(bytes, size)] { memcpy(target, staged.data(), staged.size()); });
    } else {
        enqueue(stream, [=] { memmove(target, source, size); });
    }
    return locked || to ? sticky_error : drain(stream);
}

// The rig's CUDA runtime and driver. The two have the same streams, events and status codes.
#include "device.h"

extern "C" {

// The card.

static int capability() { return setting("RIG_CAPABILITY", 86); }

int cudaGetDeviceCount(int *count) { return *count = setting("RIG_GPUS", 1), OK; }
static thread_local int current_device;
int cudaGetDevice(int *device) { return *device = current_device, OK; }
int cudaSetDevice(int device) { return current_device = device, OK; }
int cudaDriverGetVersion(int *version) { return *version = 13000, OK; }
int cudaRuntimeGetVersion(int *version) { return *version = 13000, OK; }
int cudaMemGetInfo(size_t *free, size_t *total) { return *total = total_bytes(), *free = *total - used_bytes, OK; }

int cudaDeviceGetAttribute(int *value, int attribute, int) {
    const std::map<int, int> known{{1, 1024}, {10, 32}, {16, 16}, {75, capability() / 10}, {76, capability() % 10}};
    return *value = known.count(attribute) ? known.at(attribute) : 1, OK;
}

// By their offsets in CUDA 13's cudaDeviceProp, so that the rig builds without CUDA's headers.
int cudaGetDeviceProperties(char *properties, int) {
    memset(properties, 0, 1008);
    strcpy(properties, "Test rig");
    *reinterpret_cast<size_t *>(properties + 288) = total_bytes();
    const std::pair<int, int> fields[] = {
        {296, 49152}, {308, 32}, {320, 1024},              // Shared memory, warp size, threads in a block.
        {324, 1024}, {328, 1024}, {332, 64},               // The largest block.
        {336, INT32_MAX}, {340, 65535}, {344, 65535},      // The largest grid.
        {360, capability() / 10}, {364, capability() % 10},
        {384, 16}, {604, 1536},                            // Multiprocessors, and the threads of each.
    };
    for (auto [offset, value] : fields) *reinterpret_cast<int *>(properties + offset) = value;
    return OK;
}

int cuDeviceGetCount(int *count) { return cudaGetDeviceCount(count); }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }
int cuDeviceGetName(char *name, int, int) { return strcpy(name, "Test rig"), OK; }
int cuDeviceGetAttribute(int *value, int attribute, int) { return cudaDeviceGetAttribute(value, attribute, 0); }
int cuDriverGetVersion(int *version) { return cudaDriverGetVersion(version); }
int cuMemGetInfo_v2(size_t *free, size_t *total) { return cudaMemGetInfo(free, total); }
int cuDeviceTotalMem_v2(size_t *total, int) { return *total = total_bytes(), OK; }
int cuDevicePrimaryCtxRetain(void **context, int) { return *context = &null_stream, OK; }
int cuCtxGetCurrent(void **context) { return *context = &null_stream, OK; }

// Errors.

int cudaPeekAtLastError() { return sticky_error ?: last_error; }
int cudaGetLastError() { return sticky_error ?: std::exchange(last_error, OK); }

const char *cudaGetErrorString(int status) {
    switch (status) {
        case OUT_OF_MEMORY: return "out of memory";
        case NO_KERNEL_IMAGE: return "no kernel image is available for execution on the device";
        case ILLEGAL_ADDRESS: return "an illegal memory access was encountered";
        case NOT_SUPPORTED: return "operation not supported";
        case NOT_WHILE_CAPTURING: return "operation not permitted when stream is capturing";
        default: return "invalid argument";
    }
}
const char *cudaGetErrorName(int) { return "cudaError"; }
int cuGetErrorString(int status, const char **text) { return *text = cudaGetErrorString(status), OK; }

// Memory.

int cudaMalloc(void **pointer, size_t size) { LOCKED; return allocate(pointer, size); }
int cudaFree(void *pointer) { LOCKED; return release(pointer); }
int cuMemAlloc_v2(void **pointer, size_t size) { return cudaMalloc(pointer, size); }
int cuMemFree_v2(void *pointer) { return cudaFree(pointer); }

int cudaMallocHost(void **pointer, size_t size) {
    LOCKED;
    if (posix_memalign(pointer, 4096, size)) return OUT_OF_MEMORY;
    return locked_blocks[reinterpret_cast<uintptr_t>(*pointer)] = size, OK;
}
int cudaHostAlloc(void **pointer, size_t size, unsigned) { return cudaMallocHost(pointer, size); }

int cudaFreeHost(void *pointer) {
    LOCKED;
    drain_all(false);
    locked_blocks.erase(reinterpret_cast<uintptr_t>(pointer));
    return free(pointer), OK;
}

int cuMemHostRegister_v2(void *pointer, size_t size, unsigned) {
    LOCKED;
    if (setting("RIG_REFUSE_LOCKING")) return NOT_SUPPORTED;
    if (locate(locked_blocks, pointer, size)) return INVALID_VALUE;
    trace("lock bytes=%zu", size);
    return locked_blocks[reinterpret_cast<uintptr_t>(pointer)] = size, OK;
}

int cuMemHostUnregister(void *pointer) {
    LOCKED;
    trace("unlock");
    return locked_blocks.erase(reinterpret_cast<uintptr_t>(pointer)) ? OK : INVALID_VALUE;
}

int cudaMemcpyAsync(void *target, const void *source, size_t size, int, void *stream) {
    LOCKED;
    return copy(target, source, size, stream_of(stream));
}

int cudaMemcpy(void *target, const void *source, size_t size, int) {
    LOCKED;
    return drain_all(true) ?: copy(target, source, size, null_stream) ?: drain(null_stream);
}

#define DRIVER_COPY(name) \
    int name(void *to, const void *from, size_t size, void *stream) { return cudaMemcpyAsync(to, from, size, 0, stream); }
DRIVER_COPY(cuMemcpyHtoDAsync_v2)
DRIVER_COPY(cuMemcpyDtoHAsync_v2)
DRIVER_COPY(cuMemcpyDtoDAsync_v2)

int cudaMemsetAsync(void *pointer, int value, size_t size, void *stream) {
    LOCKED;
    return computes() ? enqueue(stream_of(stream), [=] { memset(pointer, value, size); }) : OK;
}
int cudaMemset(void *pointer, int value, size_t size) { return cudaMemsetAsync(pointer, value, size, nullptr); }

// Streams and events.

int cudaStreamCreateWithFlags(Stream **stream, unsigned flags) {
    LOCKED;
    *stream = new Stream;
    (*stream)->number = streams.size(), (*stream)->blocking = !(flags & 1);
    return streams.push_back(*stream), OK;
}
int cudaStreamCreate(Stream **stream) { return cudaStreamCreateWithFlags(stream, 0); }
int cudaStreamCreateWithPriority(Stream **stream, unsigned flags, int) { return cudaStreamCreateWithFlags(stream, flags); }
int cuStreamCreate(Stream **stream, unsigned flags) { return cudaStreamCreateWithFlags(stream, flags); }

int cudaStreamSynchronize(void *stream) {
    LOCKED;
    trace("synchronize stream=%d", stream_of(stream).number);
    return &stream_of(stream) == &null_stream ? drain_all(true) : drain(stream_of(stream));
}
int cudaStreamQuery(void *stream) { return cudaStreamSynchronize(stream); }
int cudaDeviceSynchronize() { LOCKED; trace("synchronize_device"); return drain_all(false); }
int cuCtxSynchronize() { return cudaDeviceSynchronize(); }

int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *argument) {
    LOCKED;
    return enqueue(stream_of(stream), [=] { function(argument); });
}

int cudaEventCreate(Event **event) { return *event = new Event, OK; }
int cudaEventCreateWithFlags(Event **event, unsigned) { return cudaEventCreate(event); }
int cuEventCreate(Event **event, unsigned) { return cudaEventCreate(event); }

int cudaEventRecord(Event *event, void *handle) {
    LOCKED;
    Stream &stream = stream_of(handle);
    return *event = Event{&stream, stream.queued}, sticky_error;
}
int cuEventRecord(Event *event, void *stream) { return cudaEventRecord(event, stream); }

int cudaStreamWaitEvent(void *stream, Event *event, unsigned) {
    LOCKED;
    if (!event->stream || setting("RIG_DROP_WAITS")) return OK;
    trace("wait stream=%d for=%d", stream_of(stream).number, event->stream->number);
    return enqueue(stream_of(stream), [at = *event] { run_until(*at.stream, at.position); });
}
int cuStreamWaitEvent(void *stream, Event *event, unsigned flags) { return cudaStreamWaitEvent(stream, event, flags); }

int cudaEventSynchronize(Event *event) {
    LOCKED;
    if (!event->stream) return OK;
    int status = run_until(*event->stream, event->position);
    return trace("event_reached stream=%d", event->stream->number), status;
}
int cuEventSynchronize(Event *event) { return cudaEventSynchronize(event); }

// Asking is not waiting: the first answer is always "not yet".
int cudaEventQuery(Event *event) {
    LOCKED;
    if (!event->stream || event->stream->done >= event->position) return sticky_error;
    return is_held() || !event->queries++ ? NOT_READY : run_until(*event->stream, event->position);
}
int cuEventQuery(Event *event) { return cudaEventQuery(event); }

// Graphs. A replay uses the addresses that were captured.

int cudaStreamBeginCapture(void *stream, int) {
    LOCKED;
    trace("capture stream=%d", stream_of(stream).number);
    return stream_of(stream).capture = new Graph, OK;
}

int cudaStreamEndCapture(void *stream, Graph **graph) {
    LOCKED;
    return *graph = std::exchange(stream_of(stream).capture, nullptr), OK;
}

int cudaStreamIsCapturing(void *stream, int *status) { return *status = stream_of(stream).capture != nullptr, OK; }
int cudaGraphInstantiate(Graph **executable, Graph *graph) { return *executable = graph, OK; }

int cudaGraphLaunch(Graph *graph, void *stream) {
    LOCKED;
    trace("graph stream=%d steps=%zu", stream_of(stream).number, graph->size());
    if (!setting("RIG_DROP_GRAPHS"))
        for (const Work &work : *graph) enqueue(stream_of(stream), work);
    return sticky_error;
}
}

// What the rig computes: matrix products, Relu, and casts between FP32 and FP16. Every other kernel does nothing.
#include <algorithm>

#include "device.h"

// A product with this value in it breaks the device, as a wild address does.
constexpr float TRIGGER = 777777;

// FP16 by hand, since older compilers have no type for it. Values too small for a normal one become zero.
struct Half {
    uint16_t bits;
    Half(float value) {
        uint32_t raw;
        memcpy(&raw, &value, 4);
        int magnitude = static_cast<int>(((raw & 0x7fffffff) + 0x1000) >> 13) - (112 << 10);
        bits = (raw >> 16 & 0x8000) | (magnitude < 0x400 ? 0 : std::min(magnitude, 0x7c00));
    }
    operator float() const {
        uint32_t magnitude = bits & 0x7fff;
        uint32_t raw = magnitude < 0x400 ? 0 : magnitude >= 0x7c00 ? 0x7f800000 : (magnitude + (112 << 10)) << 13;
        raw |= static_cast<uint32_t>(bits & 0x8000) << 16;
        float value;
        return memcpy(&value, &raw, 4), value;
    }
};

static float to_tf32(float value) {
    uint32_t raw;
    memcpy(&raw, &value, 4);
    raw = (raw + 0x1000) & ~0x1fffu;
    return memcpy(&value, &raw, 4), value;
}

struct Blas {
    void *stream = nullptr;
    int math_mode = 0;
};

template <typename T>
static int multiply(Blas *blas, bool a_turned, bool b_turned, int m, int n, int k, float alpha, const T *a, int a_step,
                    const T *b, int b_step, float beta, T *c, int c_step) {
    LOCKED;
    bool tf32 = blas->math_mode == 3 && setting("RIG_CAPABILITY", 86) >= 80;
    trace("multiply stream=%d bits=%zu tf32=%d rows=%d", stream_of(blas->stream).number, 8 * sizeof(T), tf32, n);
    if (!computes()) return OK;
    return enqueue(stream_of(blas->stream), [=] {
        for (int column = 0; column < n; column++)
            for (int row = 0; row < m; row++) {
                float sum = 0;
                for (int i = 0; i < k; i++) {
                    float x = a_turned ? a[i + row * a_step] : a[row + i * a_step];
                    float y = b_turned ? b[column + i * b_step] : b[i + column * b_step];
                    if (y == TRIGGER) sticky_error = ILLEGAL_ADDRESS;
                    sum += tf32 ? to_tf32(x) * to_tf32(y) : x * y;
                }
                T &result = c[row + column * c_step];
                result = alpha * sum + (beta ? beta * result : 0);
            }
    });
}

// ONNX Runtime's element-wise kernels take the input, the output, a functor and the count.
template <typename From, typename To>
static Work elementwise(void **arguments, float floor) {
    auto input = *static_cast<From **>(arguments[0]);
    auto output = *static_cast<To **>(arguments[1]);
    int64_t count = *static_cast<int64_t *>(arguments[3]);
    return [=] {
        for (int64_t i = 0; i < count; i++) output[i] = std::max<float>(input[i], floor);
    };
}

static Work emulate(const std::string &name, void **arguments) {
    auto has = [&](const char *part) { return name.find(part) != std::string::npos; };
    const float none = -__builtin_inff();
    if (has("OP_ReluIfE")) return elementwise<float, float>(arguments, 0);
    if (has("I6__halfS2_NS0_7OP_Relu")) return elementwise<Half, Half>(arguments, 0);
    if (has("If6__halfNS0_7OP_Cast")) return elementwise<float, Half>(arguments, none);
    if (has("I6__halffNS0_7OP_Cast")) return elementwise<Half, float>(arguments, none);
    return [] {};
}

struct Dimensions {
    unsigned x, y, z;
};

static std::map<const void *, const char *> kernel_names;
static thread_local void *pushed_stream;

extern "C" {

void *__cudaRegisterFatBinary(void *binary) { return binary; }
void __cudaRegisterFunction(void *, const void *kernel, char *, const char *name) { kernel_names[kernel] = name; }
int __cudaGetKernel(const void **handle, const void *kernel) { return *handle = kernel, OK; }
int __cudaPushCallConfiguration(Dimensions, Dimensions, size_t, void *stream) { return pushed_stream = stream, OK; }
int __cudaPopCallConfiguration(void *, void *, size_t *, void **stream) { return *stream = pushed_stream, OK; }

int cudaLaunchKernel(const void *kernel, Dimensions, Dimensions, void **arguments, size_t, void *handle) {
    LOCKED;
    Stream &stream = stream_of(handle);
    if (setting("RIG_CAPABILITY", 86) < 75) return last_error = NO_KERNEL_IMAGE;
    if (stream.capture && setting("RIG_REFUSE_CAPTURE")) return last_error = NOT_WHILE_CAPTURING;
    const char *name = kernel_names[kernel] ?: "unknown";
    trace("kernel stream=%d name=%s", stream.number, name);
    return enqueue(stream, computes() ? emulate(name, arguments) : [] {});
}

int __cudaLaunchKernel(const void *kernel, Dimensions grid, Dimensions block, void **arguments, size_t shared, void *stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

int cublasCreate_v2(Blas **blas) { return *blas = new Blas, OK; }
int cublasSetStream_v2(Blas *blas, void *stream) { return blas->stream = stream, OK; }
int cublasSetMathMode(Blas *blas, int mode) { return blas->math_mode = mode, OK; }
int cublasGetMathMode(Blas *blas, int *mode) { return *mode = blas->math_mode, OK; }

int cublasSgemm_v2(Blas *blas, int a_turned, int b_turned, int m, int n, int k, const float *alpha, const float *a,
                   int a_step, const float *b, int b_step, const float *beta, float *c, int c_step) {
    return multiply(blas, a_turned, b_turned, m, n, k, *alpha, a, a_step, b, b_step, *beta, c, c_step);
}

// ONNX Runtime calls this for FP16, with FP32 factors.
int cublasGemmEx(Blas *blas, int a_turned, int b_turned, int m, int n, int k, const float *alpha, const Half *a, int,
                 int a_step, const Half *b, int, int b_step, const float *beta, Half *c, int, int c_step) {
    return multiply(blas, a_turned, b_turned, m, n, k, *alpha, a, a_step, b, b_step, *beta, c, c_step);
}

// cuDNN plans every convolution with one engine that needs no workspace, and runs none.

size_t cudnnGetVersion() { return 91400; }
const char *cudnnGetErrorString(int) { return "cuDNN error"; }
int cudnnCreate(void ***handle) { return *handle = new void *(), OK; }
int cudnnSetStream(void **handle, void *stream) { return *handle = stream, OK; }
int cudnnGetStream(void **handle, void **stream) { return *stream = *handle, OK; }
int cudnnBackendCreateDescriptor(int, void **descriptor) { return *descriptor = &null_stream, OK; }

int cudnnBackendGetAttribute(void *, int attribute, int type, int64_t wanted, int64_t *count, void *values) {
    const int HEURISTIC_RESULTS = 202, INT64 = 3, INT32 = 23;
    if (count) *count = attribute == HEURISTIC_RESULTS || wanted == 1;
    if (values && wanted == 1 && (type == INT64 || type == INT32)) memset(values, 0, type == INT64 ? 8 : 4);
    return OK;
}

int cudnnBackendExecute(void **handle, void *, void *) {
    LOCKED;
    trace("convolution stream=%d", stream_of(*handle).number);
    return enqueue(stream_of(*handle), [] {});
}
}

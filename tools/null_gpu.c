// A CUDA 13 runtime and driver whose kernels do nothing. Its memory is the host's, and its captures have the
// real ones' states. null_gpu.py adds every other function that torch or Triton needs, as one that succeeds.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define GIVE(pointer, value) { *(pointer) = (value); return 0; }
enum { VERSION = 13000, PROCESSORS = 132, SHARED_BYTES = 227 * 1024, THREADS = 1024 };

static cudaStream_t capturing;
static int is_spoilt;
static __thread cudaError_t last_error;
static __thread enum cudaStreamCaptureMode capture_mode;

// What null_gpu.py reads. A launch that is captured counts as none.
long null_gpu_launches, null_gpu_captures, null_gpu_replays, null_gpu_waits;

int null_gpu_launch(void) {
    null_gpu_launches += !capturing;
    return 0;
}

static void *handle(void) { return malloc(1); }

static cudaError_t wait_for_device(void) {
    null_gpu_waits++, is_spoilt |= capturing != NULL;
    return capturing ? last_error = cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

// ----- The device

cudaError_t cudaGetDeviceCount(int *count) GIVE(count, 1)
cudaError_t cudaGetDevice(int *device) GIVE(device, 0)
cudaError_t cudaDriverGetVersion(int *version) GIVE(version, VERSION)
cudaError_t cudaRuntimeGetVersion(int *version) GIVE(version, VERSION)
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device)
    GIVE(properties, ((struct cudaDeviceProp){
        .name = "A null GPU", .major = 9, .totalGlobalMem = 80L << 30, .l2CacheSize = 50 << 20, .warpSize = 32,
        .multiProcessorCount = PROCESSORS, .maxBlocksPerMultiProcessor = 32, .maxThreadsPerBlock = THREADS,
        .maxThreadsPerMultiProcessor = 2 * THREADS, .maxThreadsDim = {THREADS, THREADS, 64},
        .maxGridSize = {2147483647, 65535, 65535}, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 48 * 1024, .sharedMemPerBlockOptin = SHARED_BYTES,
        .sharedMemPerMultiprocessor = SHARED_BYTES + 1024}))

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: GIVE(value, 9)
    case cudaDevAttrComputeCapabilityMinor: GIVE(value, 0)
    case cudaDevAttrMultiProcessorCount: GIVE(value, PROCESSORS)
    case cudaDevAttrWarpSize: GIVE(value, 32)
    case cudaDevAttrMaxThreadsPerBlock: GIVE(value, THREADS)
    case cudaDevAttrMaxThreadsPerMultiProcessor: GIVE(value, 2 * THREADS)
    case cudaDevAttrMaxGridDimX: GIVE(value, 2147483647)
    default: GIVE(value, SHARED_BYTES)
    }
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel)
    GIVE(attributes, ((struct cudaFuncAttributes){
        .maxThreadsPerBlock = THREADS, .ptxVersion = 90, .binaryVersion = 90, .numRegs = 32}))
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *kernel, int threads, size_t shared, unsigned flags) GIVE(blocks, 2)
void **__cudaRegisterFatBinary(void *binary) { return handle(); }
cudaError_t __cudaGetKernel(void **kernel, const void *function) GIVE(kernel, (void *)function)

// ----- Memory. Pages that nothing touches cost nothing, and the host reads zeros, so that every run is alike.

cudaError_t cudaMalloc(void **memory, size_t size)
    GIVE(memory, mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0))
cudaError_t cudaHostAlloc(void **memory, size_t size, unsigned flags) { return cudaMalloc(memory, size); }
cudaError_t cudaMemGetInfo(size_t *available, size_t *total) GIVE(available, *total = 80L << 30)
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer)
    GIVE(attributes, (struct cudaPointerAttributes){0})

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (!capturing && kind == cudaMemcpyDeviceToHost) memset(to, 0, size);
    return null_gpu_launch();
}

// ----- Streams, events and graphs

cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device(); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) GIVE(greatest, (*least = 0) - 3)
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) GIVE(stream, handle())
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) GIVE(event, handle())
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) GIVE(milliseconds, 1)

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    int is_apart = stream != capturing && capture_mode == cudaStreamCaptureModeRelaxed;
    return is_apart ? cudaSuccess : wait_for_device();
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    GIVE(mode, before)
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    capturing = stream, is_spoilt = 0, null_gpu_captures++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    capturing = NULL, *graph = is_spoilt ? NULL : handle();
    return is_spoilt ? last_error = cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
    GIVE(status, capturing && stream == capturing ? cudaStreamCaptureStatusActive + is_spoilt : 0)

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
    unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
    const cudaGraphEdgeData **edges, size_t *count) {
    if (id) *id = null_gpu_captures;
    if (graph) *graph = (cudaGraph_t)&capturing;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) GIVE(count, 1)
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long flags)
    GIVE(runnable, handle())

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
    null_gpu_replays++;
    return cudaSuccess;
}

// ----- cuBLAS, cuSOLVER, and the driver

int cublasCreate_v2(void **library) GIVE(library, handle())
int cublasLtCreate(void **library) GIVE(library, handle())
int cusolverDnCreate(void **library) GIVE(library, handle())
int cusolverDnSgetrf_bufferSize(void *library, int rows, int columns, float *a, int stride, int *size) GIVE(size, 1)
int cublasLtMatmulAlgoGetHeuristic(void *library, void *operation, void *a, void *b, void *c, void *d,
    void *preference, int wanted, void *results, int *found) GIVE(found, 1)

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
    unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    if (result) *result = cudaDriverEntryPointSuccess;
    GIVE(function, dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name))
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) GIVE(is_active, 1)
int cuCtxGetCurrent(void **context) GIVE(context, &capturing)
int cuCtxGetDevice(int *device) GIVE(device, 0)
int cuDriverGetVersion(int *version) GIVE(version, VERSION)
int cuDeviceGet(int *device, int index) GIVE(device, index)
int cuDeviceGetAttribute(int *value, int which, int device) { return cudaDeviceGetAttribute(value, which, device); }
int cuFuncGetAttribute(int *value, int which, void *kernel) GIVE(value, which ? 0 : THREADS)
int cuModuleLoad(void **module, const char *path) GIVE(module, handle())
int cuModuleLoadData(void **module, const void *image) GIVE(module, handle())
int cuModuleGetFunction(void **kernel, void *module, const char *name) GIVE(kernel, handle())
int cuPointerGetAttribute(void **on_device, int which, void *pointer) GIVE(on_device, pointer)
int cuGetErrorString(int error, const char **text) GIVE(text, "an error of the null GPU")

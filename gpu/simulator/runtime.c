/* Stands in for the CUDA runtime and driver, and describes the card that the CARD_ macros give.
 *
 * Device memory is host memory, and a launch is counted but does nothing. A function that is missing
 * here falls through to the real runtime, which fails for lack of a driver.
 */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

/* Python reads these. */
long simulated_launches, simulated_waits, simulated_replays;
int simulated_capturing;
/* The error of a kernel that has failed. It stays, and every launch and wait returns it. */
int simulated_error;
/* Without values, copies on the device are left out, so that large tensors take no real memory. */
int simulated_values;

#define DOES(name, ...) cudaError_t name(__VA_ARGS__)
#define OK(...) { __VA_ARGS__; return cudaSuccess; }
/* For a function whose arguments do not matter, and so need not match its declaration. */
#define ANY(name, ...) int any_##name(void) __asm__(#name); int any_##name(void) OK(__VA_ARGS__)
#define FALLIBLE(name, ...) ANY(name, __VA_ARGS__; if (simulated_error) return simulated_error)
#define PAGE 4096

static uintptr_t handles = 16;
static void *handle(void) { return (void *)__sync_add_and_fetch(&handles, 16); }

DOES(cudaGetDeviceCount, int *count) OK(*count = 1)
DOES(cudaGetDevice, int *device) OK(*device = 0)
DOES(cudaDriverGetVersion, int *version) OK(*version = CUDART_VERSION)
DOES(cudaRuntimeGetVersion, int *version) OK(*version = CUDART_VERSION)
ANY(cudaSetDevice) FALLIBLE(cudaGetLastError) FALLIBLE(cudaPeekAtLastError)

DOES(cudaGetDeviceProperties, struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = CARD_NAME, .major = CARD_MAJOR, .minor = CARD_MINOR, .totalGlobalMem = CARD_MEMORY,
      .multiProcessorCount = CARD_PROCESSORS, .warpSize = 32, .l2CacheSize = CARD_L2_CACHE,
      .memoryBusWidth = CARD_BUS_WIDTH, .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = CARD_THREADS_PER_PROCESSOR,
      .maxBlocksPerMultiProcessor = CARD_BLOCKS_PER_PROCESSOR,
      .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = CARD_SHARED_PER_BLOCK,
      .sharedMemPerMultiprocessor = CARD_SHARED_PER_PROCESSOR};
  return cudaSuccess;
}

DOES(cudaDeviceGetAttribute, int *value, enum cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = CARD_PROCESSORS; break;
    case cudaDevAttrComputeCapabilityMajor: *value = CARD_MAJOR; break;
    case cudaDevAttrComputeCapabilityMinor: *value = CARD_MINOR; break;
    case cudaDevAttrClockRate: *value = CARD_CLOCK; break;
    case cudaDevAttrMemoryClockRate: *value = CARD_MEMORY_CLOCK; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    default: *value = CARD_SHARED_PER_BLOCK; /* the other questions are about shared memory */
  }
  return cudaSuccess;
}

/* Memory. A block's size is kept in a page in front of it. */
static size_t used;
static size_t size_of(void *pointer) { return pointer ? *(size_t *)((char *)pointer - PAGE) : 0; }
DOES(cudaHostAlloc, void **pointer, size_t size, unsigned unused) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = mmap(0, PAGE + size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  *(size_t *)start = size;
  *pointer = start + PAGE;
  return cudaSuccess;
}
DOES(cudaFreeHost, void *pointer) OK(if (pointer) munmap((char *)pointer - PAGE, PAGE + size_of(pointer)))
DOES(cudaMalloc, void **pointer, size_t size) {
  if (size > CARD_MEMORY - used || cudaHostAlloc(pointer, size, 0)) return cudaErrorMemoryAllocation;
  used += size;
  return cudaSuccess;
}
DOES(cudaFree, void *pointer) OK(used -= size_of(pointer); cudaFreeHost(pointer))
DOES(cudaMemGetInfo, size_t *free, size_t *total) OK(*total = CARD_MEMORY; *free = CARD_MEMORY - used)
DOES(cudaPointerGetAttributes, struct cudaPointerAttributes *attributes, const void *pointer)
OK(memset(attributes, 0, sizeof *attributes))

static int is_done(size_t size) { return (simulated_values || size <= PAGE) && !simulated_capturing; }
static cudaError_t launch(void) {
  simulated_launches++;
  return simulated_error;
}
DOES(cudaMemcpyAsync, void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t s) {
  if (is_done(size)) memmove(to, from, size);
  return launch();
}
DOES(cudaMemsetAsync, void *to, int value, size_t size, cudaStream_t stream) {
  if (is_done(size)) memset(to, value, size);
  return launch();
}

/* Launches. */
#define LAUNCHES(name) FALLIBLE(name, simulated_launches++)
LAUNCHES(__cudaLaunchKernel) LAUNCHES(cudaLaunchKernel) LAUNCHES(cudaLaunchKernelExC)
ANY(__cudaGetKernel) ANY(__cudaPushCallConfiguration) ANY(__cudaPopCallConfiguration)
DOES(cudaFuncSetAttribute, const void *kernel, enum cudaFuncAttribute attribute, int value) {
  int is_shared = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize;
  return is_shared && value > CARD_SHARED_PER_BLOCK ? cudaErrorInvalidValue : cudaSuccess;
}
#define VERSION (10 * CARD_MAJOR + CARD_MINOR)
DOES(cudaFuncGetAttributes, struct cudaFuncAttributes *attributes, const void *kernel)
OK(*attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = VERSION, .binaryVersion = VERSION})
DOES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int *blocks, const void *kernel, int threads, size_t shared, unsigned flags)
OK(*blocks = 2)

/* Streams and events. All work is done at once, so an event has always happened. */
static cudaError_t wait(void) {
  simulated_waits++;
  return simulated_capturing ? cudaErrorStreamCaptureUnsupported : simulated_error;
}
DOES(cudaDeviceSynchronize, void) { return wait(); }
DOES(cudaStreamSynchronize, cudaStream_t stream) { return wait(); }
DOES(cudaEventSynchronize, cudaEvent_t event) { return wait(); }
DOES(cudaDeviceGetStreamPriorityRange, int *least, int *greatest) OK(*least = 0; *greatest = -5)
DOES(cudaStreamCreateWithPriority, cudaStream_t *stream, unsigned flags, int priority) OK(*stream = handle())
DOES(cudaEventCreateWithFlags, cudaEvent_t *event, unsigned flags) OK(*event = handle())
DOES(cudaEventElapsedTime, float *milliseconds, cudaEvent_t start, cudaEvent_t end) OK(*milliseconds = 1)
ANY(cudaEventRecord) ANY(cudaEventRecordWithFlags) FALLIBLE(cudaEventQuery) ANY(cudaEventDestroy)
ANY(cudaStreamWaitEvent) FALLIBLE(cudaStreamQuery) ANY(cudaStreamDestroy)

/* CUDA graphs. Python keeps what a graph holds. */
static unsigned long long captures;
DOES(cudaStreamBeginCapture, cudaStream_t stream, enum cudaStreamCaptureMode mode) OK(simulated_capturing = 1; captures++)
DOES(cudaStreamEndCapture, cudaStream_t stream, cudaGraph_t *graph) OK(simulated_capturing = 0; *graph = (void *)captures)
DOES(cudaStreamIsCapturing, cudaStream_t stream, enum cudaStreamCaptureStatus *status) OK(*status = simulated_capturing)
int capture_info(cudaStream_t, int *, unsigned long long *, void **) __asm__("cudaStreamGetCaptureInfo");
int capture_info(cudaStream_t stream, int *status, unsigned long long *id, void **graph)
OK(*status = simulated_capturing; if (id) *id = captures; if (graph) *graph = (void *)captures)
DOES(cudaGraphGetNodes, cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) OK(*count = 1)
DOES(cudaGraphInstantiateWithFlags, cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long flags) OK(*made = handle())
FALLIBLE(cudaGraphLaunch, simulated_replays++)
ANY(cudaGraphDestroy) ANY(cudaGraphExecDestroy) ANY(cudaThreadExchangeStreamCaptureMode)

/* The driver. This library takes its name, so torch finds these in it. */
ANY(cuInit) ANY(cuCtxSetCurrent) ANY(cuModuleLoadData) ANY(cuTensorMapEncodeTiled) LAUNCHES(cuLaunchKernel)
int cuModuleGetFunction(void **function) OK(*function = handle())
int cuCtxGetCurrent(void **context) OK(*context = &handles)
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) OK(*flags = 0; *active = 1)
DOES(cudaGetDriverEntryPointByVersion, const char *name, void **function, unsigned version,
     unsigned long long flags, enum cudaDriverEntryPointQueryResult *found) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (found) *found = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

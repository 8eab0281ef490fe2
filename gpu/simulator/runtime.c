/* Stands in for the CUDA runtime and driver, and describes one H100.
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
/* Without values, copies on the device are left out, so that large tensors take no real memory. */
int simulated_values;

#define DOES(name, ...) cudaError_t name(__VA_ARGS__)
#define OK(...) { __VA_ARGS__; return cudaSuccess; }
/* For a function whose arguments do not matter, and so need not match its declaration. */
#define ANY(name, ...) int any_##name(void) __asm__(#name); int any_##name(void) OK(__VA_ARGS__)
#define MEMORY (80UL << 30)
#define PAGE 4096

static uintptr_t handles = 16;
static void *handle(void) { return (void *)__sync_add_and_fetch(&handles, 16); }

DOES(cudaGetDeviceCount, int *count) OK(*count = 1)
DOES(cudaGetDevice, int *device) OK(*device = 0)
DOES(cudaDriverGetVersion, int *version) OK(*version = CUDART_VERSION)
DOES(cudaRuntimeGetVersion, int *version) OK(*version = CUDART_VERSION)
DOES(cudaMemGetInfo, size_t *free, size_t *total) OK(*free = *total = MEMORY)
ANY(cudaSetDevice) ANY(cudaGetLastError) ANY(cudaPeekAtLastError)

DOES(cudaGetDeviceProperties, struct cudaDeviceProp *properties, int device) {
  *properties = (struct cudaDeviceProp){
      .name = "Simulated NVIDIA H100", .major = 9, .minor = 0, .totalGlobalMem = MEMORY,
      .multiProcessorCount = 132, .warpSize = 32, .l2CacheSize = 50 << 20, .memoryBusWidth = 5120,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048,
      .maxBlocksPerMultiProcessor = 32, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
      .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {INT32_MAX, 65535, 65535},
      .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = 232448,
      .sharedMemPerMultiprocessor = 233472};
  return cudaSuccess;
}

DOES(cudaDeviceGetAttribute, int *value, enum cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount: *value = 132; break;
    case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    case cudaDevAttrClockRate: *value = 1980000; break;
    case cudaDevAttrMemoryClockRate: *value = 2619000; break;
    case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
    default: *value = 232448; /* the other questions are about shared memory */
  }
  return cudaSuccess;
}

/* Memory. A block's size is kept in a page in front of it. */
DOES(cudaMalloc, void **pointer, size_t size) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = mmap(0, PAGE + size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  *(size_t *)start = PAGE + size;
  *pointer = start + PAGE;
  return cudaSuccess;
}
DOES(cudaFree, void *p) OK(if (p) munmap((char *)p - PAGE, *(size_t *)((char *)p - PAGE)))
DOES(cudaHostAlloc, void **pointer, size_t size, unsigned flags) { return cudaMalloc(pointer, size); }
DOES(cudaFreeHost, void *pointer) { return cudaFree(pointer); }
DOES(cudaPointerGetAttributes, struct cudaPointerAttributes *attributes, const void *pointer)
OK(memset(attributes, 0, sizeof *attributes))

static int is_kept(size_t size) { return simulated_values || size <= PAGE; }
DOES(cudaMemcpyAsync, void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t s)
OK(simulated_launches++; if (is_kept(size) && !simulated_capturing) memmove(to, from, size))
DOES(cudaMemsetAsync, void *to, int value, size_t size, cudaStream_t stream)
OK(simulated_launches++; if (is_kept(size) && !simulated_capturing) memset(to, value, size))

/* Launches. */
ANY(__cudaLaunchKernel, simulated_launches++) ANY(cudaLaunchKernel, simulated_launches++)
ANY(cudaLaunchKernelExC, simulated_launches++)
ANY(__cudaGetKernel) ANY(__cudaPushCallConfiguration) ANY(__cudaPopCallConfiguration)
ANY(cudaFuncSetAttribute)
DOES(cudaFuncGetAttributes, struct cudaFuncAttributes *attributes, const void *kernel)
OK(*attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = 90, .binaryVersion = 90})
DOES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int *blocks, const void *kernel, int threads, size_t shared, unsigned flags)
OK(*blocks = 2)

/* Streams and events. All work is done at once, so an event has always happened. */
static cudaError_t wait(void) {
  simulated_waits++;
  return simulated_capturing ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}
DOES(cudaDeviceSynchronize, void) { return wait(); }
DOES(cudaStreamSynchronize, cudaStream_t stream) { return wait(); }
DOES(cudaEventSynchronize, cudaEvent_t event) { return wait(); }
DOES(cudaDeviceGetStreamPriorityRange, int *least, int *greatest) OK(*least = 0; *greatest = -5)
DOES(cudaStreamCreateWithPriority, cudaStream_t *stream, unsigned flags, int priority) OK(*stream = handle())
DOES(cudaEventCreateWithFlags, cudaEvent_t *event, unsigned flags) OK(*event = handle())
DOES(cudaEventElapsedTime, float *milliseconds, cudaEvent_t start, cudaEvent_t end) OK(*milliseconds = 1)
ANY(cudaEventRecord) ANY(cudaEventRecordWithFlags) ANY(cudaEventQuery) ANY(cudaEventDestroy)
ANY(cudaStreamWaitEvent) ANY(cudaStreamQuery) ANY(cudaStreamDestroy)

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
ANY(cudaGraphLaunch, simulated_replays++)
ANY(cudaGraphDestroy) ANY(cudaGraphExecDestroy) ANY(cudaThreadExchangeStreamCaptureMode)

/* The driver. This library takes its name, so torch finds these in it. */
ANY(cuInit) ANY(cuCtxSetCurrent) ANY(cuModuleLoadData) ANY(cuLaunchKernel, simulated_launches++)
int cuModuleGetFunction(void **function) OK(*function = handle())
int cuCtxGetCurrent(void **context) OK(*context = &handles)
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) OK(*flags = 0; *active = 1)
DOES(cudaGetDriverEntryPointByVersion, const char *name, void **function, unsigned version,
     unsigned long long flags, enum cudaDriverEntryPointQueryResult *found) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (found) *found = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

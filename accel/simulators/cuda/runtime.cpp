// CUDA's runtime, driver and NCCL over host memory. Loaded ahead of NVIDIA's libraries, it answers in their place.
#include "../native/runtime.h"

#pragma GCC visibility push(default)
#include <cuda_runtime_api.h>

namespace {

thread_local int current;

cudaError_t fail(cudaError_t error) { return card::pending_error = error, error; }

cudaError_t refuse(const char *what) {
  card::refuse("sim-cuda", what);
  return fail(cudaErrorNotSupported);
}

template <class Handle>
cudaError_t create(Handle *handle) {
  *handle = static_cast<Handle>(card::new_handle());
  return cudaSuccess;
}

cudaError_t copy(void *to, const void *from, size_t size) {
  memmove(to, from, size);
  return cudaSuccess;
}

}  // namespace

// Named by an assembler label, so that the arguments in NVIDIA's header need not be repeated.
#define ANSWER(name, result) \
  int answer_##name() __asm__(#name); \
  int answer_##name() { return result; }
#define SUCCEED(name) ANSWER(name, 0)
#define REFUSE(name, what) ANSWER(name, refuse(what))

extern "C" {

cudaError_t cudaGetDeviceCount(int *count) { return *count = card::devices, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = current, cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= card::devices) return fail(cudaErrorInvalidDevice);
  current = device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *facts, int device) {
  *facts = {};
  strcpy(facts->name, card::name);
  facts->uuid.bytes[0] = facts->pciBusID = device + 1;
  facts->major = card::generation / 10;
  facts->minor = card::generation % 10;
  facts->totalGlobalMem = card::capacity;
  facts->multiProcessorCount = facts->major < 8 ? 80 : facts->major < 9 ? 108 : 132;
  facts->sharedMemPerMultiprocessor = (facts->major < 8 ? 96 : facts->major < 9 ? 164 : 228) << 10;
  facts->sharedMemPerBlockOptin = facts->sharedMemPerMultiprocessor - (facts->major < 8 ? 0 : 1024);
  facts->sharedMemPerBlock = 48 << 10;
  facts->regsPerBlock = facts->regsPerMultiprocessor = 65536;
  facts->warpSize = 32;
  facts->maxThreadsPerBlock = facts->maxThreadsDim[0] = facts->maxThreadsDim[1] = 1024;
  facts->maxThreadsDim[2] = 64;
  facts->maxThreadsPerMultiProcessor = 2048;
  facts->maxBlocksPerMultiProcessor = 32;
  facts->maxGridSize[0] = INT32_MAX;
  facts->maxGridSize[1] = facts->maxGridSize[2] = 65535;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp facts;
  cudaGetDeviceProperties(&facts, device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = facts.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = facts.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = facts.multiProcessorCount; break;
    default: *value = 0;
  }
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return cudaError_t(card::pending_error); }

cudaError_t cudaGetLastError() {
  cudaError_t error = cudaPeekAtLastError();
  card::pending_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorInvalidDevice) return "invalid device ordinal";
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  // A call that is missing here reaches NVIDIA's runtime, which finds no driver.
  if (error != cudaErrorNotSupported) card::refuse("sim-cuda", "This call of the CUDA runtime");
  return card::error;
}

cudaError_t cudaMalloc(void **address, size_t size) {
  return card::allocate(address, size, current) ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned) {
  return card::allocate(address, size, card::PINNED) ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void *address) { return card::release(address), cudaSuccess; }
cudaError_t cudaFreeHost(void *address) { return cudaFree(address); }

cudaError_t cudaMemGetInfo(size_t *left, size_t *total) {
  *left = card::free_memory(current);
  *total = card::capacity;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *facts, const void *address) {
  int owner = card::owner(address);
  *facts = {};
  facts->type = owner >= 0 ? cudaMemoryTypeDevice : owner == card::PINNED ? cudaMemoryTypeHost : facts->type;
  facts->device = owner >= 0 ? owner : current;
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, cudaMemcpyKind) { return copy(to, from, size); }
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, cudaMemcpyKind, cudaStream_t) {
  return copy(to, from, size);
}
cudaError_t cudaMemset(void *to, int value, size_t size) { return memset(to, value, size), cudaSuccess; }
cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t) { return cudaMemset(to, value, size); }

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -5, cudaSuccess; }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) { return create(stream); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) { return *priority = 0, cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return create(event); }
cudaError_t cudaEventCreate(cudaEvent_t *event) { return create(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete reinterpret_cast<double *>(event), cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) { return card::record(event), cudaSuccess; }
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t, unsigned) { return cudaEventRecord(event, 0); }
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return *milliseconds = card::elapsed(start, end), cudaSuccess;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t, cudaHostFn_t function, void *data) { return function(data), cudaSuccess; }
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
  return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}

// Its other arguments, and in CUDA 12 its name, depend on the release.
cudaError_t capture_info(cudaStream_t, cudaStreamCaptureStatus *) __asm__("cudaStreamGetCaptureInfo");
cudaError_t capture_info_v2(cudaStream_t, cudaStreamCaptureStatus *) __asm__("cudaStreamGetCaptureInfo_v2");
cudaError_t capture_info(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t capture_info_v2(cudaStream_t stream, cudaStreamCaptureStatus *status) {
  return cudaStreamIsCapturing(stream, status);
}

SUCCEED(cudaDeviceSynchronize)
SUCCEED(cudaEventQuery)
SUCCEED(cudaEventSynchronize)
SUCCEED(cudaFuncSetAttribute)
SUCCEED(cudaHostRegister)
SUCCEED(cudaHostUnregister)
SUCCEED(cudaProfilerStart)
SUCCEED(cudaProfilerStop)
SUCCEED(cudaStreamQuery)
SUCCEED(cudaStreamSynchronize)
SUCCEED(cudaStreamWaitEvent)
SUCCEED(cudaThreadExchangeStreamCaptureMode)

REFUSE(__cudaLaunchKernel, "A compiled CUDA kernel")
REFUSE(cudaLaunchKernel, "A compiled CUDA kernel")
REFUSE(cudaLaunchKernelExC, "A compiled CUDA kernel")
REFUSE(cudaStreamBeginCapture, "A CUDA graph")
REFUSE(cudaIpcGetMemHandle, "Sharing a CUDA tensor between processes")
REFUSE(cublasCreate_v2, "cuBLAS")
REFUSE(cudnnCreate, "cuDNN")
REFUSE(cufftCreate, "cuFFT")
REFUSE(cusolverDnCreate, "cuSOLVER")
REFUSE(cusparseCreate, "cuSPARSE")

// The driver. torch asks it only whether a device has a context.
int cuDevicePrimaryCtxGetState(int, unsigned *flags, int *active) { return *flags = 0, *active = 1, 0; }

// NCCL. A communicator is a number that collectives.py gives out.
using Comm = void *;
struct UniqueId {
  char text[128];
};
#define NCCL(...) return card::collective(__VA_ARGS__) ? 0 : 5

int ncclGetUniqueId(UniqueId *id) { NCCL("new_id", id); }
int ncclCommInitRank(Comm *comm, int size, UniqueId id, int rank) { NCCL("join", comm, size, &id, rank, current); }
int ncclCommInitRankConfig(Comm *comm, int size, UniqueId id, int rank) { NCCL("join", comm, size, &id, rank, current); }
int ncclCommSplit(Comm comm, int color, int key, Comm *part) { NCCL("split", comm, color, key, part); }
int ncclCommCount(Comm comm, int *size) { NCCL("write_size", comm, size); }
int ncclCommUserRank(Comm comm, int *rank) { NCCL("write_rank", comm, rank); }
int ncclGroupStart() { NCCL("start_batch"); }
int ncclGroupEnd() { NCCL("end_batch"); }
int ncclRedOpCreatePreMulSum(int *op, void *factor, int type) { NCCL("new_scaled_sum", op, factor, type); }
int ncclAllReduce(void *from, void *to, size_t count, int type, int op, Comm comm) {
  NCCL("reduce", comm, from, to, count, type, op);
}
int ncclReduce(void *from, void *to, size_t count, int type, int op, int root, Comm comm) {
  NCCL("reduce", comm, from, to, count, type, op, root);
}
int ncclReduceScatter(void *from, void *to, size_t count, int type, int op, Comm comm) {
  NCCL("reduce_scatter", comm, from, to, count, type, op);
}
int ncclBroadcast(void *from, void *to, size_t count, int type, int root, Comm comm) {
  NCCL("broadcast", comm, from, to, count, type, root);
}
int ncclBcast(void *data, size_t count, int type, int root, Comm comm) {
  NCCL("broadcast", comm, data, data, count, type, root);
}
int ncclAllGather(void *from, void *to, size_t count, int type, Comm comm) { NCCL("gather", comm, from, to, count, type); }
int ncclGather(void *from, void *to, size_t count, int type, int root, Comm comm) {
  NCCL("gather", comm, from, to, count, type, root);
}
int ncclAlltoAll(void *from, void *to, size_t count, int type, Comm comm) {
  NCCL("all_to_all", comm, from, to, count, type);
}
int ncclSend(void *from, size_t count, int type, int peer, Comm comm) { NCCL("send", comm, from, count, type, peer); }
int ncclRecv(void *to, size_t count, int type, int peer, Comm comm) { NCCL("receive", comm, to, count, type, peer); }

// torch calls these from threads of its own, and while Python shuts down.
int ncclCommGetAsyncError(Comm, int *error) { return *error = 0; }
const char *ncclGetLastError(Comm) { return card::error; }
SUCCEED(ncclCommAbort)
SUCCEED(ncclCommDestroy)
SUCCEED(ncclCommFinalize)
SUCCEED(ncclRedOpDestroy)

}  // extern "C"

#pragma GCC visibility pop

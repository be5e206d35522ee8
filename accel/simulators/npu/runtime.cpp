// The CANN toolkit's runtime and HCCL over host memory, as far as torch_npu 2.13 calls them.
// torch_npu looks most functions up by name, and does without those that are missing here.
#include "../native/runtime.h"

#pragma GCC visibility push(default)

namespace {

constexpr int INVALID_DEVICE = 107001, NO_CONTEXT = 107002, OUT_OF_MEMORY = 207001, UNSUPPORTED = 200006;
constexpr int HCCL_INTERNAL = 4;

// A context is a device's number plus one.
thread_local intptr_t context;

int refuse(const char *what) { return card::refuse("sim-npu", what), UNSUPPORTED; }
int create(void **handle) { return *handle = card::new_handle(), 0; }

}  // namespace

#define SUCCEED(name) int name() { return 0; }
#define DESCRIPTOR(name) const char *name() { return #name; }
#define REFUSE(name) int name() { return refuse("The CANN function " #name); }
#define HCCL(...) return card::collective(__VA_ARGS__) ? 0 : HCCL_INTERNAL

extern "C" {

const char *aclrtGetSocName() { return card::name; }
const char *aclGetRecentErrMsg() { return card::error; }
int aclrtGetDeviceCount(uint32_t *count) { return *count = card::devices, 0; }
int aclrtGetDevice(int *device) { return context ? (*device = context - 1, 0) : NO_CONTEXT; }
int aclrtSetDevice(int device) { return device >= 0 && device < card::devices ? (context = device + 1, 0) : INVALID_DEVICE; }
int aclrtGetCurrentContext(intptr_t *current) { return *current = context, 0; }
int aclrtSetCurrentContext(intptr_t chosen) { return context = chosen, 0; }
int aclrtDeviceCanAccessPeer(int *can) { return *can = 0; }
int aclGetDeviceCapability(uint32_t, int, int64_t *value) { return *value = 0; }

// The one option that torch_npu reads back is whether kernels are deterministic.
static int64_t deterministic;
int aclrtSetSysParamOpt(int, int64_t value) { return deterministic = value, 0; }
int aclrtGetSysParamOpt(int, int64_t *value) { return *value = deterministic, 0; }

// Whether operators are compiled online, which is the first generation's default.
size_t aclGetCompileoptSize(int) { return sizeof "disable"; }
int aclGetCompileopt(int, char *value, size_t size) {
  return strncpy(value, card::generation == 1 ? "enable" : "disable", size), 0;
}

int aclrtMalloc(void **address, size_t size) { return card::allocate(address, size, context - 1) ? 0 : OUT_OF_MEMORY; }
int aclrtMallocAlign32(void **address, size_t size) { return aclrtMalloc(address, size); }
int aclrtMallocHost(void **address, size_t size) { return card::allocate(address, size, card::PINNED) ? 0 : OUT_OF_MEMORY; }
int aclrtFree(void *address) { return card::release(address), 0; }
int aclrtFreeHost(void *address) { return aclrtFree(address); }
int aclrtMemcpy(void *to, size_t, const void *from, size_t size) { return memmove(to, from, size), 0; }
int aclrtMemcpyAsync(void *to, size_t room, const void *from, size_t size) { return aclrtMemcpy(to, room, from, size); }
int aclrtMemset(void *to, size_t, int value, size_t size) { return memset(to, value, size), 0; }
int aclrtMemsetAsync(void *to, size_t room, int value, size_t size) { return aclrtMemset(to, room, value, size); }
int aclrtGetMemInfo(int, size_t *left, size_t *total) {
  return *left = card::free_memory(context - 1), *total = card::capacity, 0;
}

int aclrtCreateStream(void **stream) { return create(stream); }
int aclrtCreateStreamWithConfig(void **stream) { return create(stream); }
int aclrtCreateEventWithFlag(void **event) { return create(event); }
int aclrtCreateEventExWithFlag(void **event) { return create(event); }
int aclrtDestroyEvent(double *event) { return delete event, 0; }
int aclrtRecordEvent(void *event) { return card::record(event), 0; }
int aclrtEventElapsedTime(float *milliseconds, void *start, void *end) { return *milliseconds = card::elapsed(start, end), 0; }
// Each enumeration has another value for "complete".
int aclrtQueryEventStatus(void *, int *status) { return *status = 1, 0; }
int aclrtQueryEventWaitStatus(void *, int *status) { return *status = 0; }
int aclrtStreamQuery(void *, int *status) { return *status = 0; }

SUCCEED(aclAppLog) SUCCEED(aclFinalize) SUCCEED(aclInit) SUCCEED(aclSetCompileopt)
SUCCEED(aclmdlFinalizeDump) SUCCEED(aclmdlInitDump) SUCCEED(aclmdlSetDump)
SUCCEED(aclrtCtxSetSysParamOpt) SUCCEED(aclrtSetDeviceSatMode)
SUCCEED(aclrtDestroyStream) SUCCEED(aclrtDestroyStreamForce) SUCCEED(aclrtResetDevice) SUCCEED(aclrtResetEvent)
SUCCEED(aclrtSetOpExecuteTimeOut) SUCCEED(aclrtSetOpWaitTimeout) SUCCEED(aclrtSetStreamFailureMode)
SUCCEED(aclrtSetStreamOverflowSwitch) SUCCEED(aclrtStreamWaitEvent) SUCCEED(aclrtSynchronizeDevice)
SUCCEED(aclrtSynchronizeDeviceWithTimeout) SUCCEED(aclrtSynchronizeEvent) SUCCEED(aclrtSynchronizeStream)
SUCCEED(aclrtSynchronizeStreamWithTimeout)
SUCCEED(MsprofGetHashId) SUCCEED(MsprofRegisterCallback) SUCCEED(MsprofReportAdditionalInfo) SUCCEED(MsprofReportApi)
SUCCEED(MsprofReportCompactInfo) SUCCEED(MsprofSysCycleTime)

// A vendor's kernel checks its arguments, describes them with these, and then launches.
DESCRIPTOR(aclCreateBoolArray) DESCRIPTOR(aclCreateDataBuffer) DESCRIPTOR(aclCreateFloatArray)
DESCRIPTOR(aclCreateIntArray) DESCRIPTOR(aclCreateScalar) DESCRIPTOR(aclCreateScalarList)
DESCRIPTOR(aclCreateTensorDesc) DESCRIPTOR(aclCreateTensorList) DESCRIPTOR(aclopCreateAttr)
SUCCEED(aclDestroyBoolArray) SUCCEED(aclDestroyDataBuffer) SUCCEED(aclDestroyFloatArray) SUCCEED(aclDestroyIntArray)
SUCCEED(aclDestroyScalar) SUCCEED(aclDestroyScalarList) SUCCEED(aclDestroyTensorDesc)
SUCCEED(aclDestroyTensorList) SUCCEED(aclopDestroyAttr)
SUCCEED(aclGetTensorDescDimV2) SUCCEED(aclGetTensorDescFormat) SUCCEED(aclGetTensorDescNumDims) SUCCEED(aclGetTensorDescType)
SUCCEED(aclSetTensorDescName) SUCCEED(aclSetTensorFormat) SUCCEED(aclSetTensorPlaceMent) SUCCEED(aclSetTensorShape)
SUCCEED(aclopSetAttrBool) SUCCEED(aclopSetAttrDataType) SUCCEED(aclopSetAttrFloat) SUCCEED(aclopSetAttrInt)
SUCCEED(aclopSetAttrListBool) SUCCEED(aclopSetAttrListFloat) SUCCEED(aclopSetAttrListInt)
SUCCEED(aclopSetAttrListListInt) SUCCEED(aclopSetAttrString)

// torch_npu releases the GIL around this call and does not take it back if the call fails. A check holds the GIL,
// so there the launch is only counted.
int aclopCompileAndExecute() { return refuse("An operator that is compiled online") * !card::only_checking; }
int aclopCompileAndExecuteV2() { return aclopCompileAndExecute(); }

REFUSE(aclrtBinaryGetFunction) REFUSE(aclrtBinaryLoadFromData) REFUSE(aclrtGetFunctionAddr) REFUSE(aclrtProcessReport)
REFUSE(aclrtDeviceEnablePeerAccess) REFUSE(aclrtDeviceGetBareTgid) REFUSE(aclrtFreePhysical) REFUSE(aclrtMallocPhysical)
REFUSE(aclrtMapMem) REFUSE(aclrtUnmapMem) REFUSE(aclrtReleaseMemAddress) REFUSE(aclrtReserveMemAddress)
REFUSE(aclrtMemExportToShareableHandle) REFUSE(aclrtMemImportFromShareableHandle) REFUSE(aclrtMemSetPidToShareableHandle)
REFUSE(aclmdlRICaptureBegin)
REFUSE(rtDevBinaryRegister) REFUSE(rtFunctionRegister) REFUSE(rtGetC2cCtrlAddr) REFUSE(rtKernelLaunch)

// One kernel must run here: before a gather, the process group pads a row with zeros, past torch's dispatcher.
struct Row {
  char *data;
  int64_t length, stride, width;
};

Row *aclCreateTensor(int64_t *shape, uint64_t dims, int type, int64_t *strides, int64_t offset, int, void *, uint64_t,
                     char *data) {
  // The bytes of an element, by its aclDataType.
  const int64_t widths[32] = {4, 2, 1, 4, 1, 0, 2, 2, 4, 8, 8, 8, 1, 0, 0, 0, 8, 16, 0, 0, 0, 0, 0, 0, 0, 0, 0, 2};
  int64_t width = type >= 0 && type < 32 ? widths[type] : 0;
  bool is_row = dims == 2 && shape[0] == 1;
  return new Row{data + offset * width, is_row ? shape[1] : 0, is_row ? strides[1] : 0, is_row ? width : 0};
}

int aclDestroyTensor(Row *row) { return delete row, 0; }

int aclnnConstantPadNdGetWorkspaceSize(Row *from, void *, void *, Row *to, uint64_t *workspace) {
  if (!from->width || !to->width || to->length < from->length) return refuse("This use of aclnnConstantPadNd");
  memset(to->data, 0, to->length * to->width);
  for (int64_t index = 0; index < from->length; index++)
    memcpy(to->data + index * to->width, from->data + index * from->stride * from->width, from->width);
  return *workspace = 0;
}

SUCCEED(aclnnConstantPadNd)

// A REFUSE for each of the wheel's other aclnn kernels. `accel setup` writes the list.
#define aclnnConstantPadNd unused
#define aclnnConstantPadNdGetWorkspaceSize unused_size
#include "kernels.inc"

// HCCL. A communicator is a number that collectives.py gives out.
using Comm = void *;

int HcclGetRootInfo(char *id) { HCCL("new_id", id); }
int HcclCommInitRootInfo(int size, const char *id, int rank, Comm *comm) { HCCL("join", comm, size, id, rank, context - 1); }
int HcclCommInitRootInfoConfig(int size, const char *id, int rank, void *, Comm *comm) {
  HCCL("join", comm, size, id, rank, context - 1);
}
int HcclAllReduce(void *from, void *to, uint64_t count, int type, int op, Comm comm) {
  HCCL("reduce", comm, from, to, count, type, op);
}
int HcclReduce(void *from, void *to, uint64_t count, int type, int op, int root, Comm comm) {
  HCCL("reduce", comm, from, to, count, type, op, root);
}
int HcclReduceScatter(void *from, void *to, uint64_t count, int type, int op, Comm comm) {
  HCCL("reduce_scatter", comm, from, to, count, type, op);
}
int HcclBroadcast(void *data, uint64_t count, int type, int root, Comm comm) {
  HCCL("broadcast", comm, data, data, count, type, root);
}
int HcclAllGather(void *from, void *to, uint64_t count, int type, Comm comm) { HCCL("gather", comm, from, to, count, type); }
int HcclScatter(void *from, void *to, uint64_t count, int type, int root, Comm comm) {
  HCCL("scatter", comm, from, to, count, type, root);
}
int HcclAlltoAll(void *from, uint64_t count, int type, void *to, uint64_t, int, Comm comm) {
  HCCL("all_to_all", comm, from, to, count, type);
}
int HcclAlltoAllV(void *from, void *sent, void *sent_at, int type, void *to, void *taken, void *taken_at, int, Comm comm) {
  HCCL("uneven_all_to_all", comm, from, sent, sent_at, to, taken, taken_at, type);
}
int HcclSend(void *from, uint64_t count, int type, int peer, Comm comm) { HCCL("send", comm, from, count, type, peer); }
int HcclRecv(void *to, uint64_t count, int type, int peer, Comm comm) { HCCL("receive", comm, to, count, type, peer); }

struct Transfer {
  int receives;
  void *data;
  uint64_t count;
  int type, peer;
};

int HcclBatchSendRecv(Transfer *transfers, int count, Comm comm) {
  // Sends do not wait, so with all of them first no receive waits for ever.
  for (int receives : {0, 1})
    for (auto each = transfers; each < transfers + count; each++)
      if (each->receives == receives && (receives ? HcclRecv : HcclSend)(each->data, each->count, each->type, each->peer, comm))
        return HCCL_INTERNAL;
  return 0;
}

int HcclGetCommName(Comm comm, char *name) { return sprintf(name, "hccl-%p", comm), 0; }
int HcclGetCommAsyncError(Comm, int *error) { return *error = 0; }
SUCCEED(HcclCommDestroy) SUCCEED(HcclGetCommConfigCapability) SUCCEED(HcclSetConfig)

}  // extern "C"

#pragma GCC visibility pop

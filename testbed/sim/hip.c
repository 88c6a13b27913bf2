/* The simulator's HIP face, compiled against AMD's headers. As on AMD's runtime,
 * every thread starts on device 0, a context appears when a device is first used,
 * and a failure stays as the thread's last error until somebody asks. amd.c has the
 * rules for streams, events and captures. */
#define _GNU_SOURCE
#include <hip/hip_runtime_api.h>
#include <nvrtc.h>
#include <stdlib.h>
#include <string.h>

#include "sim.h"

static __thread int device;
static __thread hipError_t last_error;

__attribute__((constructor)) static void follow_amd(void) { sim.rules = sim_amd_rules; }

static CUcontext context_of(int ordinal) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static CUcontext contexts[MAX_DEVICES];
  pthread_mutex_lock(&lock);
  if (!contexts[ordinal]) cuDevicePrimaryCtxRetain(&contexts[ordinal], ordinal);
  pthread_mutex_unlock(&lock);
  return contexts[ordinal];
}

CUcontext sim_library_context(void) { return context_of(device); }

static hipError_t result(CUresult code) {
  hipError_t error = (hipError_t)code; /* Those that the simulator gives have the same numbers. */
  if (error) last_error = error;
  return error;
}

#define ON_DEVICE(call) return sim_current = context_of(device), result(call)
#define P(pointer) ((CUdeviceptr)(pointer))
#define S(stream) ((CUstream)(stream))
#define E(event) ((CUevent)(event))

static int version(void) { return sim.version ? sim.version : 60342134; }

hipError_t hipInit(unsigned flags) { return result(cuInit(flags)); }
hipError_t hipRuntimeGetVersion(int *out) { return *out = version(), hipSuccess; }
const char *hipGetErrorName(hipError_t error) { return error ? "hipError" : "hipSuccess"; }
const char *hipGetErrorString(hipError_t error) { return error ? "refused by the simulator" : "no error"; }

hipError_t hipGetLastError(void) {
  hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}

hipError_t hipGetDeviceCount(int *count) { return cuInit(0) ? result(CUDA_ERROR_NO_DEVICE) : result(cuDeviceGetCount(count)); }
hipError_t hipDeviceGet(hipDevice_t *out, int ordinal) { return result(cuDeviceGet(out, ordinal)); }
hipError_t hipDeviceGetName(char *name, int size, hipDevice_t d) { return result(cuDeviceGetName(name, size, d)); }
hipError_t hipDeviceGetPCIBusId(char *address, int size, int d) { return result(cuDeviceGetPCIBusId(address, size, d)); }
hipError_t hipDeviceCanAccessPeer(int *can, int d, int peer) { return result(cuDeviceCanAccessPeer(can, d, peer)); }
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) { ON_DEVICE(cuCtxEnablePeerAccess(context_of(peer), flags)); }
hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t d) { return result(cuDeviceTotalMem(bytes, d)); }
hipError_t hipGetDevice(int *out) { return *out = device, result(cuDeviceGet(out, device)); }
hipError_t hipSetDevice(int ordinal) { return result(cuDeviceGet(&device, ordinal)); }

/* These are cards with no serial number, which ROCr all calls "GPU-XX". */
hipError_t hipDeviceGetUuid(hipUUID *uuid, hipDevice_t d) { return *uuid = (hipUUID){"XX"}, result(cuDeviceGet(&d, d)); }

#define TARGET "gfx942:sramecc+:xnack-"

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int d) {
  *properties = (hipDeviceProp_t){.gcnArchName = TARGET};
  return result(cuDeviceGet(&d, d));
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int d) {
  if (attribute == hipDeviceAttributeMaxThreadsPerBlock) return result(cuDeviceGetAttribute(value, CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, d));
  if (attribute == hipDeviceAttributeMultiprocessorCount) return result(cuDeviceGetAttribute(value, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, d));
  if (attribute == hipDeviceAttributeWarpSize) return *value = 64, result(CUDA_SUCCESS);
  if (attribute == hipDeviceAttributeCooperativeLaunch) return *value = 1, result(CUDA_SUCCESS);
  if (attribute == hipDeviceAttributeMaxSharedMemoryPerBlock) return *value = sim.rules.default_shared, result(CUDA_SUCCESS);
  *value = 1;
  return result(attribute == hipDeviceAttributeCanUseStreamWaitValue || attribute == hipDeviceAttributeVirtualMemoryManagementSupported
                    ? CUDA_SUCCESS
                    : CUDA_ERROR_INVALID_VALUE);
}

hipError_t hipMalloc(void **p, size_t size) { ON_DEVICE(cuMemAlloc((CUdeviceptr *)p, size)); }
hipError_t hipExtMallocWithFlags(void **p, size_t size, unsigned flags) {
  return flags == hipMallocSignalMemory && size == 8 ? hipMalloc(p, size) : result(CUDA_ERROR_INVALID_VALUE);
}
hipError_t hipFree(void *p) { ON_DEVICE(cuMemFree(P(p))); }
hipError_t hipMemGetInfo(size_t *free_bytes, size_t *total) { ON_DEVICE(cuMemGetInfo(free_bytes, total)); }
hipError_t hipHostRegister(void *p, size_t size, unsigned flags) { ON_DEVICE(cuMemHostRegister(p, size, flags)); }
hipError_t hipHostGetDevicePointer(void **mapped, void *p, unsigned flags) { ON_DEVICE(cuMemHostGetDevicePointer((CUdeviceptr *)mapped, p, flags)); }
hipError_t hipHostUnregister(void *p) { ON_DEVICE(cuMemHostUnregister(p)); }
hipError_t hipMemcpyAsync(void *dst, const void *src, size_t size, hipMemcpyKind kind, hipStream_t s) {
  ON_DEVICE(kind == hipMemcpyDefault ? cuMemcpyAsync(P(dst), P(src), size, S(s)) : CUDA_ERROR_INVALID_VALUE);
}
hipError_t hipMemcpyPeerAsync(void *dst, int to, const void *src, int from, size_t size, hipStream_t s) {
  ON_DEVICE(cuMemcpyPeerAsync(P(dst), context_of(to), P(src), context_of(from), size, S(s)));
}
hipError_t hipMemsetD8Async(hipDeviceptr_t p, unsigned char v, size_t n, hipStream_t s) { ON_DEVICE(cuMemsetD8Async(P(p), v, n, S(s))); }
hipError_t hipMemsetD16Async(hipDeviceptr_t p, unsigned short v, size_t n, hipStream_t s) { ON_DEVICE(cuMemsetD16Async(P(p), v, n, S(s))); }
hipError_t hipMemsetD32Async(hipDeviceptr_t p, int v, size_t n, hipStream_t s) { ON_DEVICE(cuMemsetD32Async(P(p), (unsigned)v, n, S(s))); }

hipError_t hipStreamCreateWithFlags(hipStream_t *s, unsigned flags) { ON_DEVICE(cuStreamCreate((CUstream *)s, flags)); }
hipError_t hipStreamCreateWithPriority(hipStream_t *s, unsigned flags, int p) { ON_DEVICE(cuStreamCreateWithPriority((CUstream *)s, flags, p)); }
hipError_t hipDeviceGetStreamPriorityRange(int *least, int *greatest) { ON_DEVICE(cuCtxGetStreamPriorityRange(least, greatest)); }
hipError_t hipStreamDestroy(hipStream_t s) { ON_DEVICE(cuStreamDestroy(S(s))); }
hipError_t hipStreamQuery(hipStream_t s) { ON_DEVICE(cuStreamQuery(S(s))); }
hipError_t hipStreamSynchronize(hipStream_t s) { ON_DEVICE(cuStreamSynchronize(S(s))); }
hipError_t hipStreamWaitEvent(hipStream_t s, hipEvent_t e, unsigned flags) { ON_DEVICE(cuStreamWaitEvent(S(s), E(e), flags)); }
hipError_t hipLaunchHostFunc(hipStream_t s, hipHostFn_t fn, void *arg) { ON_DEVICE(cuLaunchHostFunc(S(s), fn, arg)); }
hipError_t hipStreamWriteValue32(hipStream_t s, void *p, uint32_t value, unsigned flags) { ON_DEVICE(cuStreamWriteValue32(S(s), P(p), value, flags)); }
hipError_t hipStreamWaitValue32(hipStream_t s, void *p, uint32_t value, unsigned flags, uint32_t mask) {
  ON_DEVICE(flags == hipStreamWaitValueGte && mask == UINT32_MAX ? cuStreamWaitValue32(S(s), P(p), value, CU_STREAM_WAIT_VALUE_GEQ)
                                                                 : CUDA_ERROR_INVALID_VALUE);
}

hipError_t hipEventCreateWithFlags(hipEvent_t *e, unsigned flags) { ON_DEVICE(cuEventCreate((CUevent *)e, flags)); }
hipError_t hipEventDestroy(hipEvent_t e) { ON_DEVICE(cuEventDestroy(E(e))); }
hipError_t hipEventRecord(hipEvent_t e, hipStream_t s) { ON_DEVICE(cuEventRecord(E(e), S(s))); }
hipError_t hipEventQuery(hipEvent_t e) { ON_DEVICE(cuEventQuery(E(e))); }
hipError_t hipEventSynchronize(hipEvent_t e) { ON_DEVICE(cuEventSynchronize(E(e))); }
hipError_t hipEventElapsedTime(float *ms, hipEvent_t a, hipEvent_t b) { ON_DEVICE(cuEventElapsedTime(ms, E(a), E(b))); }

hipError_t hipModuleLoadData(hipModule_t *m, const void *image) { ON_DEVICE(cuModuleLoadDataEx((CUmodule *)m, image, 0, NULL, NULL)); }
hipError_t hipModuleUnload(hipModule_t m) { ON_DEVICE(cuModuleUnload((CUmodule)m)); }
hipError_t hipModuleGetFunction(hipFunction_t *f, hipModule_t m, const char *name) { ON_DEVICE(cuModuleGetFunction((CUfunction *)f, (CUmodule)m, name)); }
hipError_t hipFuncGetAttribute(int *value, hipFunction_attribute attribute, hipFunction_t f) {
  ON_DEVICE(cuFuncGetAttribute(value, (CUfunction_attribute)attribute, (CUfunction)f));
}
hipError_t hipModuleLaunchKernel(hipFunction_t f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                                 unsigned shared, hipStream_t s, void **args, void **extra) {
  ON_DEVICE(cuLaunchKernel((CUfunction)f, gx, gy, gz, bx, by, bz, shared, S(s), args, extra));
}
hipError_t hipModuleLaunchCooperativeKernel(hipFunction_t f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
                                            unsigned shared, hipStream_t s, void **args) {
  ON_DEVICE(cuLaunchCooperativeKernel((CUfunction)f, gx, gy, gz, bx, by, bz, shared, S(s), args));
}
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, hipFunction_t f, int threads, size_t shared) {
  ON_DEVICE(cuOccupancyMaxActiveBlocksPerMultiprocessor(blocks, (CUfunction)f, threads, shared));
}
hipError_t hipModuleGetGlobal(hipDeviceptr_t *address, size_t *size, hipModule_t m, const char *name) {
  ON_DEVICE(cuModuleGetGlobal((CUdeviceptr *)address, size, (CUmodule)m, name));
}

hipError_t hipStreamBeginCapture(hipStream_t s, hipStreamCaptureMode mode) { ON_DEVICE(cuStreamBeginCapture(S(s), (CUstreamCaptureMode)mode)); }
hipError_t hipStreamEndCapture(hipStream_t s, hipGraph_t *g) { ON_DEVICE(cuStreamEndCapture(S(s), (CUgraph *)g)); }
hipError_t hipStreamGetCaptureInfo_v2(hipStream_t s, hipStreamCaptureStatus *status, unsigned long long *id, hipGraph_t *g,
                                      const hipGraphNode_t **nodes, size_t *count) {
  ON_DEVICE(cuStreamGetCaptureInfo(S(s), (CUstreamCaptureStatus *)status, (cuuint64_t *)id, (CUgraph *)g, (const CUgraphNode **)nodes, count));
}
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) { return result(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode)); }
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t *x, hipGraph_t g, unsigned long long flags) {
  ON_DEVICE(cuGraphInstantiateWithFlags((CUgraphExec *)x, (CUgraph)g, flags));
}
hipError_t hipGraphLaunch(hipGraphExec_t x, hipStream_t s) { ON_DEVICE(cuGraphLaunch((CUgraphExec)x, S(s))); }
hipError_t hipGraphDestroy(hipGraph_t g) { ON_DEVICE(cuGraphDestroy((CUgraph)g)); }
hipError_t hipGraphExecDestroy(hipGraphExec_t x) { ON_DEVICE(cuGraphExecDestroy((CUgraphExec)x)); }
hipError_t hipUserObjectCreate(hipUserObject_t *o, void *arg, hipHostFn_t destroy, unsigned refs, unsigned flags) {
  ON_DEVICE(cuUserObjectCreate((CUuserObject *)o, arg, destroy, refs, flags));
}
hipError_t hipUserObjectRelease(hipUserObject_t o, unsigned count) { ON_DEVICE(cuUserObjectRelease((CUuserObject)o, count)); }
hipError_t hipGraphRetainUserObject(hipGraph_t g, hipUserObject_t o, unsigned count, unsigned flags) {
  ON_DEVICE(cuGraphRetainUserObject((CUgraph)g, (CUuserObject)o, count, flags));
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *h, void *p) { ON_DEVICE(cuIpcGetMemHandle((CUipcMemHandle *)h, P(p))); }
hipError_t hipIpcCloseMemHandle(void *p) { ON_DEVICE(cuIpcCloseMemHandle(P(p))); }
hipError_t hipIpcGetEventHandle(hipIpcEventHandle_t *h, hipEvent_t e) { ON_DEVICE(cuIpcGetEventHandle((CUipcEventHandle *)h, E(e))); }
hipError_t hipIpcOpenMemHandle(void **p, hipIpcMemHandle_t h, unsigned flags) {
  CUipcMemHandle same;
  memcpy(&same, &h, sizeof same);
  ON_DEVICE(cuIpcOpenMemHandle((CUdeviceptr *)p, same, flags));
}
hipError_t hipIpcOpenEventHandle(hipEvent_t *e, hipIpcEventHandle_t h) {
  CUipcEventHandle same;
  memcpy(&same, &h, sizeof same);
  ON_DEVICE(cuIpcOpenEventHandle((CUevent *)e, same));
}

static CUmemAllocationProp cuda_prop(const hipMemAllocationProp *p) {
  return (CUmemAllocationProp){.type = (CUmemAllocationType)p->type,
                               .requestedHandleTypes = (CUmemAllocationHandleType)p->requestedHandleType,
                               .location = {(CUmemLocationType)p->location.type, p->location.id}};
}

#define PHYSICAL(handle) ((CUmemGenericAllocationHandle)(handle))

hipError_t hipMemGetAllocationGranularity(size_t *size, const hipMemAllocationProp *prop, hipMemAllocationGranularity_flags option) {
  CUmemAllocationProp same = cuda_prop(prop);
  ON_DEVICE(cuMemGetAllocationGranularity(size, &same, (CUmemAllocationGranularity_flags)option));
}
hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *h, size_t size, const hipMemAllocationProp *prop, unsigned long long flags) {
  CUmemAllocationProp same = cuda_prop(prop);
  ON_DEVICE(cuMemCreate((CUmemGenericAllocationHandle *)h, size, &same, flags));
}
hipError_t hipMemRelease(hipMemGenericAllocationHandle_t h) { ON_DEVICE(cuMemRelease(PHYSICAL(h))); }
hipError_t hipMemAddressReserve(void **p, size_t size, size_t alignment, void *hint, unsigned long long flags) {
  ON_DEVICE(cuMemAddressReserve((CUdeviceptr *)p, size, alignment, P(hint), flags));
}
hipError_t hipMemAddressFree(void *p, size_t size) { ON_DEVICE(cuMemAddressFree(P(p), size)); }
hipError_t hipMemMap(void *p, size_t size, size_t offset, hipMemGenericAllocationHandle_t h, unsigned long long flags) {
  ON_DEVICE(cuMemMap(P(p), size, offset, PHYSICAL(h), flags));
}
hipError_t hipMemUnmap(void *p, size_t size) { ON_DEVICE(cuMemUnmap(P(p), size)); }
hipError_t hipMemSetAccess(void *p, size_t size, const hipMemAccessDesc *access, size_t count) {
  CUmemAccessDesc same = {{(CUmemLocationType)access->location.type, access->location.id}, (CUmemAccess_flags)access->flags};
  ON_DEVICE(cuMemSetAccess(P(p), size, &same, count));
}
hipError_t hipMemExportToShareableHandle(void *out, hipMemGenericAllocationHandle_t h, hipMemAllocationHandleType type, unsigned long long flags) {
  ON_DEVICE(cuMemExportToShareableHandle(out, PHYSICAL(h), (CUmemAllocationHandleType)type, flags));
}
/* Before ROCm 7.1 it took the descriptor's address. */
hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t *h, void *file, hipMemAllocationHandleType type) {
  if (version() < 70100000) file = (void *)(uintptr_t)(*(int *)file);
  ON_DEVICE(cuMemImportFromShareableHandle((CUmemGenericAllocationHandle *)h, file, (CUmemAllocationHandleType)type));
}

/* hiprtc's calls differ from NVRTC's in little but name. */
int hiprtcCreateProgram(nvrtcProgram *p, const char *source, const char *name, int n, const char **texts, const char **names) {
  return nvrtcCreateProgram(p, source, name, n, texts, names);
}
/* Unless it is told the target, it asks the unversioned libamdhip64.so (RTCProgram::findIsa),
 * which this installation is taken to lack. */
int hiprtcCompileProgram(nvrtcProgram p, int count, const char **options) {
  for (int i = 0; i < count; i++)
    if (strcmp(options[i], "--offload-arch=" TARGET) == 0) return nvrtcCompileProgram(p, count, options);
  return NVRTC_ERROR_COMPILATION;
}
int hiprtcAddNameExpression(nvrtcProgram p, const char *expression) { return nvrtcAddNameExpression(p, expression); }
int hiprtcGetLoweredName(nvrtcProgram p, const char *expression, const char **lowered) { return nvrtcGetLoweredName(p, expression, lowered); }
int hiprtcDestroyProgram(nvrtcProgram *p) { return nvrtcDestroyProgram(p); }
int hiprtcGetProgramLogSize(nvrtcProgram p, size_t *size) { return nvrtcGetProgramLogSize(p, size); }
int hiprtcGetProgramLog(nvrtcProgram p, char *log) { return nvrtcGetProgramLog(p, log); }
int hiprtcGetCodeSize(nvrtcProgram p, size_t *size) { return nvrtcGetCUBINSize(p, size); }
int hiprtcGetCode(nvrtcProgram p, char *code) { return nvrtcGetCUBIN(p, code); }

// HIP's NVIDIA platform is a header of inline functions over CUDA. This gives it
// the shape of libamdhip64, so that the HIP backend can run on an NVIDIA GPU. That
// shows the backend's calls and their order to be right, and nothing about AMD's
// runtime.
#include "compat.h"

#include <hip/hip_runtime_api.h>
#include <hip/hiprtc.h>

#include <mutex>
#include <set>
#include <string>
#include <vector>

using Stream = hipStream_t;
using Event = hipEvent_t;
using Physical = CUmemGenericAllocationHandle;
using Flags = unsigned long long;

// On AMD any call works on a fresh thread. CUDA's driver API needs a context first.
static void bind() {
  CUcontext context = nullptr;
  if (cuCtxGetCurrent(&context) != CUDA_SUCCESS || !context) cudaFree(nullptr);
}

// The header has taken the names, so the exports get theirs from labels.
#define EXPORT(type, name, params) \
  extern "C" type shim_##name params __asm__(#name); \
  type shim_##name params
// AMD's header does the mapping.
#define HEADER(name, params, args) EXPORT(int, name, params) { return name args; }
#define HEADER_BOUND(name, params, args) EXPORT(int, name, params) { return bind(), name args; }
// The 5.2 header lacks these or hides them from host compilers. Errors keep their numbers.
#define RUNTIME(name, params, args) EXPORT(int, hip##name, params) { return cuda##name args; }
#define DRIVER(name, params, args) EXPORT(int, hip##name, params) { return bind(), cu##name args; }

extern "C" const char* backplane_emulation() { return "HIP's NVIDIA platform, a layer over CUDA"; }

EXPORT(const char*, hipGetErrorName, (hipError_t e)) { return hipGetErrorName(e); }
EXPORT(const char*, hipGetErrorString, (hipError_t e)) { return hipGetErrorString(e); }
HEADER(hipInit, (unsigned flags), (flags))
HEADER(hipRuntimeGetVersion, (int* version), (version))
HEADER(hipGetLastError, (), ())
HEADER(hipGetDeviceCount, (int* count), (count))
HEADER(hipDeviceGet, (hipDevice_t* device, int ordinal), (device, ordinal))
HEADER(hipDeviceGetName, (char* name, int size, hipDevice_t device), (name, size, device))
HEADER(hipDeviceGetUuid, (hipUUID* uuid, hipDevice_t device), (uuid, device))
HEADER(hipDeviceTotalMem, (size_t* bytes, hipDevice_t device), (bytes, device))
HEADER(hipDeviceGetPCIBusId, (char* address, int size, hipDevice_t device), (address, size, device))
HEADER(hipDeviceCanAccessPeer, (int* can, int device, int peer), (can, device, peer))
HEADER(hipDeviceEnablePeerAccess, (int peer, unsigned flags), (peer, flags))
HEADER(hipGetDevice, (int* device), (device))
HEADER(hipSetDevice, (int device), (device))

EXPORT(int, hipDeviceGetAttribute, (int* value, hipDeviceAttribute_t attribute, int device)) {
  constexpr int virtualMemory = 89;  // Newer than the header.
  if (attribute == virtualMemory) return cuDeviceGetAttribute(value, CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, device);
  if (attribute == hipDeviceAttributeCanUseStreamWaitValue) return *value = 1, hipSuccess;
  return hipDeviceGetAttribute(value, attribute, device);
}

// AMD's signal memory is mapped host memory here, which hipFree must tell apart.
static std::mutex signalsLock;
static std::set<void*> signals;

EXPORT(int, hipExtMallocWithFlags, (void** p, size_t size, unsigned)) {
  hipError_t error = hipHostMalloc(p, size, hipHostMallocMapped);
  std::lock_guard<std::mutex> hold(signalsLock);
  if (error == hipSuccess) signals.insert(*p);
  return error;
}

EXPORT(int, hipFree, (void* p)) {
  std::unique_lock<std::mutex> hold(signalsLock);
  bool signal = signals.erase(p);
  hold.unlock();
  return signal ? hipHostFree(p) : hipFree(p);
}

HEADER(hipMalloc, (void** p, size_t size), (p, size))
HEADER(hipMemGetInfo, (size_t* free, size_t* total), (free, total))
HEADER(hipHostRegister, (void* p, size_t size, unsigned flags), (p, size, flags))
HEADER(hipHostUnregister, (void* p), (p))
HEADER(hipMemcpyAsync, (void* dst, const void* src, size_t size, hipMemcpyKind kind, Stream s), (dst, src, size, kind, s))
HEADER(hipMemcpyPeerAsync, (void* dst, int to, const void* src, int from, size_t size, Stream s), (dst, to, src, from, size, s))
HEADER_BOUND(hipMemsetD8Async, (hipDeviceptr_t p, unsigned char value, size_t n, Stream s), (p, value, n, s))
HEADER_BOUND(hipMemsetD16Async, (hipDeviceptr_t p, unsigned short value, size_t n, Stream s), (p, value, n, s))
HEADER_BOUND(hipMemsetD32Async, (hipDeviceptr_t p, int value, size_t n, Stream s), (p, value, n, s))

HEADER(hipStreamCreateWithFlags, (Stream* s, unsigned flags), (s, flags))
HEADER(hipStreamCreateWithPriority, (Stream* s, unsigned flags, int priority), (s, flags, priority))
HEADER(hipDeviceGetStreamPriorityRange, (int* least, int* greatest), (least, greatest))
HEADER(hipStreamDestroy, (Stream s), (s))
HEADER(hipStreamQuery, (Stream s), (s))
HEADER(hipStreamSynchronize, (Stream s), (s))
HEADER(hipStreamWaitEvent, (Stream s, Event e, unsigned flags), (s, e, flags))
DRIVER(StreamWriteValue32, (Stream s, CUdeviceptr p, uint32_t value, unsigned flags), (s, p, value, flags))
DRIVER(StreamWaitValue32, (Stream s, CUdeviceptr p, uint32_t value, unsigned flags, uint32_t), (s, p, value, flags))
RUNTIME(LaunchHostFunc, (Stream s, cudaHostFn_t fn, void* arg), (s, fn, arg))

HEADER(hipEventCreateWithFlags, (Event* e, unsigned flags), (e, flags))
HEADER(hipEventDestroy, (Event e), (e))
HEADER(hipEventRecord, (Event e, Stream s), (e, s))
HEADER(hipEventQuery, (Event e), (e))
HEADER(hipEventSynchronize, (Event e), (e))
HEADER(hipEventElapsedTime, (float* ms, Event start, Event end), (ms, start, end))

HEADER_BOUND(hipModuleLoadData, (hipModule_t* m, const void* image), (m, image))
HEADER_BOUND(hipModuleUnload, (hipModule_t m), (m))
HEADER_BOUND(hipModuleGetFunction, (hipFunction_t* f, hipModule_t m, const char* name), (f, m, name))
HEADER_BOUND(hipModuleGetGlobal, (hipDeviceptr_t* p, size_t* size, hipModule_t m, const char* name), (p, size, m, name))
DRIVER(FuncGetAttribute, (int* value, CUfunction_attribute attribute, CUfunction f), (value, attribute, f))
HEADER_BOUND(hipModuleLaunchKernel,
             (hipFunction_t f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared, Stream s,
              void** args, void** extra),
             (f, gx, gy, gz, bx, by, bz, shared, s, args, extra))
HEADER_BOUND(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor, (int* blocks, hipFunction_t f, int threads, size_t shared), (blocks, f, threads, shared))
EXPORT(int, hipModuleLaunchCooperativeKernel,
       (CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared, Stream s, void** args)) {
  return bind(), cuLaunchCooperativeKernel(f, gx, gy, gz, bx, by, bz, shared, s, args);
}

RUNTIME(StreamBeginCapture, (Stream s, cudaStreamCaptureMode mode), (s, mode))
RUNTIME(StreamEndCapture, (Stream s, cudaGraph_t* g), (s, g))
RUNTIME(ThreadExchangeStreamCaptureMode, (cudaStreamCaptureMode* mode), (mode))
RUNTIME(GraphInstantiateWithFlags, (cudaGraphExec_t* x, cudaGraph_t g, Flags flags), (x, g, flags))
RUNTIME(GraphLaunch, (cudaGraphExec_t x, Stream s), (x, s))
RUNTIME(GraphDestroy, (cudaGraph_t g), (g))
RUNTIME(GraphExecDestroy, (cudaGraphExec_t x), (x))
RUNTIME(UserObjectCreate, (cudaUserObject_t* o, void* arg, cudaHostFn_t destroy, unsigned refs, unsigned flags), (o, arg, destroy, refs, flags))
RUNTIME(UserObjectRelease, (cudaUserObject_t o, unsigned count), (o, count))
RUNTIME(GraphRetainUserObject, (cudaGraph_t g, cudaUserObject_t o, unsigned count, unsigned flags), (g, o, count, flags))
EXPORT(int, hipStreamGetCaptureInfo_v2,
       (Stream s, cudaStreamCaptureStatus* status, Flags* id, cudaGraph_t* g, const cudaGraphNode_t** nodes, size_t* count)) {
  return cudaStreamGetCaptureInfo(s, status, id, g, nodes, nullptr, count);
}

HEADER(hipIpcGetMemHandle, (hipIpcMemHandle_t* h, void* p), (h, p))
HEADER(hipIpcOpenMemHandle, (void** p, hipIpcMemHandle_t h, unsigned flags), (p, h, flags))
HEADER(hipIpcCloseMemHandle, (void* p), (p))
HEADER(hipIpcGetEventHandle, (hipIpcEventHandle_t* h, Event e), (h, e))
HEADER(hipIpcOpenEventHandle, (Event* e, hipIpcEventHandle_t h), (e, h))

DRIVER(MemGetAllocationGranularity, (size_t* size, const CUmemAllocationProp* prop, CUmemAllocationGranularity_flags option), (size, prop, option))
DRIVER(MemCreate, (Physical* h, size_t size, const CUmemAllocationProp* prop, Flags flags), (h, size, prop, flags))
DRIVER(MemRelease, (Physical h), (h))
DRIVER(MemAddressReserve, (CUdeviceptr* p, size_t size, size_t alignment, CUdeviceptr hint, Flags flags), (p, size, alignment, hint, flags))
DRIVER(MemAddressFree, (CUdeviceptr p, size_t size), (p, size))
DRIVER(MemMap, (CUdeviceptr p, size_t size, size_t offset, Physical h, Flags flags), (p, size, offset, h, flags))
DRIVER(MemUnmap, (CUdeviceptr p, size_t size), (p, size))
DRIVER(MemSetAccess, (CUdeviceptr p, size_t size, const CUmemAccessDesc* access, size_t count), (p, size, access, count))
DRIVER(MemExportToShareableHandle, (void* out, Physical h, CUmemAllocationHandleType type, Flags flags), (out, h, type, flags))
DRIVER(MemImportFromShareableHandle, (Physical* h, void* file, CUmemAllocationHandleType type), (h, file, type))

HEADER(hiprtcCreateProgram, (hiprtcProgram* p, const char* source, const char* name, int n, const char** texts, const char** names),
       (p, source, name, n, texts, names))
HEADER(hiprtcAddNameExpression, (hiprtcProgram p, const char* expression), (p, expression))
HEADER(hiprtcGetLoweredName, (hiprtcProgram p, const char* expression, const char** lowered), (p, expression, lowered))
HEADER(hiprtcDestroyProgram, (hiprtcProgram* p), (p))
HEADER(hiprtcGetProgramLogSize, (hiprtcProgram p, size_t* size), (p, size))
HEADER(hiprtcGetProgramLog, (hiprtcProgram p, char* log), (p, log))

// AMD's compiler gives a binary for the current device, where the header's mapping would give PTX.
EXPORT(int, hiprtcCompileProgram, (hiprtcProgram p, int count, const char** options)) {
  int device = 0, major = 0, minor = 0;
  cudaGetDevice(&device);
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
  cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device);
  std::string target = "--gpu-architecture=sm_" + std::to_string(10 * major + minor);
  std::vector<const char*> all(options, options + count);
  all.push_back(target.c_str());
  return hiprtcCompileProgram(p, count + 1, all.data());
}
EXPORT(int, hiprtcGetCodeSize, (hiprtcProgram p, size_t* size)) { return nvrtcGetCUBINSize(p, size); }
EXPORT(int, hiprtcGetCode, (hiprtcProgram p, char* code)) { return nvrtcGetCUBIN(p, code); }

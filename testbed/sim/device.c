/* Devices, contexts, errors, and what tests may ask of the simulator. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "sim.h"

sim_state sim = {.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
__thread CUcontext sim_current;

const char *backplane_emulation(void) { return "simulator"; }

#define COUNTER(name, value) \
  long name {                \
    LOCK();                  \
    return value;            \
  }
COUNTER(sim_calls(void), sim.calls)
COUNTER(sim_live_handles(void), sim.handles)
COUNTER(sim_allocations(void), sim.allocations)
/* Frees and event queries that were made while any capture was in progress. */
COUNTER(sim_disturbances(void), sim.disturbances)
COUNTER(sim_contexts_created(int device), sim.contexts[device].created)
COUNTER(sim_current_device(void), sim_current ? sim_current->device : -1)

static int setting(const char *name, int fallback) {
  const char *text = getenv(name);
  return text && *text ? atoi(text) : fallback;
}

CUresult cuInit(unsigned flags) {
  LOCK();
  REQUIRE(flags == 0, CUDA_ERROR_INVALID_VALUE);
  if (sim.devices > 0) return CUDA_SUCCESS;
  int devices = setting("BACKPLANE_SIM_DEVICES", 2);
  REQUIRE(devices > 0 && devices <= MAX_DEVICES, CUDA_ERROR_NO_DEVICE);
  sim.devices = devices;
  sim.version = setting("BACKPLANE_SIM_VERSION", 0);
  sim.seed = (unsigned)setting("BACKPLANE_SIM_SEED", 1);
  for (int i = 0; i < devices; i++) {
    sim.contexts[i].device = i;
    sim.contexts[i].legacy = sim_new_stream(&sim.contexts[i]);
  }
  sim_start_workers();
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
  *version = sim.version ? sim.version : CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = error == CUDA_ERROR_INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT" : "CUDA_ERROR";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == sim.fault ? "simulated fault" : "refused by the simulator";
  return CUDA_SUCCESS;
}

#define ENTER_DEVICE(device) \
  ENTER();                   \
  REQUIRE((device) >= 0 && (device) < sim.devices, CUDA_ERROR_INVALID_DEVICE)

CUresult cuDeviceGetCount(int *count) {
  ENTER();
  *count = sim.devices;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  ENTER_DEVICE(ordinal);
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
  ENTER_DEVICE(device);
  snprintf(name, (size_t)size, "Simulated GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  ENTER_DEVICE(device);
  memset(uuid, 0x50 + device, sizeof *uuid);
  return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  ENTER_DEVICE(device);
  *bytes = DEVICE_MEMORY;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  ENTER_DEVICE(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = 9; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; break;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: *value = 1; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  ENTER_DEVICE(device);
  TRY(sim.fault);
  *context = &sim.contexts[device];
  if ((*context)->retained++ == 0) (*context)->created++;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  ENTER_DEVICE(device);
  REQUIRE(sim.contexts[device].retained > 0, CUDA_ERROR_INVALID_CONTEXT);
  sim.contexts[device].retained--;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  ENTER();
  *context = sim_current;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  ENTER();
  sim_current = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
  ENTER_CONTEXT();
  *least = 0;
  *greatest = -3;
  return CUDA_SUCCESS;
}

/* Even the lenient version refuses a call under another device's context. */
CUresult sim_check_context(CUcontext owner) {
  TRY(sim.fault);
  REQUIRE(owner->retained, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  if (!sim_current) return sim.version >= 13000 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
  return sim_current == owner ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

// Prints the milliseconds that the CUDA driver takes to report a kernel's write to read-only memory.
// No recovery from such a fault can take less.
#include "peer.h"

static const char ptx[] =
    ".version 6.0\n.target sm_50\n.address_size 64\n"
    ".visible .entry wild(.param .u64 at) { .reg .b64 p; ld.param.u64 p, [at]; st.global.u8 [p], 1; ret; }";

int main(void) {
  const size_t size = 2 << 20;
  const CUmemAllocationProp prop = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  const CUmemAccessDesc read_only = {prop.location, CU_MEM_ACCESS_FLAGS_PROT_READ};
  CUcontext context;
  CUmodule module;
  CUfunction wild;
  CUmemGenericAllocationHandle physical;
  CUdeviceptr sealed;
  MUST(cuInit(0));
  MUST(cuDevicePrimaryCtxRetain(&context, 0));
  MUST(cuCtxSetCurrent(context));
  MUST(cuModuleLoadData(&module, ptx));
  MUST(cuModuleGetFunction(&wild, module, "wild"));
  MUST(cuMemCreate(&physical, size, &prop, 0));
  MUST(cuMemAddressReserve(&sealed, size, 0, 0, 0));
  MUST(cuMemMap(sealed, size, 0, physical, 0));
  MUST(cuMemSetAccess(sealed, size, &read_only, 1));

  int64_t start = now();
  MUST(cuLaunchKernel(wild, 1, 1, 1, 1, 1, 1, 0, NULL, (void *[]){&sealed}, NULL));
  MUST(cuStreamSynchronize(NULL) != CUDA_ERROR_ILLEGAL_ADDRESS);
  printf("%.1f\n", (double)(now() - start) / 1e6);
  return 0;
}

// What the runner needs of the hardware whose kernels it calls: an NVIDIA GPU if BP_CUDA is defined, and else the CPU.
#pragma once
#include <ATen/ATen.h>

#include "backplane_host.h"

namespace bp::runner {

// Memory for the operator that this thread is running, or null if the thread is not the runner's. loans.h defines both.
void *borrow(size_t size);
// Returns false if the address is not one that borrow gave.
bool give_back(void *address);

// The state of PyTorch's generator for CUDA.
struct Random {
  uint64_t seed, offset;
};

}  // namespace bp::runner

#ifdef BP_CUDA
#include "on_cuda.h"
#else
#include "on_cpu.h"
#endif

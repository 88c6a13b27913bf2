// The device's random generators.
#pragma once
#include "device.h"

namespace bp {

// The state of a generator for CUDA's kernels.
struct Philox {
  uint64_t seed = 0, offset = 0;
};

// Where CUDA's kernels are served, a generator has the state and the numbers of torch.cuda's. Elsewhere it stands for one of
// the CPU's, and a default generator for the CPU's default. So in both cases a seed gives the numbers that users know.
at::Generator new_generator(c10::DeviceIndex index, bool is_default);

// Returns the generator for an operator that runs on the CPU in the place of the device.
at::Generator cpu_generator(const at::Generator &generator);

// Returns the state of a generator where CUDA's kernels are served. The generator's mutex guards it.
Philox &philox_of(const at::Generator &generator);

}  // namespace bp

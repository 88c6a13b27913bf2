// The two calls that Inductor's generated code makes most. From Python each would take several times as long.
#pragma once
#include <torch/csrc/utils/pybind.h>

#include "device.h"

namespace bp {

// Queues the kernel in the device's current stream. Each letter says how a value is passed: as a pointer (p), as an integer of one
// byte (b), of four (i) or of eight (l), as a float (f) or a double (d), or not at all (-). It needs the GIL.
void launch_triton(int index, backplane_handle kernel, uint32_t block, uint32_t shared_bytes, bool cooperative, bool dependent,
                   std::string_view letters, uint32_t x, uint32_t y, uint32_t z, const py::tuple &values);

// Is torch.empty_strided on the current device, without the parsing and the dispatch that take most of that function's time.
at::Tensor empty_strided_quickly(const py::tuple &sizes, const py::tuple &strides, at::ScalarType dtype);

}  // namespace bp

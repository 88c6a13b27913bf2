#include "triton.h"

#include <torch/csrc/autograd/python_variable.h>

namespace bp {
namespace {

// A kernel may reach any byte from its pointer to the end of the storage.
backplane_handle pointer_to(py::handle value, c10::DeviceIndex index, Views &views) {
  TORCH_CHECK_TYPE(THPVariable_Check(value.ptr()), "a Triton kernel's pointer must be a tensor");
  const at::Tensor &t = THPVariable_Unpack(value.ptr());
  TORCH_CHECK_VALUE(t.device() == c10::Device(kType, index), "a kernel on ", c10::Device(kType, index), " got a tensor on ", t.device());
  if (t.numel() == 0) return 0;
  void *first = t.mutable_data_ptr();
  if (t.storage_offset() == 0) return memory_of(t.storage(), views);
  return views.emplace_back(range_of(first, t.storage().nbytes() - t.storage_offset() * t.itemsize()));
}

c10::DimVector numbers_in(const py::tuple &tuple) {
  c10::DimVector numbers;
  for (py::handle each : tuple) numbers.push_back(each.cast<int64_t>());
  return numbers;
}

}  // namespace

at::Tensor empty_strided_quickly(const py::tuple &sizes, const py::tuple &strides, at::ScalarType dtype) {
  c10::DimVector shape = numbers_in(sizes), steps = numbers_in(strides);
  py::gil_scoped_release released;
  return at::detail::empty_strided_generic(shape, steps, device_allocator(), kKeys, dtype);
}

void launch_triton(int index, backplane_handle kernel, uint32_t block, uint32_t shared_bytes, bool cooperative, bool dependent,
                   std::string_view letters, uint32_t x, uint32_t y, uint32_t z, const py::tuple &values) {
  constexpr size_t kMost = 64;
  TORCH_CHECK(letters.size() == values.size(), values.size(), " arguments for ", letters.size(), " parameters");
  backplane_arg args[kMost] = {};
  uint64_t numbers[kMost];
  Views views;
  int32_t count = 0;
  auto put = [&](auto number) { args[count] = {0, std::memcpy(&numbers[count], &number, sizeof number), sizeof number}; };
  for (size_t i = 0; i < letters.size(); i++) {
    if (letters[i] == '-') continue;
    py::handle value = PyTuple_GET_ITEM(values.ptr(), i);
    switch (letters[i]) {
      case 'p': args[count].memory = pointer_to(value, index, views); break;
      case 'b': put(static_cast<uint8_t>(PyLong_AsUnsignedLongLongMask(value.ptr()))); break;
      case 'i': put(static_cast<uint32_t>(PyLong_AsUnsignedLongLongMask(value.ptr()))); break;
      case 'l': put(PyLong_AsUnsignedLongLongMask(value.ptr())); break;
      case 'f': put(static_cast<float>(PyFloat_AsDouble(value.ptr()))); break;
      default: put(PyFloat_AsDouble(value.ptr()));
    }
    if (PyErr_Occurred()) throw py::error_already_set();
    count++; // The kernel was found with these parameters, so they are few enough.
  }
  backplane_geometry geometry{{x, y, z}, {block, 1, 1}, shared_bytes, {}, cooperative, dependent};
  py::gil_scoped_release released;
  BP_CALL(launch_with(current_stream(index), kernel, &geometry, args, count + 2)); // Triton's two pointers to scratch memory are null.
}

}  // namespace bp

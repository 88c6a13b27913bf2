// The operators that make tensors, view them and resize them. None reads an element.
#include <ATen/EmptyTensor.h>
#include <ATen/native/ResizeCommon.h>
#include <ATen/native/TensorFactories.h>
#include <torch/library.h>

#include "device.h"

namespace bp {

void resize_storage(const c10::Storage &storage, size_t size) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DeviceGuard on(storage.device());
  c10::DataPtr fresh = device_allocator()->allocate(size);
  if (storage.data()) device_allocator()->copy_data(fresh.get(), storage.data(), std::min(size, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

namespace {

c10::Device checked_options(std::optional<at::Layout> layout, std::optional<at::Device> device, std::optional<bool> pinned) {
  TORCH_CHECK(c10::layout_or_default(layout) == at::kStrided, "a Backplane device has only strided tensors");
  TORCH_CHECK(!c10::pinned_memory_or_default(pinned), "Only dense CPU tensors can be pinned");
  return device.value_or(kType);
}

bool fills_new_memory() { return at::globalContext().deterministicAlgorithms() && at::globalContext().deterministicFillUninitializedMemory(); }

at::Tensor made(at::Tensor fresh) { return fills_new_memory() ? at::native::fill_empty_deterministic_(fresh) : fresh; }

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pinned, std::optional<at::MemoryFormat> format) {
  c10::DeviceGuard on(checked_options(layout, device, pinned));
  return made(at::detail::empty_generic(size, device_allocator(), kKeys, c10::dtype_or_default(dtype), format));
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
                         std::optional<at::Device> device, std::optional<bool> pinned) {
  c10::DeviceGuard on(checked_options(layout, device, pinned));
  return made(at::detail::empty_strided_generic(size, stride, device_allocator(), kKeys, c10::dtype_or_default(dtype)));
}

// Autograd asks for zeros that take no memory. Real ones serve as well, and any kernel can read them.
at::Tensor zeros(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout, std::optional<at::Device> device,
                 std::optional<bool> pinned) {
  return empty(size, dtype, layout, device, pinned, {}).zero_();
}

// The CPU's operators would grow a storage with memcpy. After this they find it large enough, and only set the sizes.
void make_room(const c10::Storage &storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride, size_t element) {
  at::detail::check_size_nonnegative(size);
  TORCH_CHECK(offset >= 0, "Tensor: invalid storage offset ", offset);
  if (c10::multiply_integers(size) == 0) return;
  size_t needed = stride.empty() ? at::detail::computeStorageNbytesContiguous(size, element, offset)
                                 : at::detail::computeStorageNbytes(size, stride, element, offset);
  if (needed > storage.nbytes()) resize_storage(storage, needed);
}

const at::Tensor &resize(const at::Tensor &self, at::IntArrayRef size, std::optional<at::MemoryFormat> format) {
  auto had = static_cast<int64_t>(self.storage().nbytes());
  make_room(self.storage(), self.storage_offset(), size, self.sizes() == size ? self.strides() : at::IntArrayRef(), self.element_size());
  at::native::resize_(self, size, format);
  return fills_new_memory() ? at::native::fill_resize_deterministic_(self, had) : self;
}

at::Tensor &set_storage(at::Tensor &self, at::Storage storage, int64_t offset, at::IntArrayRef size, at::IntArrayRef stride) {
  TORCH_CHECK(storage.device() == self.device(), "Attempted to set the storage of a tensor on device \"", self.device(),
              "\" to a storage on different device \"", storage.device(), "\".");
  make_room(storage, offset, size, stride, self.element_size());
  return at::native::set_storage_cpu_(self, std::move(storage), offset, size, stride);
}

at::Tensor &set_nothing(at::Tensor &self) { return self.set_(at::empty({0}, self.options())); }

void record_tensor(at::Tensor &self, at::Stream stream) { record_stream(self.storage().data(), stream); }

// Module.to swaps a parameter's data only if this holds, and would otherwise untie shared weights.
bool can_swap_data(const at::Tensor &self, const at::Tensor &other) {
  auto plain = [](const at::Tensor &t) { return t.layout() == at::kStrided && !t.is_quantized() && !t.is_nested() && (t.is_cpu() || t.is_privateuseone()); };
  return plain(self) && plain(other);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", empty);
  m.impl("empty_strided", empty_strided);
  m.impl("_efficientzerotensor", zeros);
  m.impl("resize_", resize);
  m.impl("set_", set_nothing);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("record_stream", record_tensor);
  m.impl("_has_compatible_shallow_copy_type", can_swap_data);
  // PyTorch's own serve for any device.
  m.impl("set_.source_Storage", static_cast<at::Tensor &(*)(at::Tensor &, at::Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("unfold", static_cast<at::Tensor (*)(const at::Tensor &, int64_t, int64_t, int64_t)>(at::native::unfold));
  m.impl("view_as_real", at::native::view_as_real);
  m.impl("view_as_complex", at::native::view_as_complex);
}

}  // namespace
}  // namespace bp

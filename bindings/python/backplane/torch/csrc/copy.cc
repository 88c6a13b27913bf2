// Copies and fills. The device moves bytes, and PyTorch's kernels do any conversion, in the runner or on the CPU.
#include <ATen/MemoryOverlap.h>
#include <ATen/native/CPUFallback.h>
#include <torch/library.h>

#include "device.h"

namespace bp {
namespace {

// The bytes from a tensor's first element to the end of its last. PyTorch has no negative strides.
int64_t extent(const at::Tensor &t) { return static_cast<int64_t>(at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.element_size())); }

Handle extent_of(const at::Tensor &t) { return range_of(t.const_data_ptr(), extent(t)); }

backplane_handle stream_for(const at::Tensor &t) { return current_stream(t.device().index()); }

bool same_encoding(const at::Tensor &a, const at::Tensor &b) {
  return a.dtype() == b.dtype() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

// Whether a copy between two tensors of one shape is that of one run of bytes.
bool same_bytes(const at::Tensor &a, const at::Tensor &b) {
  bool same_order = a.strides() == b.strides() || (a.is_contiguous() && b.is_contiguous());
  return same_encoding(a, b) && a.is_non_overlapping_and_dense() && same_order;
}

at::Tensor encoded_like(const at::Tensor &t, at::Tensor fresh) {
  fresh._set_conj(t.is_conj());
  fresh._set_neg(t.is_neg());
  return fresh;
}

at::Tensor host_twin(const at::Tensor &t) { return encoded_like(t, at::empty_strided(t.sizes(), t.strides(), t.options().device(at::kCPU))); }

// Whether gathering the elements on the device would spare moving the gaps between them.
bool worth_packing(const at::Tensor &t) { return extent(t) > t.numel() * t.element_size() && device(t.device().index()).copies_strides; }

at::Tensor packed_twin(const at::Tensor &t) { return encoded_like(t, at::empty(t.sizes(), t.options())); }

void copy_strided(const at::Tensor &dst, const at::Tensor &src) { BP_CALL(tensor_copy_into(bytes_of(dst), bytes_of(src), stream_for(dst))); }

void read_extent(const at::Tensor &host, const at::Tensor &src) {
  BP_CALL(tensor_download(extent_of(src), stream_for(src), host.mutable_data_ptr(), extent(src)));
}

at::Tensor download(at::Tensor src) {
  if (worth_packing(src)) {
    at::Tensor packed = packed_twin(src);
    copy_strided(packed, src);
    src = packed;
  }
  at::Tensor host = host_twin(src);
  read_extent(host, src);
  return host;
}

// The fallback gets its arguments through this. They keep their strides, because some operators choose a method by those,
// and their derivatives must make the same choice. The determinant's would otherwise be transposed.
std::vector<at::Tensor> to_cpu(at::TensorList tensors) {
  std::vector<at::Tensor> twins;
  for (const at::Tensor &t : tensors) {
    if (!t.is_privateuseone() || t.is_non_overlapping_and_dense()) {
      twins.push_back(t.cpu());
    } else if (worth_packing(t) && at::has_internal_overlap(t) != at::MemOverlap::Yes) {
      twins.push_back(host_twin(t).copy_(download(t)));
    } else {
      twins.push_back(host_twin(t));
      read_extent(twins.back(), t);
    }
  }
  return twins;
}

void upload(const at::Tensor &dst, const at::Tensor &host) {
  if (worth_packing(dst)) {
    at::Tensor packed = packed_twin(dst);
    upload(packed, host);
    return copy_strided(dst, packed);
  }
  at::Tensor ready = host;
  if (!same_bytes(dst, host)) {
    ready = host_twin(dst);
    if (!dst.is_non_overlapping_and_dense()) read_extent(ready, dst); // The gaps must get back what they had.
    ready.copy_(host);
  }
  BP_CALL(tensor_write(extent_of(dst), stream_for(dst), ready.const_data_ptr(), extent(dst)));
}

// Whether the copy engine of t's device can reach host.
bool is_pinned_for(const at::Tensor &host, const at::Tensor &t) {
  std::optional<Location> at = locate(host.const_data_ptr());
  return at && at->buffer && at->device == t.device().index();
}

void copy_within_device(const at::Tensor &dst, const at::Tensor &src) {
  if (same_bytes(dst, src))
    BP_CALL(tensor_copy_into(extent_of(dst), extent_of(src), stream_for(dst)));
  else if (at::Tensor target = dst; served != Kernels::kNone)
    at::native::call_fallback_fn<fall_back, ATEN_OP(copy_)>::call(target, src, false);
  else if (same_encoding(dst, src) && device(dst.device().index()).copies_strides)
    copy_strided(dst, src);
  else
    upload(dst, download(src));
}

at::Tensor copy_from(const at::Tensor &source, const at::Tensor &dst, bool non_blocking) {
  at::Tensor src = source.expand(dst.sizes());
  if (dst.numel() == 0) return dst;
  at::assert_no_internal_overlap(dst);
  at::assert_no_partial_overlap(dst, source);
  dst.mutable_data_ptr(); // A storage that is shared until it is written gets its own memory.
  if (dst.device() == src.device()) {
    copy_within_device(dst, src);
    return dst;
  }
  const at::Tensor &ours = dst.is_privateuseone() ? dst : src, &other = dst.is_privateuseone() ? src : dst;
  if (other.is_cpu() && same_bytes(dst, src) && is_pinned_for(other, ours))
    BP_CALL(tensor_copy_into(extent_of(dst), extent_of(src), stream_for(ours)));
  else if (dst.is_privateuseone())
    upload(dst, src.is_privateuseone() ? download(src) : src.cpu());
  else if (dst.is_cpu() && same_bytes(dst, src))
    read_extent(dst, src);
  else
    dst.copy_(download(src));
  if (!non_blocking) BP_CALL(synchronize(stream_for(ours)));
  return dst;
}

// Where PyTorch has CUDA it would take CUDA's pinned memory for a non-blocking download, and the copy would then block.
at::Tensor to_copy(const at::Tensor &self, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout, std::optional<at::Device> to,
                   std::optional<bool> pin, bool non_blocking, std::optional<at::MemoryFormat> format) {
  bool stays = self.is_privateuseone() && to.value_or(self.device()) == self.device() && !pin.value_or(false);
  if (served != Kernels::kNone && stays && layout.value_or(at::kStrided) == at::kStrided) // The runner makes the result too, which is quicker.
    return at::native::call_fallback_fn<fall_back, ATEN_OP(_to_copy)>::call(self, dtype, layout, to, pin, false, format);
  if (!non_blocking || !self.is_privateuseone() || !to || !to->is_cpu() || layout.value_or(at::kStrided) != at::kStrided)
    return at::native::_to_copy(self, dtype, layout, to, pin, non_blocking, format);
  at::Tensor like = at::empty_like(self, self.options().device(at::kMeta).dtype(dtype.value_or(self.scalar_type())), format);
  at::Tensor host = at::detail::empty_strided_generic(like.sizes(), like.strides(), pinned_allocator(), c10::DispatchKeySet(c10::DispatchKey::CPU), like.scalar_type());
  return host.copy_(self, true);
}

// The fallback returns its results through this.
at::Tensor copy_and_resize(const at::Tensor &src, const at::Tensor &dst) {
  if (!dst.defined() || dst.is_same(src)) return dst;
  if (dst.sizes() != src.sizes()) dst.resize_(src.sizes());
  at::Tensor to = dst, from = src;
  for (int64_t i = 0; i < dst.dim(); i++) // The CPU lets a few operators, such as fill_, write an expanded tensor.
    if (dst.stride(i) == 0 && dst.size(i) > 1) to = to.narrow(i, 0, 1), from = from.narrow(i, 0, 1);
  to.copy_(from, true);
  return dst;
}

at::Scalar read_scalar(const at::Tensor &self) { return download(self).item(); }

void fill(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  at::Tensor self = torch::jit::peek(stack, 0, 2).toTensor();
  at::Tensor element = at::empty({1}, self.options().device(at::kCPU)).fill_(stack->back().toScalar());
  auto bytes = static_cast<const char *>(element.const_data_ptr());
  auto width = static_cast<int32_t>(std::min<int64_t>(self.element_size(), 4));
  // A device repeats at most four bytes.
  if (!self.is_non_overlapping_and_dense() || memcmp(bytes, bytes + width, self.element_size() - width) != 0) return fall_back(op, stack);
  if (self.numel() > 0) BP_CALL(tensor_fill(range_of(self.mutable_data_ptr(), extent(self)), stream_for(self), bytes, width));
  stack->pop_back();
}

at::Tensor &zero(at::Tensor &self) {
  if (!self.is_non_overlapping_and_dense()) return self.fill_(0);
  if (self.numel() > 0) BP_CALL(tensor_fill(range_of(self.mutable_data_ptr(), extent(self)), stream_for(self), "", 1));
  return self;
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", copy_and_resize);
  m.impl("_to_copy", to_copy);
  m.impl("_to_cpu", to_cpu);
  m.impl("_local_scalar_dense", read_scalar);
  m.impl("fill_.Scalar", torch::CppFunction::makeFromBoxedFunction<fill>());
  m.impl("zero_", zero);
}

// PyTorch would resolve a lazy conjugation or negation with a copy, which would come back here for ever.
void pass_copies(torch::Library &m) {
  for (const char *name : {"_copy_from", "_copy_from_and_resize"}) m.impl(name, torch::CppFunction::makeFallthrough());
}
TORCH_LIBRARY_IMPL(aten, Conjugate, m) { pass_copies(m); }
TORCH_LIBRARY_IMPL(aten, Negative, m) { pass_copies(m); }

}  // namespace
}  // namespace bp

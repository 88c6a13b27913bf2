// Which kernel scaled_dot_product_attention takes. Where CUDA's kernels are served, it is the one that torch.cuda would choose.
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "served/operators.h"

namespace bp {
namespace {

// The choice needs only a tensor's form, so it can also be made for the fake tensors of torch.compile.
//
// To read a symbolic size would compile the program for that size alone. The choice does not depend on a batch's size or a sequence's
// length, except that the lengths of the query and the key may have to be equal. So a made-up size stands in for those.
at::Tensor ghost_of(const at::Tensor &t, int64_t length) {
  c10::DimVector sizes, strides;
  bool is_concrete = !t.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
  for (int64_t i = 0; i < t.dim(); i++) {
    bool is_free = i == 0 || i == t.dim() - 2;
    c10::SymInt size = t.sym_size(i);
    sizes.push_back(is_free && !size.maybe_as_int() ? (i == 0 ? 2 : length) : size.guard_int(__FILE__, __LINE__));
  }
  strides = is_concrete ? c10::DimVector(t.strides()) : c10::contiguous_strides(sizes);
  if (!is_concrete && t.sym_stride(-1) != 1) strides.back() = 2;
  return at::Tensor(at::detail::empty_strided_meta(sizes, strides, t.scalar_type())).set_requires_grad(t.requires_grad() && at::GradMode::is_enabled());
}

int64_t choose(const at::Tensor &query, const at::Tensor &key, const at::Tensor &value, const std::optional<at::Tensor> &mask, double dropout,
               bool is_causal, std::optional<double> scale, bool enable_gqa) {
  constexpr auto kMath = static_cast<int64_t>(at::SDPBackend::math);
  if (query.dim() != 4 || key.dim() != 4) return kMath;
  int64_t apart = is_causal && query.sym_size(2) != key.sym_size(2) ? 8 : 0;
  at::Tensor asking = ghost_of(query, std::max<int64_t>(key.sym_size(2).maybe_as_int().value_or(128), 2 - apart) + apart);
  int64_t length = std::max<int64_t>(asking.size(2), 2) + apart;
  torch::jit::Stack stack{asking, ghost_of(key, length), ghost_of(value, length), c10::IValue(), dropout, is_causal, scale, enable_gqa};
  if (mask && mask->defined()) {
    // A mask's sizes are those of the query and the key, or one.
    const at::Tensor &q = stack[0].toTensor(), &k = stack[1].toTensor();
    const int64_t full[] = {q.size(0), q.size(1), q.size(2), k.size(2)};
    c10::DimVector sizes;
    for (int64_t i = -mask->dim(); i < 0; i++) sizes.push_back(mask->sym_size(i).maybe_as_int().value_or(full[std::max<int64_t>(4 + i, 0)]));
    c10::DimVector strides = c10::contiguous_strides(sizes);
    if (mask->dim() > 0 && mask->sym_stride(-1) != 1) strides.back() = 2;
    stack[3] = at::Tensor(at::detail::empty_strided_meta(sizes, strides, mask->scalar_type())).set_requires_grad(mask->requires_grad());
  }
  if (served != Kernels::kCUDA) { // _attention.py stands for the CPU's fused kernel.
    if (query.unsafeGetTensorImpl()->is_python_dispatch()) return kMath; // A compiler would foresee other strides than it gives.
    int64_t choice = at::native::_fused_sdp_choice_cpp(stack[0].toTensor(), stack[1].toTensor(), stack[2].toTensor(),
                                                       stack[3].toOptional<at::Tensor>(), dropout, is_causal, scale, enable_gqa);
    return choice == kMath ? kMath : static_cast<int64_t>(at::SDPBackend::overrideable);
  }
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::_fused_sdp_choice", "");
  c10::DeviceGuard on(query.device());
  return serve(op, stack) ? stack[0].toInt() : kMath;
}

// If the choice is flash attention, PyTorch calls the CPU's operator for any device that it does not know.
std::tuple<at::Tensor, at::Tensor> flash(const at::Tensor &query, const at::Tensor &key, const at::Tensor &value, double dropout, bool is_causal,
                                         const std::optional<at::Tensor> &mask, std::optional<double> scale) {
  TORCH_CHECK(!mask || !mask->defined(), "flash attention on a GPU takes no mask");
  int64_t width = query.sym_size(-1).guard_int(__FILE__, __LINE__), missing = -width & 7;
  auto padded = [&](const at::Tensor &t) { return missing == 0 ? t : at::pad(t, {0, missing}); };
  auto results = at::_scaled_dot_product_flash_attention(padded(query), padded(key), padded(value), dropout, is_causal, false,
                                                         scale.value_or(1 / std::sqrt(static_cast<double>(width))));
  return {missing == 0 ? std::get<0>(results) : std::get<0>(results).slice(-1, 0, width), std::get<1>(results)};
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) { m.impl("_fused_sdp_choice", choose); }

}  // namespace

void register_attention() {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose);
  if (served != Kernels::kCUDA) return;
  for (auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1})
    (new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__))->impl("_scaled_dot_product_flash_attention_for_cpu", flash);
}

}  // namespace bp

// Matrix products, through blas, where PyTorch's own kernels are not served.
// Any that it cannot take falls back, so the CPU also reports what is malformed.
#include <ATen/ExpandUtils.h>
#include <ATen/native/Resize.h>
#include <torch/library.h>

#include "device.h"

namespace bp {
namespace {

const char *blas_type(const at::Tensor &t) {
  auto type = t.scalar_type();
  return type == at::kFloat ? "float32" : type == at::kHalf ? "float16" : type == at::kBFloat16 ? "bfloat16" : nullptr;
}

bool has_dense_lines(const at::Tensor &t) { return (t.stride(-1) == 1 && t.stride(-2) >= t.size(-1)) || (t.stride(-2) == 1 && t.stride(-1) >= t.size(-2)); }

bool alike(const at::Tensor &a, const at::Tensor &b) { return a.device() == b.device() && a.dtype() == b.dtype() && !b.is_neg(); }

// Whether blas can multiply the two, which should have dims dimensions.
bool can_multiply(const at::Tensor &a, const at::Tensor &b, int64_t dims) {
  return a.is_privateuseone() && blas_type(a) && alike(a, b) && alike(b, a) && a.dim() == dims && b.dim() == dims && a.size(-1) == b.size(-2) &&
         (dims == 2 || a.size(0) == b.size(0)) && a.numel() > 0 && b.numel() > 0 && device(a.device().index()).multiplies;
}

// c = alpha a b + beta c
void gemm(const at::Tensor &a, const at::Tensor &b, const at::Tensor &c, float alpha, float beta) {
  if (!c.is_non_overlapping_and_dense() || !has_dense_lines(c) || (c.dim() == 3 && !c.is_contiguous())) {
    at::Tensor packed = at::empty(c.sizes(), c.options());
    gemm(a, b, beta == 0 ? packed : packed.copy_(c), alpha, beta);
    c.copy_(packed);
    return;
  }
  Device &d = device(c.device().index());
  backplane_handle blas = once(d.blas, [&](backplane_handle *out) {
    char *name;
    BP_CALL(blas_open(d.handle, out, &name));
    free(name);
  });
  auto operand = [](const at::Tensor &t) { return view_of(has_dense_lines(t) ? t : t.contiguous(), blas_type(t)); };
  c.mutable_data_ptr();
  BP_CALL(blas_gemm(blas, current_stream(c.device().index()), false, false, alpha, operand(a), operand(b), beta, operand(c)));
}

// The operators take (a, b, out), or (addend, a, b, beta, alpha, out). With dims of 1, b and out are vectors.
template <int64_t dims> void multiply(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  if (served != Kernels::kNone) return fall_back(op, stack);
  size_t count = op.schema().arguments().size();
  auto args = torch::jit::last(stack, count);
  bool adds = count > 3;
  at::Tensor a = args[adds].toTensor(), b = args[adds + 1].toTensor(), out = args.back().toTensor(), addend = adds ? args[0].toTensor() : out;
  at::Scalar beta = adds ? args[3].toScalar() : 0, alpha = adds ? args[4].toScalar() : 1;
  if (dims == 1 && b.dim() != 1) return fall_back(op, stack);
  if (dims == 1) b = b.unsqueeze(1);
  bool usual = can_multiply(a, b, std::max<int64_t>(dims, 2)) && alike(a, out) && alike(a, addend) && !beta.isComplex() && !alpha.isComplex();
  if (!usual || out.is_alias_of(a) || out.is_alias_of(b)) return fall_back(op, stack);
  std::vector<int64_t> shape(a.sizes().begin(), a.sizes().end() - 1);
  if (dims > 1) shape.push_back(b.size(-1));
  if (adds && !at::is_expandable_to(addend.sizes(), shape)) return fall_back(op, stack);
  at::native::resize_output(out, shape);
  if (beta.toFloat() != 0 && !out.is_same(addend)) out.copy_(addend);
  gemm(a, b, dims == 1 ? out.unsqueeze(1) : out, alpha.toFloat(), beta.toFloat());
  torch::jit::drop(stack, count);
  torch::jit::push(stack, out);
}

void dot(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  at::Tensor a = torch::jit::peek(stack, 0, 2).toTensor(), b = stack->back().toTensor();
  if (served != Kernels::kNone || a.dim() != 1 || b.dim() != 1 || !can_multiply(a.unsqueeze(0), b.unsqueeze(1), 2)) return fall_back(op, stack);
  at::Tensor out = at::empty({}, a.options());
  gemm(a.unsqueeze(0), b.unsqueeze(1), out.view({1, 1}), 1, 0);
  torch::jit::drop(stack, 2);
  torch::jit::push(stack, out);
}

// PyTorch's other forms of these operators come down to the ones with out.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("dot", torch::CppFunction::makeFromBoxedFunction<dot>());
  m.impl("addmv.out", torch::CppFunction::makeFromBoxedFunction<multiply<1>>());
  for (const char *name : {"mm.out", "addmm.out"}) m.impl(name, torch::CppFunction::makeFromBoxedFunction<multiply<2>>());
  for (const char *name : {"bmm.out", "baddbmm.out"}) m.impl(name, torch::CppFunction::makeFromBoxedFunction<multiply<3>>());
}

}  // namespace
}  // namespace bp

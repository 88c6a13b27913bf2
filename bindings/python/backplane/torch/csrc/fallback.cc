// An operator with no kernel of its own goes to the runner. If there is none, it runs on the CPU, and is counted.
#include <ATen/Operators.h>
#include <ATen/native/CPUFallback.h>
#include <torch/library.h>

#include <chrono>
#include <map>
#include <mutex>

#include "random.h"
#include "served/operators.h"

namespace bp {
namespace {

struct Ledger {
  // The mutex guards costs.
  std::mutex mutex;
  Costs costs;
} &ledger = *new Ledger;

// Calls visit for each tensor of a value, and returns the value with what that gave.
template <class Visit> c10::IValue map_tensors(const c10::IValue &value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) return visit(value.toTensor());
  if (!value.isList() || value.isIntList()) return value;
  c10::impl::GenericList mapped = value.toList().copy();
  for (size_t i = 0; i < mapped.size(); i++) mapped.set(i, map_tensors(mapped.get(i), visit));
  return mapped;
}

}  // namespace

void check_foreign(const c10::FunctionSchema &schema, const c10::Argument &param, const at::Tensor &t) {
  // On any accelerator these may stay on the CPU.
  const std::string &name = param.name();
  bool written = param.alias_info() && param.alias_info()->isWrite(), index = name == "indices" && param.type()->kind() == c10::TypeKind::ListType;
  bool allowed = t.is_cpu() && !written && (t.dim() == 0 || t.numel() == 0 || index || name.ends_with("lengths") || name == "targets" || name == "scalars");
  TORCH_CHECK(allowed, "Expected all tensors to be on the same device, but ", schema.name(), " got ", name, " on ", t.device(),
              " and another argument on ", kType);
}

void fall_back(const c10::OperatorHandle &op, torch::jit::Stack *stack) {
  if (served != Kernels::kNone && serve(op, *stack)) return;
  auto start = std::chrono::steady_clock::now();
  const c10::FunctionSchema &schema = op.schema();
  std::optional<c10::Device> home;
  int64_t bytes = 0;
  auto meet = [&](const at::Tensor &t) {
    if (!t.is_privateuseone()) return t;
    TORCH_CHECK(!home || *home == t.device(), "Expected all tensors to be on the same device, but ", schema.name(), " got ", *home, " and ", t.device());
    home = t.device(), bytes += t.numel() * t.element_size();
    return t;
  };
  auto arg = stack->end() - schema.arguments().size();
  for (const c10::Argument &param : schema.arguments()) {
    map_tensors(*arg, [&](const at::Tensor &t) {
      if (!t.is_privateuseone()) check_foreign(schema, param, t);
      return meet(t);
    });
    if (arg->isGenerator()) *arg = cpu_generator(arg->toGenerator());
    ++arg;
  }
  at::native::cpu_fallback(op, stack, /*error_on_views=*/true);
  // PyTorch puts the results where the first argument is, which may be a scalar on the CPU.
  for (size_t i = 0, count = schema.returns().size(); home && i < count; i++) {
    c10::IValue &result = torch::jit::peek(stack, i, count);
    if (!schema.returns()[i].alias_info()) result = map_tensors(result, [&](const at::Tensor &t) { return meet(t.is_cpu() ? t.to(*home) : t); });
  }
  std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  std::lock_guard hold(ledger.mutex);
  auto &[calls, seconds, moved] = ledger.costs[c10::toString(op.operator_name())];
  calls++, seconds += took.count(), moved += bytes;
}

Costs fallback_costs(bool reset) {
  std::lock_guard hold(ledger.mutex);
  return reset ? std::exchange(ledger.costs, {}) : ledger.costs;
}

namespace {

// The schemas of these two do not say that they update the running statistics, so the fallback would not copy those back.
std::tuple<at::Tensor, at::Tensor, at::Tensor> batch_norm(const at::Tensor &input, const std::optional<at::Tensor> &weight,
                                                          const std::optional<at::Tensor> &bias, const std::optional<at::Tensor> &running_mean,
                                                          const std::optional<at::Tensor> &running_var, bool training, double momentum, double epsilon) {
  at::Tensor mean = running_mean.value_or(at::Tensor()), variance = running_var.value_or(at::Tensor());
  TORCH_CHECK_VALUE(mean.defined() == variance.defined(), "running_mean and running_var must either both be None or neither be None");
  if (served != Kernels::kNone)
    return at::native::call_fallback_fn<fall_back, ATEN_OP(native_batch_norm)>::call(input, weight, bias, mean, variance, training, momentum, epsilon);
  if (!mean.defined()) return at::_native_batch_norm_legit(input, weight, bias, training, momentum, epsilon);
  if (!training) mean = mean.clone(), variance = variance.clone(); // They are then only read, and may be sealed.
  return at::_native_batch_norm_legit(input, weight, bias, mean, variance, training, momentum, epsilon);
}

std::tuple<at::Tensor, at::Tensor> update_statistics(const at::Tensor &input, const std::optional<at::Tensor> &running_mean,
                                                     const std::optional<at::Tensor> &running_var, double momentum) {
  batch_norm(input, {}, {}, running_mean, running_var, true, momentum, 1);
  return at::native::call_fallback_fn<fall_back, ATEN_OP(batch_norm_update_stats)>::call(input, {}, {}, momentum);
}

// A transformer asks this before it turns a padded batch into a nested tensor, which the device lacks.
bool can_nest(const at::Tensor &, const at::Tensor &) { return false; }

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<fall_back>()); }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("native_batch_norm", batch_norm);
  m.impl("batch_norm_update_stats", update_statistics);
  m.impl("_nested_tensor_from_mask_left_aligned", can_nest);
  // Left alone, the norms would become many operators, and the rest would ask the device for a kernel.
  for (const char *name : {"conj_physical_", "convolution", "_convolution", "convolution_backward", "native_layer_norm", "native_group_norm"})
    m.impl(name, torch::CppFunction::makeFromBoxedFunction<fall_back>());
  // The forms of these with out would warn that they resize it.
  for (const char *name : {"mse_loss", "smooth_l1_loss"}) m.impl(name, torch::CppFunction::makeFromBoxedFunction<fall_back>());
}

}  // namespace
}  // namespace bp

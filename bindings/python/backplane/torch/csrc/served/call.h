// One call of an operator: from its arguments to a request, and from a plan to its results.
#pragma once
#include "link.h"

namespace bp {

class Call : public wire::Encoder<Call> {
 public:
  // Throws wire::Unsupported for an argument that cannot travel.
  Call(const c10::OperatorHandle &op, torch::jit::Stack &stack);

  // Replaces the arguments on the stack with the results, and updates the arguments that were written.
  void finish(const Plan &plan, std::vector<c10::Storage> &lent);

  Request request;
  c10::DeviceIndex device = -1;
  // It is set if the operator draws random numbers with CUDA's kernels.
  std::optional<at::Generator> generator;
  // They are the operands, in the request's order.
  std::vector<c10::Storage> storages;

 private:
  friend Encoder;
  bool claims(c10::Device where);
  uint32_t number_of(const at::Tensor &t);
  void saw(const at::Tensor &t, uint32_t number, bool is_new);

  bool is_written(const c10::Argument &param) const;
  void move_indices(c10::IValue &indices) const;

  const c10::FunctionSchema &schema_;
  torch::jit::Stack &stack_;
  wire::Writer writer_;
  // These describe the argument that is being encoded.
  const c10::Argument *param_ = nullptr;
  bool writing_ = false;
  wire::Numbering storage_numbers_;
  // The first has the distinct tensors, and the second the indices of those that are written.
  std::vector<at::Tensor> arguments_;
  c10::DimVector written_;
  Views views_;
};

}  // namespace bp

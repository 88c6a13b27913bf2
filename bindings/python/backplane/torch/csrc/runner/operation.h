// One run of an operator: from a request to the tensors that it names, and from the results to an outcome.
//
// An outcome has the form of each argument that was written, and then the results. It numbers the operands' storages as the
// request did. Any further storage is new, and lies in one of the lent buffers.
#pragma once
#include <ATen/core/dispatch/Dispatcher.h>

#include "../wire.h"
#include "loans.h"

namespace bp::runner {

class Operation {
 public:
  // The reader is at the request's arguments.
  Operation(c10::OperatorHandle op, wire::Reader request, c10::Device device, c10::ArrayRef<Buffer> operands)
      : op_(op), device_(device), operands_(operands) {
    storages_.reserve(operands.size());
    for (const Buffer &operand : operands)
      storages_.emplace_back(c10::Storage::use_byte_size_t(), operand.size, c10::DataPtr(operand.address, device), allocator, true);
    wire::Decoder decoder(request, device, storages_, arguments_);
    stack_.reserve(op.schema().arguments().size());
    for (size_t left = op.schema().arguments().size(); left > 0; left--) stack_.push_back(decoder.get_value());
    written_ = request.get_numbers();
  }

  // Returns the outcome. An operator that is known to draw nothing leaves the generator alone, as a capture demands.
  std::string run(Random random, bool may_draw) {
    std::optional<Seeding> seeding;
    if (may_draw) seeding.emplace(device_, random);
    bool has_seeds = wire::Seeds::concern(op_.schema());
    if (has_seeds) wire::Seeds::fill_in(op_.schema().arguments(), stack_, random.seed, random.offset);
    op_.callBoxed(stack_);
    uint64_t advance = seeding ? seeding->advance() : 0;
    if (has_seeds) take_seeds_out(random, advance != 0);

    wire::Writer outcome;
    Results results(outcome, *this);
    outcome.put(advance);
    for (int64_t index : written_) {
      const at::Tensor &t = arguments_[index];
      wire::Form::put(outcome, t), outcome.put(results.number_of(t));
    }
    for (const c10::IValue &result : stack_) results.put_value(result);
    has_values_ = results.has_values;
    return std::move(outcome.bytes);
  }

  // The storages whose memory is new, by their numbers. Those are the new ones, and operands that have grown.
  std::vector<int64_t> fresh_storages() const {
    std::vector<int64_t> numbers;
    for (size_t i = 0; i < storages_.size(); i++)
      if (i >= operands_.size() || storages_[i].data() != operands_[i].address) numbers.push_back(i);
    return numbers;
  }
  const c10::Storage &storage(int64_t number) const { return storages_[number]; }

  bool ignores_data() const {
    bool is_tagged = op_.hasTag(at::Tag::dynamic_output_shape) || op_.hasTag(at::Tag::data_dependent_output);
    return !is_tagged && !has_values_ && runner::ignores_data(op_, arguments_);
  }

 private:
  struct Results : wire::Encoder<Results> {
    Results(wire::Writer &w, Operation &operation) : Encoder(w), of(operation) {
      for (const at::Tensor &t : of.arguments_) tensors.add(t.unsafeGetTensorImpl());
      for (const c10::Storage &storage : of.storages_) storages.add(storage.unsafeGetStorageImpl());
    }
    bool claims(c10::Device device) const { return device.type() == kType; }
    void saw(const at::Tensor &t, uint32_t, bool is_new) { has_values |= is_new && !claims(t.device()); }
    uint32_t number_of(const at::Tensor &t) {
      auto [number, is_new] = storages.add(t.storage().unsafeGetStorageImpl());
      if (is_new) of.storages_.push_back(t.storage());
      return number;
    }

    Operation &of;
    wire::Numbering storages;
    bool has_values = false;
  };

  // Without dropout the operator leaves them unset, and during a capture it puts them on the GPU.
  void take_seeds_out(Random random, bool are_used) {
    wire::Seeds::each(op_.schema().returns(), stack_, [&](c10::IValue &value, bool is_offset) {
      if (!are_used || wire::Seeds::number(value) == (is_offset ? random.offset : random.seed)) value = c10::IValue();
    });
  }

  c10::OperatorHandle op_;
  c10::Device device_;
  c10::ArrayRef<Buffer> operands_;
  std::vector<c10::Storage> storages_;
  std::vector<at::Tensor> arguments_;
  // The indices in arguments_ of the tensors that the operator writes.
  c10::DimVector written_;
  torch::jit::Stack stack_;
  // It is set if the outcome has the elements of a result on the CPU, such as a seed, which another run need not repeat.
  bool has_values_ = false;
};

}  // namespace bp::runner

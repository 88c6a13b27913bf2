#include "call.h"

namespace bp {

Call::Call(const c10::OperatorHandle &op, torch::jit::Stack &stack) : Encoder(writer_), schema_(op.schema()), stack_(stack) {
  bool is_random = served == Kernels::kCUDA ? wire::may_draw(op) : op.hasTag(at::Tag::nondeterministic_seeded);
  wire::Writer settings;
  settings.bytes.reserve(128), writer_.bytes.reserve(512);
  wire::each_setting([&](auto get, auto) { settings.put(get()); });
  writer_.put_text(settings.bytes), writer_.put_text(schema_.name()), writer_.put_text(schema_.overload_name());

  if (served == Kernels::kCUDA && wire::Seeds::concern(schema_)) {
    wire::Seeds::each(schema_.arguments(), stack, [&](c10::IValue &value, bool is_offset) {
      std::optional<uint64_t> number = wire::Seeds::number(value);
      if (number) (is_offset ? request.random.offset : request.random.seed) = *number, value = c10::IValue(), is_random = false;
    });
  }

  auto argument = stack.end() - schema_.arguments().size();
  for (const c10::Argument &param : schema_.arguments()) {
    param_ = &param, writing_ = is_written(param);
    if (argument->isList() && param.name() == "indices") move_indices(*argument);
    if (argument->isGenerator() && argument->toGenerator().defined()) generator = argument->toGenerator();
    put_value(*argument++);
  }
  writer_.put_numbers(written_);
  for (const c10::Storage &storage : storages) writer_.put(storage.nbytes()); // An operator grows a storage that is too small.
  request.text = std::move(writer_.bytes);

  if (device < 0) device = current_device();
  if ((is_random || generator) && served != Kernels::kCUDA) throw wire::Unsupported();
  if (is_random && !generator) generator = at::globalContext().defaultGenerator(c10::Device(kType, device));
  request.is_builtin = schema_.name().starts_with("aten::");
  if (!request.is_builtin) request.libraries = operator_libraries();
  for (size_t i = 0; i < storages.size(); i++) request.operands[i].memory = memory_of(storages[i], views_);
}

bool Call::is_written(const c10::Argument &param) const {
  if (param.alias_info()) return param.alias_info()->isWrite();
  // The schemas of several forms of batch normalization do not say that training updates the running statistics.
  if (!param.name().starts_with("running_") || schema_.name().find("backward") != std::string::npos) return false;
  std::optional<int> training = schema_.argumentIndexWithName("training");
  return training ? torch::jit::peek(stack_, *training, schema_.arguments().size()).toBool() : !schema_.name().ends_with("no_training");
}

// Indices may lie on the CPU. PyTorch would copy them to the device too, and they may be too many to travel in a request.
void Call::move_indices(c10::IValue &indices) const {
  const c10::IValue &indexed = torch::jit::peek(stack_, 0, schema_.arguments().size());
  if (!indexed.isTensor() || !indexed.toTensor().is_privateuseone()) return;
  c10::impl::GenericList moved = indices.toList().copy();
  for (size_t i = 0; i < moved.size(); i++)
    if (c10::IValue index = moved.get(i); index.isTensor() && index.toTensor().defined() && index.toTensor().is_cpu())
      moved.set(i, index.toTensor().to(indexed.toTensor().device()));
  indices = moved;
}

bool Call::claims(c10::Device where) {
  if (where.type() != kType) return false;
  c10::DeviceIndex index = where.has_index() ? where.index() : current_device();
  TORCH_CHECK(device < 0 || device == index, "Expected all tensors to be on the same device, but ", schema_.name(), " got ",
              c10::Device(kType, device), " and ", where);
  device = index;
  return true;
}

uint32_t Call::number_of(const at::Tensor &t) {
  auto [number, is_new] = storage_numbers_.add(t.storage().unsafeGetStorageImpl());
  if (is_new) storages.push_back(t.storage()), request.operands.push_back({0, BACKPLANE_READS});
  return number;
}

void Call::saw(const at::Tensor &t, uint32_t number, bool is_new) {
  if (is_new) arguments_.push_back(t);
  if (!t.is_privateuseone()) {
    // CUDA's kernels tell the CPU's tensors from their own, and raise as they would for torch.cuda.
    bool is_told_apart = served == Kernels::kCUDA && t.is_cpu() && !writing_ && t.nbytes() <= 1 << 20;
    if (!is_told_apart && !(t.is_meta() && schema_.name() == "aten::_fused_sdp_choice")) check_foreign(schema_, *param_, t);
    return;
  }
  bool fits = t.numel() == 0 || at::detail::computeStorageNbytes(t.sizes(), t.strides(), t.itemsize(), t.storage_offset()) <= t.storage().nbytes();
  TORCH_CHECK(fits, "the tensor has no memory: its storage was freed or shrunk");
  if (!writing_) return;
  t.storage().mutable_data(); // A storage that is shared until it is written gets its own memory.
  request.operands[number_of(t)].access |= BACKPLANE_WRITES;
  written_.push_back(number);
}

void Call::finish(const Plan &plan, std::vector<c10::Storage> &lent) {
  c10::Device where(kType, device);
  for (size_t i = 0; i < plan.fresh.size(); i++) {
    c10::Storage fresh = plan.homes[i] >= 0 ? lent[plan.homes[i]] : c10::Storage({}, 0, c10::DataPtr(nullptr, where), device_allocator(), true);
    if (plan.fresh[i] >= std::ssize(storages)) {
      storages.push_back(std::move(fresh));
      continue;
    }
    const c10::Storage &grown = storages[plan.fresh[i]];
    TORCH_CHECK(grown.resizable(), "Trying to resize storage that is not resizable");
    grown.set_nbytes(fresh.nbytes());
    grown.set_data_ptr_noswap(fresh.set_data_ptr(c10::DataPtr(nullptr, where)));
  }

  wire::Reader outcome(plan.outcome);
  auto advance = outcome.get<uint64_t>();
  if (generator) {
    std::lock_guard hold(generator->mutex());
    philox_of(*generator).offset += advance;
  }
  for (int64_t index : written_) {
    wire::Form form(outcome);
    const at::Tensor &t = arguments_[index];
    if (const c10::Storage &storage = storages.at(outcome.get<uint32_t>()); !storage.is_alias_of(t.storage()))
      t.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
    form.impose(t);
  }
  torch::jit::drop(stack_, schema_.arguments().size());
  wire::Decoder results(outcome, where, storages, arguments_);
  for (size_t left = schema_.returns().size(); left > 0; left--) stack_.push_back(results.get_value());
  if (wire::Seeds::concern(schema_)) wire::Seeds::fill_in(schema_.returns(), stack_, request.random.seed, request.random.offset);
}

}  // namespace bp

#include "random.h"

#include <ATen/CPUGeneratorImpl.h>

namespace bp {
namespace {

struct OverCPU final : c10::GeneratorImpl {
  OverCPU(c10::DeviceIndex index, at::Generator inner) : GeneratorImpl({kType, index}, kKeys), cpu(std::move(inner)) {}

  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return cpu.current_seed(); }
  uint64_t seed() override { return cpu.seed(); }
  void set_offset(uint64_t offset) override { TORCH_CHECK(offset == 0, "a generator of the CPU has no offset"); }
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl &state) override { cpu.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return cpu.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl *clone_impl() const override { return new OverCPU(device().index(), cpu.clone()); }

  at::Generator cpu;
};

// The state stays in the program, so it outlives a loss.
struct AsCUDA final : c10::GeneratorImpl {
  AsCUDA(c10::DeviceIndex index, Philox first) : GeneratorImpl({kType, index}, kKeys), state(first) {}

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  uint64_t seed() override { return set_current_seed(c10::detail::getNonDeterministicRandom(true)), state.seed; }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % 4 == 0, "offset must be a multiple of 4");
    state.offset = offset;
  }
  uint64_t get_offset() const override { return state.offset; }
  void set_state(const c10::TensorImpl &saved) override {
    at::detail::check_rng_state(saved);
    TORCH_CHECK(saved.numel() == sizeof state, "RNG state is wrong size");
    Philox wanted;
    std::memcpy(static_cast<void *>(&wanted), saved.data(), sizeof wanted);
    set_offset(wanted.offset), state.seed = wanted.seed;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::Tensor saved = at::detail::empty_cpu({sizeof state}, at::kByte);
    std::memcpy(saved.mutable_data_ptr(), &state, sizeof state);
    return saved.getIntrusivePtr();
  }
  GeneratorImpl *clone_impl() const override { return new AsCUDA(device().index(), state); }

  Philox state;
};

}  // namespace

at::Generator new_generator(c10::DeviceIndex index, bool is_default) {
  // The import may come after torch.manual_seed, which then has seeded only the CPU.
  const at::Generator &cpu = at::detail::getDefaultCPUGenerator();
  if (served == Kernels::kCUDA) return at::make_generator<AsCUDA>(index, Philox{is_default ? cpu.current_seed() : c10::default_rng_seed_val});
  return at::make_generator<OverCPU>(index, is_default ? cpu : at::detail::createCPUGenerator());
}

at::Generator cpu_generator(const at::Generator &generator) {
  if (!generator.defined() || generator.device().type() != kType) return generator;
  if (served != Kernels::kCUDA) return generator.get<OverCPU>()->cpu;
  at::Generator own = generator;
  std::lock_guard hold(own.mutex());
  Philox &state = philox_of(own);
  return at::detail::createCPUGenerator(c10::hash_combine(state.seed, state.offset += 4));
}

Philox &philox_of(const at::Generator &generator) {
  TORCH_CHECK(generator.device().type() == kType, "Expected a '", kType, "' device type for generator but found '", generator.device().type(), "'");
  return generator.get<AsCUDA>()->state;
}

}  // namespace bp

// What PyTorch asks of an accelerator as a whole, and random generators.
#include <ATen/CPUGeneratorImpl.h>

#include "device.h"

namespace bp {
namespace {

// Random operators run on the CPU, so a generator of the device stands for one of the CPU.
struct Generator final : c10::GeneratorImpl {
  Generator(c10::DeviceIndex index, at::Generator inner)
      : GeneratorImpl({kType, index < 0 ? current_device() : index}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), cpu(std::move(inner)) {}

  void set_current_seed(uint64_t seed) override { cpu.set_current_seed(seed); }
  uint64_t current_seed() const override { return cpu.current_seed(); }
  uint64_t seed() override { return cpu.seed(); }
  void set_offset(uint64_t offset) override { TORCH_CHECK(offset == 0, "a generator of the CPU has no offset"); }
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl &state) override { cpu.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return cpu.unsafeGetGeneratorImpl()->get_state(); }
  GeneratorImpl *clone_impl() const override { return new Generator(device().index(), cpu.clone()); }

  at::Generator cpu;
};

struct Hooks final : at::PrivateUse1HooksInterface {
  Hooks() {
    // They share the CPU's default generator, so a seed gives the very numbers that it does on the CPU.
    for (c10::DeviceIndex i = 0; i < device_count; i++) defaults.push_back(at::make_generator<Generator>(i, at::detail::getDefaultCPUGenerator()));
  }

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex index) const override { return is_open(index); }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex index) const override { exchangeDevice(index); }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override { return exchangeDevice(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    return c10::impl::getDeviceGuardImpl(kType)->exchangeDevice({kType, index}).index();
  }

  const at::Generator &getDefaultGenerator(c10::DeviceIndex index) const override { return defaults.at(index < 0 ? current_device() : index); }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    c10::DeviceGuard on({kType, index}); // It checks the index.
    return at::make_generator<Generator>(index, at::detail::createCPUGenerator());
  }

  at::Device getDeviceFromPtr(void *address) const override {
    std::optional<Location> at = locate(address);
    TORCH_CHECK(at, address, " is not memory of a Backplane device");
    return {kType, at->device};
  }
  // It is asked only of host memory. Where PyTorch has CUDA, pin_memory=True takes CUDA's, whatever the accelerator is.
  bool isPinnedPtr(const void *address) const override { return locate(address).has_value() || at::globalContext().isPinnedPtr(address, at::kCUDA); }
  c10::Allocator *getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  void resizePrivateUse1Bytes(const c10::Storage &storage, size_t size) const override { resize_storage(storage, size); }

  std::vector<at::Generator> defaults;
};

}  // namespace

at::PrivateUse1HooksInterface *new_hooks() { return new Hooks; }

at::Generator cpu_generator(const at::Generator &generator) {
  return generator.defined() && generator.device().type() == kType ? generator.get<Generator>()->cpu : generator;
}

}  // namespace bp

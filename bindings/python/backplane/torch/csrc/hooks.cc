// What PyTorch asks of an accelerator as a whole.
#include "random.h"

namespace bp {
namespace {

struct Hooks final : at::PrivateUse1HooksInterface {
  Hooks() {
    for (c10::DeviceIndex i = 0; i < device_count; i++) defaults.push_back(new_generator(i, true));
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
    return new_generator(index < 0 ? current_device() : index, false);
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

}  // namespace bp

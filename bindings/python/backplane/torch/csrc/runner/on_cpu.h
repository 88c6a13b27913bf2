// hardware.h for the CPU. on_cuda.h says what each name is for.
#pragma once
#include <c10/core/CPUAllocator.h>

#include <chrono>

namespace bp::runner {

constexpr auto kType = c10::DeviceType::CPU;
constexpr auto kKey = c10::DispatchKey::CPU;
// A thread that spins would take a core from the operators.
constexpr std::chrono::microseconds kSpin{0};

inline c10::Device device_of(const bp_host_call &) { return kType; }

inline c10::Allocator *original;

inline void release(void *address) {
  if (!give_back(address)) original->raw_deallocate(address);
}

// For any thread but the runner's it is the original, so it can stay in place in the program's own process too.
struct Allocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    void *address = size > 0 ? borrow(size) : nullptr;
    return address ? c10::DataPtr(address, address, release, kType) : original->allocate(size);
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void *dst, const void *src, size_t size) const override { default_copy_data(dst, src, size); }
};

inline Allocator *allocator;

inline void open_hardware(c10::Device, bool) {
  original = c10::GetCPUAllocator(), allocator = new Allocator;
  c10::SetCPUAllocator(allocator, 1);
}

struct Turn {
  Turn(c10::Device, void *, bool) {}
};

// The program keeps random operators to itself, so that a seed gives the CPU's own numbers.
struct Seeding {
  Seeding(c10::Device, Random) {}
  uint64_t advance() const { return 0; }
};

struct WaitWatch {
  WaitWatch() {}
  static bool caused(std::string_view) { return false; }
};

// A kernel of the CPU may raise for an index or an integer divisor, and nothing shows that it has looked at its data.
inline bool ignores_data(const c10::OperatorHandle &op, const std::vector<at::Tensor> &arguments) {
  const std::string &name = op.schema().name();
  bool plain = op.hasTag(at::Tag::pointwise) || name.ends_with("mm") || name == "aten::cat" || name.starts_with("aten::_fused_adam");
  return plain && std::ranges::all_of(arguments, [](const at::Tensor &t) { return t.is_floating_point() || t.dim() == 0; }) &&
         !arguments.empty() && arguments[0].is_floating_point();
}

}  // namespace bp::runner

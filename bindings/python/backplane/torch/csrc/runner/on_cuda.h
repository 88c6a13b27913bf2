// hardware.h for an NVIDIA GPU.
#pragma once
#include <c10/cuda/CUDAFunctions.h>
#include <torch/csrc/cuda/CUDAPluggableAllocator.h>

#include <chrono>

namespace bp::runner {

constexpr auto kType = c10::DeviceType::CUDA;
constexpr auto kKey = c10::DispatchKey::CUDA;
// A thread that sleeps wakes more slowly than an operator is queued, so it first spins for this long.
constexpr std::chrono::microseconds kSpin{2000};

inline c10::Device device_of(const bp_host_call &call) { return {kType, static_cast<c10::DeviceIndex>(call.device)}; }

// PyTorch's own allocator, which serves other threads, and any request that the program did not foresee.
inline c10::cuda::CUDACachingAllocator::CUDAAllocator *original;

inline void release(void *address) {
  if (address && !give_back(address)) original->raw_delete(address);
}

// Its base class answers the many questions that no operator asks.
struct Allocator final : torch::cuda::CUDAPluggableAllocator::CUDAPluggableAllocator {
  Allocator() : CUDAPluggableAllocator(nullptr, nullptr) { initialized_ = true; }
  c10::DataPtr allocate(size_t size) override {
    void *address = raw_alloc(size);
    return {address, address, release, {kType, c10::cuda::current_device()}};
  }
  void *raw_alloc(size_t size) override {
    void *address = size > 0 ? borrow(size) : nullptr;
    return address ? address : original->raw_alloc(size);
  }
  void *raw_alloc_with_stream(size_t size, cudaStream_t) override { return raw_alloc(size); }
  void raw_delete(void *address) override { release(address); }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void cacheInfo(c10::DeviceIndex device, size_t *largest) override { original->cacheInfo(device, largest); }
  void recordStream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) override { original->recordStream(data, stream); }
};

inline Allocator *allocator;

// Sets the calling thread up to run operators.
inline void open_hardware(c10::Device device, bool in_program) {
  at::globalContext().lazyInitDevice(kType);
  c10::cuda::set_device(device.index(), true);
  original = c10::cuda::CUDACachingAllocator::get(), allocator = new Allocator;
  if (!in_program) c10::cuda::CUDACachingAllocator::allocator = allocator;
}

// While it lasts, operators use the stream and the allocator. If the runner is in the program's own process, it then puts back
// what torch.cuda had.
class Turn {
 public:
  Turn(c10::Device device, void *stream, bool in_program) : in_program_(in_program) {
    c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromExternal(static_cast<cudaStream_t>(stream), device.index()));
    if (in_program) c10::cuda::CUDACachingAllocator::allocator = allocator;
  }
  ~Turn() {
    if (in_program_) c10::cuda::CUDACachingAllocator::allocator = original;
  }

 private:
  bool in_program_;
};

// While it lasts, the default generator has the program's state.
class Seeding {
 public:
  Seeding(c10::Device device, Random wanted) : generator_(at::globalContext().defaultGenerator(device)), wanted_(wanted) {
    before_ = {generator_.current_seed(), generator_.get_offset()};
    set(wanted);
  }
  ~Seeding() {
    try {
      set(before_);
    } catch (const c10::Error &) { // The GPU has faulted, and the operator or the next wait says so.
    }
  }
  uint64_t advance() const { return generator_.get_offset() - wanted_.offset; }

 private:
  void set(Random state) { generator_.set_current_seed(state.seed), generator_.set_offset(state.offset); }

  at::Generator generator_;
  Random wanted_, before_;
};

// While it lasts, an operator that waits for the GPU warns. What such an operator does may depend on its data.
class WaitWatch {
 public:
  WaitWatch() : before_(c10::cuda::warning_state().get_sync_debug_mode()) {
    c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_WARN);
  }
  ~WaitWatch() { c10::cuda::warning_state().set_sync_debug_mode(before_); }
  static bool caused(std::string_view warning) { return warning.starts_with("called a synchronizing CUDA operation"); }

 private:
  c10::cuda::SyncDebugMode before_;
};

// Whether an operator that did not wait is sure to do the same with other data. A GPU's kernel cannot raise.
inline bool ignores_data(const c10::OperatorHandle &, const std::vector<at::Tensor> &) { return true; }

}  // namespace bp::runner

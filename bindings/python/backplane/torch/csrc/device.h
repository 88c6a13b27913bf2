// PyTorch's device "backplane", through PrivateUse1 and over Backplane's C API. This has what its files share.
#pragma once
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include <atomic>
#include <map>
#include <memory>
#include <utility>

#include "backplane.h"

namespace bp {

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

// A child of fork has none of Backplane's threads.
inline std::atomic<bool> forked;

// These take the GIL. The first throws the package's own exception for a code, and the second what Ctrl-C has raised.
[[noreturn]] void fail(int32_t code);
void check_signals();
[[noreturn]] void refuse_capture(const char *why);
void before_call();
// Makes the call without the GIL, if this thread has it.
void without_gil(c10::function_ref<void()> call);
// The paths of the libraries from which the program has loaded operators.
std::vector<std::string> operator_libraries();

#define BP_STATUS(call) (::bp::before_call(), backplane_##call)
#define BP_CALL(call)                                     \
  do {                                                    \
    if (int32_t code_ = BP_STATUS(call)) ::bp::fail(code_); \
  } while (0)

// Owns a handle.
class Handle {
 public:
  Handle() = default;
  Handle(Handle &&other) noexcept : value_(std::exchange(other.value_, 0)) {}
  Handle &operator=(Handle &&other) noexcept { return swap(other), *this; }
  ~Handle() {
    if (value_ && !forked) backplane_close(value_);
  }
  void swap(Handle &other) noexcept { std::swap(value_, other.value_); }
  operator backplane_handle() const { return value_; }
  backplane_handle *out() { return &value_; }
  backplane_handle release() { return std::exchange(value_, 0); }

 private:
  backplane_handle value_ = 0;
};

// Fills a slot at its first use. No lock is held meanwhile, since making a handle may take the GIL.
template <class Make> backplane_handle once(std::atomic<backplane_handle> &slot, Make make) {
  if (backplane_handle known = slot.load()) return known;
  Handle made;
  make(made.out());
  backplane_handle other = 0;
  return slot.compare_exchange_strong(other, made) ? made.release() : other;
}

struct Device {
  // PyTorch never destroys a stream, so they come from a pool, as CUDA's do. The first is the default one, and
  // the second half is urgent.
  static constexpr int kPool = 32;
  // One more is kept for captures, so that no other thread's work can stray into one.
  static constexpr int kCaptureStream = 1 + 2 * kPool;
  std::atomic<backplane_handle> handle{}, blas{}, streams[kCaptureStream + 1] = {};
  std::atomic<unsigned> turn{};
  // These are set before the handle.
  std::atomic<bool> caches{}, pins{}, copies_strides{}, multiplies{};
  std::atomic<int64_t> memory{};
};

inline c10::DeviceIndex device_count, first_device;
c10::DeviceIndex current_device();
// Opens it at its first use. An index of -1 is the current device.
Device &device(c10::DeviceIndex index);
bool is_open(c10::DeviceIndex index);
backplane_handle stream_of(c10::Stream stream);
backplane_handle current_stream(c10::DeviceIndex index);
// Makes the current stream follow the work that all the device's other streams have now.
void follow_all_streams(c10::DeviceIndex index);
bool is_capturing(backplane_handle stream);

// Where an address lies. A device's addresses are made up, since the host may not be able to reach its memory.
struct Location {
  backplane_handle buffer;
  int64_t offset;
  c10::DeviceIndex device;
  // It is zero if other blocks share the buffer.
  size_t buffer_size;
};
std::optional<Location> locate(const void *address);
c10::Allocator *device_allocator();
// Allocates a block in a stream of one life of a device, which may be a spare. It sets memory to the block's own buffer.
c10::DataPtr allocate_on(c10::DeviceIndex index, backplane_handle life, backplane_handle stream, size_t size, backplane_handle *memory);
c10::Allocator *pinned_allocator();
void record_stream(const void *address, c10::Stream stream);
// These note and tell whether the program has had a Backplane tensor over the block at that address. Nothing tells when that ends.
void note_view(const void *address);
bool was_viewed(const void *address);
// Backplane's blocks have such sizes.
inline size_t rounded(size_t size) { return (size + 511) / 512 * 512; }

// Durable memory in which the blocks of several storages lie. The buffer is that memory on the live device.
struct Arena {
  ~Arena();
  Handle durable;
  std::atomic<backplane_handle> buffer{};
  c10::DeviceIndex device = 0;
  bool sealed = false;
};
// Returns null unless the block that starts at that address lies in an arena.
std::shared_ptr<Arena> arena_of(const void *address);
// Makes a block stand for bytes of an arena from now on. Its address stays.
void move_to_arena(const void *address, std::shared_ptr<Arena> arena, int64_t offset);
// Makes a lost device's pinned blocks count as ordinary memory, which they still are.
void unpin_blocks(c10::DeviceIndex index);
// It counts the times that blocks have got other memory under the same address. A graph from before has the old memory.
inline std::atomic<int64_t> epoch;
// Moves the tensors' storages into durable memory.
void keep(const std::vector<at::Tensor> &tensors, bool seal);
// Opens the successor of a lost device, and attaches the arenas to it.
void reopen(c10::DeviceIndex index);

// Each returns a Backplane tensor over the memory of one that is not empty. The last has the elements' bytes as
// one more dimension, which serves for any type.
Handle view_of(const at::Tensor &t, const char *dtype);
Handle range_of(const void *address, int64_t size);
Handle bytes_of(const at::Tensor &t);
// Returns a storage's bytes as a kernel's argument. If that takes a new handle, views gets it.
using Views = c10::SmallVector<Handle, 4>;
backplane_handle memory_of(const c10::Storage &storage, Views &views);

void resize_storage(const c10::Storage &storage, size_t size);
at::PrivateUse1HooksInterface *new_hooks();
void register_profiler();
void register_attention();

// Whose kernels run operators on the device's own memory. It is set at the start.
enum class Kernels { kNone, kCPU, kCUDA };
inline Kernels served = Kernels::kNone;
// Runs an operator in the runner, or else on the CPU.
void fall_back(const c10::OperatorHandle &op, torch::jit::Stack *stack);
// Throws unless an operator of the device may have that tensor of another device.
void check_foreign(const c10::FunctionSchema &schema, const c10::Argument &param, const at::Tensor &t);
// The calls, the seconds and the bytes of each operator that fell back.
using Costs = std::map<std::string, std::tuple<int64_t, double, int64_t>>;
Costs fallback_costs(bool reset);

}  // namespace bp

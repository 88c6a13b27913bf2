// Device and pinned memory. Backplane's allocator does the caching, and keeps memory for the work that uses it.
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>

#include <map>
#include <mutex>

#include "device.h"

namespace bp {
namespace {

using c10::CachingAllocator::StatArray;
using c10::CachingAllocator::StatType;
using c10::CachingDeviceAllocator::DeviceStats;

struct Block {
  Handle buffer;
  size_t size;
  c10::DeviceIndex device;
  // It stands in for pinned memory where the device has none.
  c10::DataPtr pageable;
  // It is what the block takes of the device's memory, or zero if the block is a spare's, which the statistics leave out.
  size_t counted = 0;
  // A durable block has no buffer of its own, and lies at that offset in the arena.
  std::shared_ptr<Arena> arena = nullptr;
  int64_t offset = 0;
  // It is set for pinned memory whose device was lost. The buffer then only keeps the memory.
  bool unpinned = false;
  bool viewed = false;
};

// No processor has such addresses, so code that reads a device's tensor on the host faults, and harms nothing.
constexpr uintptr_t kFirstAddress = uintptr_t{1} << 60;

// Tensors may be freed while the process ends, so it is never destroyed.
struct Registry {
  // The mutex guards the other fields. No call that may take the GIL is made under it.
  std::mutex mutex;
  std::map<uintptr_t, Block> blocks;
  uintptr_t next_address = kFirstAddress;
  std::map<c10::DeviceIndex, DeviceStats> stats;
} &registry = *new Registry;

constexpr StatArray DeviceStats::*kCounters[] = {&DeviceStats::allocation,     &DeviceStats::active,       &DeviceStats::allocated_bytes,
                                                 &DeviceStats::reserved_bytes, &DeviceStats::active_bytes, &DeviceStats::requested_bytes};

// Backplane's small blocks have up to this size.
constexpr size_t kSmall = 1 << 20;

// It needs the registry's mutex.
void count(const Block &block, void (c10::CachingAllocator::Stat::*change)(size_t)) {
  if (block.counted == 0) return;
  DeviceStats &stats = registry.stats[block.device];
  for (auto pool : {StatType::AGGREGATE, block.size <= kSmall ? StatType::SMALL_POOL : StatType::LARGE_POOL}) {
    auto note = [&](StatArray &counter, size_t amount) { (counter[static_cast<size_t>(pool)].*change)(amount); };
    note(stats.allocation, 1), note(stats.active, 1), note(stats.requested_bytes, block.size);
    note(stats.allocated_bytes, block.counted), note(stats.active_bytes, block.counted);
  }
}

void observe_cache(c10::DeviceIndex index) {
  backplane_memory_stats now;
  BP_CALL(device_memory(device(index).handle, &now));
  std::lock_guard hold(registry.mutex);
  DeviceStats &stats = registry.stats[index];
  auto &reserved = stats.reserved_bytes[static_cast<size_t>(StatType::AGGREGATE)];
  now.reserved > reserved.current ? reserved.increase(now.reserved - reserved.current) : reserved.decrease(reserved.current - now.reserved);
  stats.num_device_alloc = now.backend_allocations;
}

// It needs the registry's mutex.
void tell_profiler(void *address, const Block &block, int64_t sign) {
  if (!c10::memoryProfilingEnabled()) return;
  const DeviceStats &stats = registry.stats[block.device];
  c10::reportMemoryUsageToProfiler(address, sign * block.counted, stats.allocated_bytes[0].current, stats.reserved_bytes[0].current, {kType, block.device});
}

template <bool on_device> void free_block(void *address) {
  if (forked) return; // Another thread may have held the mutex.
  std::unique_lock hold(registry.mutex);
  auto block = registry.blocks.extract(reinterpret_cast<uintptr_t>(address));
  if (on_device) count(block.mapped(), &c10::CachingAllocator::Stat::decrease), tell_profiler(address, block.mapped(), -1);
  hold.unlock(); // The block closes its buffer after this.
}

struct DeviceAllocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t size) override {
    c10::Device where(kType, current_device());
    if (size == 0) return {nullptr, where};
    backplane_handle buffer;
    return allocate_on(where.index(), device(where.index()).handle, current_stream(where.index()), size, &buffer);
  }

  c10::DeleterFnPtr raw_deleter() const override { return free_block<true>; }

  void copy_data(void *dst, const void *src, size_t size) const override {
    auto n = static_cast<int64_t>(size);
    if (n > 0) BP_CALL(tensor_copy_into(range_of(dst, n), range_of(src, n), current_stream(locate(dst).value().device)));
  }

  bool initialized() override { return true; }

  void emptyCache(c10::MempoolId_t) override {
    for (c10::DeviceIndex i = 0; i < device_count; i++) {
      if (!is_open(i)) continue;
      BP_CALL(device_empty_cache(device(i).handle));
      observe_cache(i);
    }
  }

  void recordStream(const c10::DataPtr &data, c10::Stream stream) override { record_stream(data.get(), stream); }

  DeviceStats getDeviceStats(c10::DeviceIndex index) override {
    observe_cache(index);
    std::lock_guard hold(registry.mutex);
    return registry.stats[index];
  }

  void resetAccumulatedStats(c10::DeviceIndex index) override { reset(index, &c10::CachingAllocator::Stat::reset_accumulated); }
  void resetPeakStats(c10::DeviceIndex index) override { reset(index, &c10::CachingAllocator::Stat::reset_peak); }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex index) override {
    int64_t free_bytes, total;
    int32_t code = BP_STATUS(device_free_memory(device(index).handle, &free_bytes, &total));
    if (code == BACKPLANE_UNSUPPORTED) { // The backend cannot tell what others use. The total is zero if it is unknown.
      total = device(index).memory;
      free_bytes = std::max<int64_t>(total - getDeviceStats(index).reserved_bytes[0].current, 0);
    } else if (code) {
      fail(code);
    }
    return {free_bytes, total};
  }

  static void reset(c10::DeviceIndex index, void (c10::CachingAllocator::Stat::*what)()) {
    observe_cache(index);
    std::lock_guard hold(registry.mutex);
    for (auto counter : kCounters)
      for (auto &pool : registry.stats[index].*counter) (pool.*what)();
  }
};

struct PinnedAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    if (size == 0) return {nullptr, at::kCPU};
    Block block{{}, size, current_device(), {}};
    void *address;
    if (Device &d = device(block.device); d.pins) {
      BP_CALL(pinned_new(d.handle, static_cast<int64_t>(size), block.buffer.out()));
      BP_CALL(pinned_data(block.buffer, &address));
    } else {
      block.pageable = c10::GetDefaultCPUAllocator()->allocate(size);
      address = block.pageable.get();
    }
    std::lock_guard hold(registry.mutex);
    registry.blocks.emplace(reinterpret_cast<uintptr_t>(address), std::move(block));
    return {address, address, free_block<false>, at::kCPU};
  }

  void copy_data(void *dst, const void *src, size_t size) const override { default_copy_data(dst, src, size); }
};

Handle view_at(const void *address, const char *dtype, at::IntArrayRef shape, const int64_t *strides) {
  std::optional<Location> at = locate(address);
  TORCH_CHECK(at, "the tensor has no memory: its storage was freed, or is not Backplane's");
  Handle view;
  BP_CALL(view(at->buffer, at->offset, dtype, shape.data(), strides, static_cast<int32_t>(shape.size()), view.out()));
  return view;
}

}  // namespace

c10::DataPtr allocate_on(c10::DeviceIndex index, backplane_handle life, backplane_handle stream, size_t size, backplane_handle *memory) {
  Handle buffer;
  int32_t code = BP_STATUS(buffer_new(stream, static_cast<int64_t>(size), buffer.out()));
  if (code == BACKPLANE_OUT_OF_MEMORY) {
    std::lock_guard hold(registry.mutex);
    registry.stats[index].num_ooms++;
    TORCH_CHECK_WITH(OutOfMemoryError, false, backplane_error());
  }
  if (code) fail(code);
  bool is_spares = life != device(index).handle;
  if (!is_spares) observe_cache(index);
  *memory = buffer;
  Block block{std::move(buffer), size, index, {}, is_spares ? 0 : device(index).caches ? rounded(size) : size};
  std::lock_guard hold(registry.mutex);
  auto address = reinterpret_cast<void *>(std::exchange(registry.next_address, registry.next_address + rounded(size + 1)));
  count(block, &c10::CachingAllocator::Stat::increase), tell_profiler(address, block, 1);
  registry.blocks.emplace_hint(registry.blocks.end(), reinterpret_cast<uintptr_t>(address), std::move(block));
  return {address, address, free_block<true>, {kType, index}};
}

c10::Allocator *device_allocator() {
  static auto *allocator = new DeviceAllocator;
  return allocator;
}

c10::Allocator *pinned_allocator() {
  static auto *allocator = new PinnedAllocator;
  return allocator;
}

std::optional<Location> locate(const void *address) {
  if (forked) return {};
  auto wanted = reinterpret_cast<uintptr_t>(address);
  std::lock_guard hold(registry.mutex);
  auto after = registry.blocks.upper_bound(wanted);
  if (after == registry.blocks.begin()) return {};
  const auto &[start, block] = *std::prev(after);
  if (wanted - start >= block.size) return {};
  backplane_handle buffer = block.arena ? block.arena->buffer.load() : block.unpinned ? 0 : static_cast<backplane_handle>(block.buffer);
  return Location{buffer, block.offset + static_cast<int64_t>(wanted - start), block.device, block.arena ? 0 : block.size};
}

std::shared_ptr<Arena> arena_of(const void *address) {
  std::lock_guard hold(registry.mutex);
  auto found = registry.blocks.find(reinterpret_cast<uintptr_t>(address));
  return found == registry.blocks.end() ? nullptr : found->second.arena;
}

void note_view(const void *address) {
  std::lock_guard hold(registry.mutex);
  if (auto found = registry.blocks.find(reinterpret_cast<uintptr_t>(address)); found != registry.blocks.end()) found->second.viewed = true;
}

bool was_viewed(const void *address) {
  std::lock_guard hold(registry.mutex);
  auto found = registry.blocks.find(reinterpret_cast<uintptr_t>(address));
  return found != registry.blocks.end() && found->second.viewed;
}

void move_to_arena(const void *address, std::shared_ptr<Arena> arena, int64_t offset) {
  Handle old; // It and the old arena are released after the mutex.
  std::unique_lock hold(registry.mutex);
  Block &block = registry.blocks.at(reinterpret_cast<uintptr_t>(address));
  block.buffer.swap(old);
  block.arena.swap(arena);
  block.offset = offset;
  hold.unlock();
}

void unpin_blocks(c10::DeviceIndex index) {
  std::lock_guard hold(registry.mutex);
  for (auto &[address, block] : registry.blocks) block.unpinned |= block.device == index && address < kFirstAddress;
}

void record_stream(const void *address, c10::Stream stream) {
  // Backplane sees every copy and launch by itself. Work on another device cannot reach the memory in any other way.
  // An arena is never reused, and to mark it would make all its blocks count as written.
  if (arena_of(address)) return;
  if (auto at = locate(address); at && at->device == stream.device_index()) BP_CALL(stream_mark_used(stream_of(stream), at->buffer));
}

Handle view_of(const at::Tensor &t, const char *dtype) { return view_at(t.const_data_ptr(), dtype, t.sizes(), t.strides().data()); }

Handle range_of(const void *address, int64_t size) { return view_at(address, "uint8", size, nullptr); }

backplane_handle memory_of(const c10::Storage &storage, Views &views) {
  if (storage.nbytes() == 0) return 0;
  std::optional<Location> at = locate(storage.data());
  if (at && at->offset == 0 && at->buffer_size == storage.nbytes()) return at->buffer;
  return views.emplace_back(range_of(storage.data(), storage.nbytes()));
}

Handle bytes_of(const at::Tensor &t) {
  std::vector<int64_t> shape = t.sizes().vec(), strides = t.strides().vec();
  for (int64_t &stride : strides) stride *= t.element_size();
  shape.push_back(t.element_size()), strides.push_back(1);
  return view_at(t.const_data_ptr(), "uint8", shape, strides.data());
}

}  // namespace bp

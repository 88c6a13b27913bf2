// Moving storages into durable memory, and attaching that memory to a device's successor.
#include <mutex>

#include "served/operators.h"

namespace bp {
namespace {

struct Arenas {
  // The mutex guards all. An arena lasts as long as any block lies in it.
  std::mutex mutex;
  std::vector<std::weak_ptr<Arena>> all;
} &arenas = *new Arenas;

std::vector<std::shared_ptr<Arena>> living_arenas() {
  std::lock_guard hold(arenas.mutex);
  std::erase_if(arenas.all, [](const auto &arena) { return arena.expired(); });
  std::vector<std::shared_ptr<Arena>> living;
  for (const auto &each : arenas.all)
    if (auto arena = each.lock()) living.push_back(std::move(arena));
  return living;
}

void attach(Arena &arena) {
  Handle fresh;
  BP_CALL(durable_attach(arena.durable, device(arena.device).handle, fresh.out()));
  if (backplane_handle old = arena.buffer.exchange(fresh.release())) backplane_close(old);
}

// Whether the storage has to move. A sealed one stays, and so does one that is durable unless it is to be sealed.
bool must_move(const c10::Storage &storage, bool seal) {
  if (storage.nbytes() == 0) return false;
  std::shared_ptr<Arena> arena = arena_of(storage.data());
  return !arena || (seal && !arena->sealed);
}

}  // namespace

Arena::~Arena() {
  if (buffer && !forked) backplane_close(buffer);
}

void keep(const std::vector<at::Tensor> &tensors, bool seal) {
  // The storages of one device share an arena, since each piece of durable memory takes a descriptor and whole pages.
  std::map<c10::DeviceIndex, std::map<const void *, int64_t>> sizes;
  for (const at::Tensor &t : tensors) {
    t.storage().mutable_data(); // A storage that is shared until it is written gets its own memory.
    if (must_move(t.storage(), seal)) sizes[t.device().index()][t.storage().data()] = static_cast<int64_t>(t.storage().nbytes());
  }
  for (const auto &[index, storages] : sizes) {
    auto arena = std::make_shared<Arena>();
    arena->device = index, arena->sealed = seal;
    std::map<const void *, int64_t> offsets;
    int64_t total = 0;
    for (const auto &[address, size] : storages) offsets[address] = std::exchange(total, total + static_cast<int64_t>(rounded(size)));
    int32_t code = BP_STATUS(durable_new(device(index).handle, total, 0, arena->durable.out()));
    TORCH_CHECK_WITH(OutOfMemoryError, code != BACKPLANE_OUT_OF_MEMORY, backplane_error());
    if (code) fail(code);
    attach(*arena);
    BP_CALL(synchronize(device(index).handle)); // Any stream may still be writing the storages.
    for (const auto &[address, size] : storages) {
      Handle place;
      BP_CALL(view(arena->buffer, offsets[address], "uint8", &size, nullptr, 1, place.out()));
      BP_CALL(tensor_copy_into(place, range_of(address, size), current_stream(index)));
    }
    // A loss tears any write that the host has not seen finish. And until here, a failure leaves the storages as they were.
    BP_CALL(synchronize(current_stream(index)));
    if (seal) BP_CALL(durable_seal(arena->durable));
    for (const auto &[address, offset] : offsets) move_to_arena(address, arena, offset);
    epoch++;
    std::lock_guard hold(arenas.mutex);
    arenas.all.push_back(arena);
  }
}

void reopen(c10::DeviceIndex index) {
  Device &d = device(index);
  for (auto &slot : d.streams)
    if (backplane_handle old = slot.exchange(0)) backplane_close(old);
  if (backplane_handle old = d.blas.exchange(0)) backplane_close(old);
  d.handle = 0, epoch++;
  drop_lost_links(index);
  unpin_blocks(index);
  for (const auto &arena : living_arenas())
    if (arena->device == index) attach(*arena);
}

}  // namespace bp

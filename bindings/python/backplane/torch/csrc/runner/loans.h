// The memory that the program has lent to the running operator. PyTorch's allocator takes from it, so an operator's
// results come to lie in the program's own buffers, and its scratch memory counts as the program's.
#pragma once
#include <functional>
#include <mutex>
#include <set>
#include <unordered_map>

#include "../wire.h"
#include "hardware.h"

namespace bp::runner {

struct Buffer {
  void *address;
  size_t size;
};

// Only the runner's thread uses it, but for give_back.
class Loans {
 public:
  // Starts an operator, which has those buffers. It gets more from ask, or if that is empty from PyTorch's own allocator.
  void begin(c10::ArrayRef<Buffer> buffers, std::function<Buffer(size_t)> ask) {
    std::lock_guard hold(mutex_);
    ask_ = std::move(ask);
    for (const Buffer &buffer : buffers) free_.emplace(buffer.size, add(buffer));
  }

  void *take(size_t size) {
    std::unique_lock hold(mutex_);
    // The earliest buffer of that size is taken, so that an operator which is repeated puts each result where it did before.
    auto fit = free_.lower_bound({size, 0});
    if (fit != free_.end() && fit->first == size) return lend(free_.extract(fit).value().second);
    if (!ask_) return nullptr;
    hold.unlock();
    Buffer more = ask_(size);
    hold.lock();
    return lend(add(more));
  }

  bool give_back(void *address) {
    std::lock_guard hold(mutex_);
    auto loan = out_.extract(address);
    if (loan) free_.emplace(buffers_[loan.mapped()].size, loan.mapped());
    return loan || kept_.erase(address);
  }

  // The number of the buffer at that address, if the operator has it.
  std::optional<uint32_t> number_of(const void *address) {
    std::lock_guard hold(mutex_);
    auto loan = out_.find(address);
    return loan == out_.end() ? std::nullopt : std::optional(loan->second);
  }

  // Ends the operator that this question has started. Reports whether PyTorch has kept a buffer, as for cuBLAS's workspace.
  bool end(uint64_t question) {
    std::lock_guard hold(mutex_);
    buffers_.clear(), free_.clear(), ask_ = nullptr;
    if (out_.empty()) return false;
    for (auto [address, number] : std::exchange(out_, {})) kept_.emplace(address, wire::name_of_loan(question, number));
    return true;
  }

  // The names of all the loans that PyTorch has kept, and still has.
  std::vector<int64_t> still_kept() {
    std::lock_guard hold(mutex_);
    std::vector<int64_t> numbers;
    for (auto [address, number] : kept_) numbers.push_back(number);
    return numbers;
  }

 private:
  uint32_t add(Buffer buffer) { return buffers_.push_back(buffer), buffers_.size() - 1; }
  void *lend(uint32_t number) { return out_.emplace(buffers_[number].address, number), buffers_[number].address; }

  // The mutex guards all the other fields.
  std::mutex mutex_;
  std::function<Buffer(size_t)> ask_;
  std::vector<Buffer> buffers_;
  // Each buffer is either free, by its size, or out, by its address.
  std::set<std::pair<size_t, uint32_t>> free_;
  std::unordered_map<const void *, uint32_t> out_;
  std::unordered_map<const void *, int64_t> kept_;
};

// PyTorch frees memory while the process ends, so it is never destroyed.
static Loans &loans = *new Loans;
static thread_local bool is_runners_thread;

inline void *borrow(size_t size) { return is_runners_thread ? loans.take(size) : nullptr; }
inline bool give_back(void *address) { return loans.give_back(address); }

}  // namespace bp::runner

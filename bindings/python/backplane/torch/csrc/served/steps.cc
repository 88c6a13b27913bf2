// How a Link's steps reach the runner, and how their answers come back.
#include <c10/util/ScopeExit.h>
#include <c10/util/error.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <thread>

#include "link.h"

namespace bp {

using wire::Verb;

Link::Link(c10::DeviceIndex index, backplane_handle device, const std::string &runner, bool by_stream)
    : device(device), index_(index), by_stream_(by_stream) {
  backplane_source source{.format = "host-so", .code = runner.data(), .size = static_cast<int64_t>(runner.size())};
  BP_CALL(module_compile(device, &source, module_.out()));
}

Link::~Link() {
  if (mailbox_) munmap(mailbox_, mailbox_size_);
  for (int file : files_) close(file);
}

void Link::open(backplane_handle stream) {
  stream_ = stream;
  make_room(0);
}

void Link::launch(std::array<uint64_t, wire::kWords> words, Operand token, c10::ArrayRef<Operand> operands) {
  c10::SmallVector<backplane_arg, 16> args;
  std::string accesses;
  auto add = [&](Operand each) { args.push_back({each.memory, nullptr, 0}), accesses += static_cast<char>(each.access); };
  for (const uint64_t &word : words) args.push_back({0, &word, sizeof word});
  add(token);
  for (Operand each : operands) add(each);

  Handle &kernel = kernels_[accesses];
  if (!kernel) {
    std::vector<backplane_param> params(wire::kWords, {"uint64", 0});
    for (char access : accesses) params.push_back({"uint8", access});
    BP_CALL(module_kernel(module_, "step", params.data(), static_cast<int32_t>(params.size()), kernel.out()));
  }
  static const backplane_geometry kAny{};
  BP_CALL(launch_with(stream_, kernel, &kAny, args.data(), static_cast<int32_t>(args.size())));
}

// The host knows what work reads and writes only from each launch's own parameters. So buffers that do not fit in one launch are
// listed both before the operator and after it. All those launches update one token, which passes any damage among them.
void Link::submit(Verb verb, uint64_t number, Philox random, c10::ArrayRef<Operand> operands) {
  auto words = [&](Verb as, uint64_t staged) {
    return std::array{std::bit_cast<uint64_t>(wire::Head{as, staged, question_}), number, random.seed, random.offset};
  };
  TORCH_CHECK(operands.size() < 1 << 20, "an operator may have at most a million tensors");
  constexpr size_t kPart = wire::kBuffersPerLaunch;
  if (operands.size() <= kPart) return launch(words(verb, 0), {0, BACKPLANE_READS}, operands);

  Handle token;
  BP_CALL(buffer_new(stream_, 1, token.out()));
  constexpr int32_t kUpdates = BACKPLANE_READS | BACKPLANE_WRITES;
  size_t last = (operands.size() - 1) / kPart * kPart;
  for (size_t at = 0; at < last; at += kPart) launch(words(Verb::kStage, at), {token, at == 0 ? BACKPLANE_WRITES : kUpdates}, operands.slice(at, kPart));
  launch(words(verb, last), {token, kUpdates}, operands.slice(last));
  for (size_t at = 0; at < last; at += kPart) launch(words(Verb::kCover, 0), {token, kUpdates}, operands.slice(at, kPart));
}

void Link::ask(Verb verb, uint64_t number, Philox random, c10::ArrayRef<Operand> operands) {
  question_++;
  submit(verb, number, random, operands);
}

void Link::await() {
  auto has_answer = [&] { return mailbox_->answered == question_; };
  // To wait for the stream would be to wait for the GPU. But only that wait tells of a failure.
  auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(by_stream_ ? 0 : 20);
  while (!has_answer() && std::chrono::steady_clock::now() < end) std::this_thread::yield();
  while (!has_answer()) {
    int32_t code = BP_STATUS(synchronize_for(stream_, by_stream_ ? 50'000'000 : 1'000'000));
    if (code == BACKPLANE_CANCELED)
      check_signals();
    else if (code)
      fail(code);
    else
      TORCH_CHECK(has_answer(), "an operator has failed in the plugin, and another wait has reported why");
  }
}

void Link::make_room(size_t size) {
  if (sizeof *mailbox_ + size <= mailbox_size_) return;
  size = std::max<size_t>(2 * size, 1 << 20);
  int file = memfd_create("backplane-torch", MFD_CLOEXEC);
  TORCH_CHECK(file >= 0, "cannot share memory with the plugin: ", c10::utils::str_error(errno));
  files_.push_back(file);
  struct stat about;
  void *mapped = ftruncate(file, size) == 0 && fstat(file, &about) == 0 ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
  TORCH_CHECK(mapped != MAP_FAILED, "cannot share ", size, " bytes with the plugin: ", c10::utils::str_error(errno));
  if (mailbox_) munmap(mailbox_, mailbox_size_);
  mailbox_ = static_cast<wire::Mailbox *>(mapped), mailbox_size_ = size;
  // If this fails, the next request must try again.
  auto undoing = c10::make_scope_exit([&] { munmap(mailbox_, mailbox_size_), mailbox_ = nullptr, mailbox_size_ = 0; });
  ask(Verb::kAttach, static_cast<uint64_t>(getpid()) << 32 | file, {about.st_ino}, {});
  await();
  undoing.release();
}

}  // namespace bp

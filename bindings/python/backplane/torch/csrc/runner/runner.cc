// The runner: a library call that runs any of PyTorch's operators where the backend runs, on the backend's memory.
// served/link.h explains its steps.
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/ScopeExit.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>

#include "operation.h"
#include "worker.h"

namespace bp::runner {
namespace {

using wire::Answer;
using wire::Verb;

// In a list of homes, it stands for a storage that has no bytes.
constexpr int64_t kNowhere = -1;

// A request that can be repeated, and what it did.
struct Plan {
  c10::OperatorHandle op;
  std::string request;
  size_t operand_count;
  std::string outcome;
  // For each fresh storage, the number of the lent buffer in which it lay.
  std::vector<int64_t> homes;
};

struct Warnings final : c10::WarningHandler {
  void process(const c10::Warning &warning) override {
    if (WaitWatch::caused(warning.msg()))
      waited = true;
    else
      texts.push_back(warning.msg());
  }
  std::vector<std::string> texts;
  bool waited = false;
};

std::string text_of(const std::exception &error) {
  auto own = dynamic_cast<const c10::Error *>(&error);
  return own ? own->what_without_backtrace() : error.what();
}

at::Tensor bytes_at(const void *address, size_t size, c10::Device device) {
  return at::for_blob(const_cast<void *>(address), static_cast<int64_t>(size)).options(at::dtype(at::kByte).device(device)).target_device(device).make_tensor();
}

class Runner {
 public:
  // Throws if the step has failed. An operator's own error is an answer, and no failure, unless the operator was repeated.
  void step(const bp_host_call &call) {
    auto word = [&](wire::Word index) { return BP_HOST_ARG(&call, index, uint64_t); };
    auto head = std::bit_cast<wire::Head>(word(wire::kHeadWord));
    buffers_.resize(head.staged);
    for (int i = wire::kWords + 1; i < call.arg_count; i++) buffers_.push_back({BP_HOST_ARG(&call, i, void *), static_cast<size_t>(call.sizes[i])});
    auto verb = head.verb;
    if (verb == Verb::kStage || verb == Verb::kCover) return;
    TORCH_CHECK(broken_.empty(), broken_);
    uint64_t number = word(wire::kNumberWord);
    switch (verb_ = verb) {
      case Verb::kAttach: attach(device_of(call), number >> 32, static_cast<uint32_t>(number), word(wire::kSeedWord)); break;
      case Verb::kStart:
      case Verb::kRepeat:
        TORCH_CHECK(!worker_.is_paused(), "another operator is still waiting for memory");
        started_by_ = head.question, stream_ = call.stream, random_ = {word(wire::kSeedWord), word(wire::kOffsetWord)};
        on_worker([this, number] { verb_ == Verb::kStart ? start(number) : repeat(plans_.at(number)); });
        break;
      default:
        if (worker_.is_paused()) worker_.resume();
        if (verb == Verb::kAbandon) finish({}, {}); // The program asks only which loans PyTorch has kept.
    }
    if (verb != Verb::kRepeat && failure_.empty()) mailbox_->answered = head.question;
    if (!failure_.empty()) throw std::runtime_error(std::exchange(failure_, {}));
  }

 private:
  template <class Job> void on_worker(Job job) {
    worker_.run([this, job] {
      try {
        job();
      } catch (const std::exception &error) {
        failure_ = text_of(error);
      }
    });
  }

  void attach(c10::Device device, pid_t program, int descriptor, uint64_t inode) {
    std::string path = c10::str("/proc/", program, "/fd/", descriptor);
    int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    struct stat about = {};
    bool is_mailbox = fstat(file, &about) == 0 && about.st_ino == inode;
    size_t size = about.st_size;
    void *mapped = is_mailbox ? mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0) : MAP_FAILED;
    close(file);
    TORCH_CHECK(mapped != MAP_FAILED, "the plugin cannot map ", path);
    void *old = std::exchange(mailbox_, static_cast<wire::Mailbox *>(mapped));
    size_t old_size = std::exchange(mailbox_size_, size);
    if (old) return void(munmap(old, old_size));
    device_ = device, in_program_ = program == getpid();
    on_worker([this] {
      open_hardware(device_, in_program_);
      is_runners_thread = true;
      // The program's own dispatcher has seen to autograd, and the worker never ends.
      new at::AutoDispatchBelowADInplaceOrView;
    });
  }

  void answer(const wire::Writer &text) {
    TORCH_CHECK(text.bytes.size() <= mailbox_size_ - sizeof *mailbox_, "the operator's results are too many, or too large on the CPU");
    mailbox_->size = text.bytes.copy(mailbox_->text(), text.bytes.size());
  }

  Buffer ask_for(size_t size) {
    if (verb_ != Verb::kAbandon) {
      wire::Writer wish;
      wish.put(Answer::kWantsMemory, size);
      answer(wish);
      worker_.pause();
    }
    TORCH_CHECK_WITH(OutOfMemoryError, verb_ == Verb::kLend, "the device is out of memory for ", size, " more bytes");
    return buffers_.back();
  }

  // Returns a reader that is past the request's settings and name.
  wire::Reader apply_settings(std::string_view request) {
    wire::Reader r(request);
    std::string_view settings = r.get_text();
    if (!in_program_ && settings != settings_) {
      wire::Reader values(settings);
      wire::each_setting([&](auto get, auto set) {
        if (auto value = values.get<decltype(get())>(); value != get()) set(value);
      });
      settings_ = settings;
    }
    r.get_text(), r.get_text();
    return r;
  }

  // The reader is at the libraries that may define the operator.
  static c10::OperatorHandle find(std::string_view request, wire::Reader libraries) {
    wire::Reader r(request);
    r.get_text();
    c10::OperatorName name{std::string(r.get_text()), std::string(r.get_text())};
    while (!libraries.empty()) dlopen(std::string(libraries.get_text()).c_str(), RTLD_NOW); // One that fails defines nothing.
    std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (!op || (!name.name.starts_with("aten::") && !op->hasComputedKernelForDispatchKey(kKey))) throw wire::Unsupported();
    return *op;
  }

  // Runs the request in the mailbox, and asks the program for each piece of memory.
  void start(uint64_t number) {
    wire::Reader letter({mailbox_->text(), mailbox_->size});
    std::string request(letter.get_text());
    std::vector<Buffer> operands = buffers_;
    wire::Writer ending;
    Warnings warnings;
    loans.begin({}, [this](size_t size) { return ask_for(size); });
    try {
      c10::WarningUtils::WarningHandlerGuard listening(&warnings);
      c10::OperatorHandle op = find(request, letter);
      Turn turn(device_, stream_, in_program_);
      WaitWatch watch;
      Operation operation(op, apply_settings(request), device_, operands);
      Plan plan{op, request, operands.size(), operation.run(random_, wire::may_draw(op)), {}};
      std::vector<int64_t> fresh = operation.fresh_storages();
      std::vector<at::Tensor> copies;
      for (int64_t each : fresh) plan.homes.push_back(home_of(operation.storage(each), copies));
      ending.put(Answer::kDone, operation.ignores_data() && !warnings.waited && warnings.texts.empty());
      ending.put_numbers(fresh), ending.put_numbers(plan.homes), ending.put_text(plan.outcome);
      if (number != 0) plans_.insert_or_assign(number, std::move(plan));
    } catch (const wire::Unsupported &) {
      ending.put(Answer::kDeclined);
    } catch (const std::exception &error) {
      ending.put(Answer::kFailed, wire::Errors::index_of(error)), ending.put_text(text_of(error));
    }
    finish(ending, warnings);
  }

  void finish(const wire::Writer &ending, const Warnings &warnings) {
    wire::Writer reply;
    loans.end(started_by_);
    reply.put(Answer::kDone), reply.put_numbers(loans.still_kept()), reply.put_text(ending.bytes);
    for (const std::string &text : warnings.texts) reply.put_text(text);
    answer(reply);
  }

  // Returns the lent buffer that has a storage's bytes. A storage that came from elsewhere is copied, and the copy joins copies.
  int64_t home_of(const c10::Storage &storage, std::vector<at::Tensor> &copies) {
    if (storage.nbytes() == 0) return kNowhere;
    if (auto number = loans.number_of(storage.data())) return *number;
    return loans.number_of(copies.emplace_back(bytes_at(storage.data(), storage.nbytes(), device_).clone()).const_data_ptr()).value();
  }

  // Runs a request again. The program has made its results already, so they must be the plan's.
  void repeat(const Plan &plan) {
    c10::ArrayRef<Buffer> operands = c10::ArrayRef(buffers_).slice(0, plan.operand_count), lent = c10::ArrayRef(buffers_).slice(plan.operand_count);
    loans.begin(lent, nullptr);
    auto ending = c10::make_scope_exit([&] {
      // The program will use such a buffer for something else, and PyTorch would go on writing it.
      if (loans.end(started_by_)) failure_ = broken_ = c10::str(plan.op.operator_name(), " has kept memory that was only lent to it");
    });
    Turn turn(device_, stream_, in_program_);
    Operation operation(plan.op, apply_settings(plan.request), device_, operands);
    bool same = operation.run(random_, wire::advance_in(plan.outcome) != 0) == plan.outcome;
    std::vector<int64_t> fresh = operation.fresh_storages();
    TORCH_CHECK(same && fresh.size() == plan.homes.size(), plan.op.operator_name(), " has given other shapes than before for the same arguments");

    // A result is misplaced if the operator has allocated in another order. It may then lie in another result's home.
    std::vector<std::pair<Buffer, at::Tensor>> misplaced;
    for (size_t i = 0; i < fresh.size(); i++) {
      const c10::Storage &storage = operation.storage(fresh[i]);
      if (plan.homes[i] == kNowhere || storage.data() == lent[plan.homes[i]].address) continue;
      is_runners_thread = false; // The copy must not lie in any result's home.
      auto restore = c10::make_scope_exit([] { is_runners_thread = true; });
      misplaced.emplace_back(lent[plan.homes[i]], bytes_at(storage.data(), storage.nbytes(), device_).clone());
    }
    for (const auto &[home, copy] : misplaced) bytes_at(home.address, home.size, device_).copy_(copy);
  }

  Worker worker_;
  wire::Mailbox *mailbox_ = nullptr;
  size_t mailbox_size_ = 0;
  c10::Device device_ = kType;
  // It is set if the backend is linked, so that PyTorch's globals are the program's own.
  bool in_program_ = false;
  // These are the settings that were applied last.
  std::string settings_;
  std::unordered_map<uint64_t, Plan> plans_;
  // These describe the latest step.
  Verb verb_{};
  std::vector<Buffer> buffers_;
  // These describe the latest operator.
  uint64_t started_by_ = 0;
  void *stream_ = nullptr;
  Random random_{};
  // The first is why this step has failed, and the second why every step will.
  std::string failure_, broken_;
};

// Its worker runs until the process ends, so it is never destroyed. Each device loads a copy of this library.
Runner &the_runner = *new Runner;

template <class Body> int reporting(bp_host_call *call, Body body) try {
  body();
  return 0;
} catch (const std::exception &error) {
  snprintf(call->message, sizeof call->message, "%s", text_of(error).c_str());
  return 1;
}

}  // namespace
}  // namespace bp::runner

#pragma GCC visibility push(default)

extern "C" int step(bp_host_call *call) {
  return bp::runner::reporting(call, [&] { bp::runner::the_runner.step(*call); });
}

extern "C" int bp_host_open(bp_host_call *call) {
  return bp::runner::reporting(call, [] {
    // Another build of PyTorch may lay its objects out in another way.
    Dl_info found;
    dladdr(dlsym(dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD), "_ZN2at13globalContextEv"), &found);
    TORCH_CHECK(std::filesystem::equivalent(found.dli_fname, BP_LIBTORCH), "the plugin has the PyTorch in ", found.dli_fname,
                ", and the program has the one in " BP_LIBTORCH);
    // The parts of MKL find each other only among the global symbols. Importing torch does the same.
    dlopen(std::filesystem::path(BP_LIBTORCH).replace_filename("libtorch_global_deps.so").c_str(), RTLD_LAZY | RTLD_GLOBAL);
  });
}

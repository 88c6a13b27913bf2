// The program's end of the runner, which is a library call that runs PyTorch's own kernels where the backend runs.
//
// The program cannot know an operator's results, or its scratch memory, without running it. So the first run of a request is a
// conversation through a mailbox. The program starts the operator, lends it a buffer each time that it allocates, and gets its
// outcome or its error. The program waits for the plugin's processor there, and not for the GPU.
//
// If two conversations in a row have gone alike, and the operator has not looked at its data, the request has a plan. From then on
// the program makes the buffers and the results by itself, queues one launch, and waits for nothing.
#pragma once
#include <mutex>

#include "../random.h"
#include "../wire.h"

namespace bp {

// A buffer that a step names, and what the operator may do to it.
struct Operand {
  backplane_handle memory;
  int32_t access;
};
using Operands = c10::SmallVector<Operand, 8>;

// What a request did.
struct Plan {
  bool operator==(const Plan &) const = default;

  // The sizes of the buffers that it borrowed.
  std::vector<int64_t> loans;
  // The numbers of the storages that got new memory, and for each the number of that loan, or -1 if it has no bytes.
  c10::DimVector fresh, homes;
  // runner/operation.h describes it.
  std::string outcome;
};

// One call of an operator. The text has its settings, its name and its arguments, and so decides what it will do.
struct Request {
  std::string text;
  Operands operands;
  Philox random;
  // Only PyTorch's own operators are known to do the same again. The libraries may define any other.
  bool is_builtin = true;
  std::vector<std::string> libraries;
};

// One life of a device, and its runner. Only one thread at a time may use it.
class Link {
 public:
  // Loads the runner, which blocks. The device may be a spare. It must run its library calls in the order of their launches,
  // whatever their streams, unless by_stream is set.
  Link(c10::DeviceIndex index, backplane_handle device, const std::string &runner, bool by_stream);
  ~Link();

  // Starts the runner, as the first request would. It blocks.
  void open(backplane_handle stream);

  // Runs a request, and throws the operator's own error. It returns null if the runner does not have the operator. Otherwise
  // the plan is valid until the next call, and lent has the plan's loans. The number tells the device's streams apart.
  const Plan *run(const Request &request, backplane_handle stream, c10::StreamId number, std::vector<c10::Storage> &lent);
  // Forgets the stream of the latest step, whose work has finished, so that its handle may be closed.
  void leave_stream() { stream_ = 0; }
  // Whether the latest request has just got its plan.
  bool has_planned() const { return has_planned_; }

  const backplane_handle device;

 private:
  struct Known {
    Plan plan;
    // It is the runner's name for the request, or zero until the plan has been confirmed.
    uint64_t number = 0;
  };

  const Plan *learn(const Request &request, std::vector<c10::Storage> &lent);
  // Returns the runner's last answer, and adds the loans to lent and to operands.
  std::string converse(const Request &request, uint64_t number, std::vector<c10::Storage> &lent, Operands &operands);
  void abandon(const std::vector<c10::Storage> &lent, const Operands &operands);
  // Sees to the buffers that PyTorch keeps, and to the operator's warnings. Returns how the operator has ended.
  std::string_view settle(wire::Reader answer, const std::vector<c10::Storage> &lent);
  Operand lend(int64_t size, std::vector<c10::Storage> &lent);

  // steps.cc has these.
  void submit(wire::Verb verb, uint64_t number, Philox random, c10::ArrayRef<Operand> operands);
  void launch(std::array<uint64_t, wire::kWords> words, Operand token, c10::ArrayRef<Operand> operands);
  // Is submit for a step that has an answer. Only await tells that it has come.
  void ask(wire::Verb verb, uint64_t number, Philox random, c10::ArrayRef<Operand> operands);
  void await();
  void make_room(size_t size);

  const c10::DeviceIndex index_;
  const bool by_stream_;
  Handle module_;
  // The runner's function has a kernel for each list of accesses, which has a character for each buffer.
  std::unordered_map<std::string, Handle> kernels_;
  // The stream of the latest step.
  backplane_handle stream_ = 0;

  wire::Mailbox *mailbox_ = nullptr;
  size_t mailbox_size_ = 0;
  // The descriptor of each mailbox so far. They stay open, since the runner may open one by its number after Ctrl-C has ended the wait.
  std::vector<int> files_;
  uint64_t question_ = 0;
  // The question that started the latest conversation, and whether that was cut short and may still be going on in the runner.
  uint64_t started_by_ = 0;
  bool abandoned_ = false;

  // A key is a request's text and its stream's number. The string is room for building one.
  std::unordered_map<std::string, Known> known_;
  std::string key_;
  size_t known_bytes_ = 0;
  uint64_t last_number_ = 0;
  // The plan of the latest request that will never be repeated.
  Plan passing_;
  bool has_planned_ = false;
  // What the operator was last refused memory with.
  std::exception_ptr refusal_;
  // The buffers that PyTorch keeps in the plugin, by their names.
  std::map<int64_t, c10::Storage> kept_;
};

}  // namespace bp

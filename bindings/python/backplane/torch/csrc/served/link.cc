// A Link's conversations, and the plans that it learns from them.
#include "link.h"

namespace bp {
namespace {

// A program whose shapes never recur must not grow without end. Past this much, the plans are forgotten, and learned again.
constexpr size_t kMostKnownBytes = 32 << 20;
// It is about what a plan takes beside its texts.
constexpr size_t kPlanBytes = 512;

}  // namespace

Operand Link::lend(int64_t size, std::vector<c10::Storage> &lent) {
  backplane_handle buffer;
  lent.emplace_back(c10::Storage::use_byte_size_t(), size, allocate_on(index_, device, stream_, size, &buffer), device_allocator(), true);
  return {buffer, BACKPLANE_WRITES};
}

const Plan *Link::run(const Request &request, backplane_handle stream, c10::StreamId number, std::vector<c10::Storage> &lent) {
  if (abandoned_) {
    ask(wire::Verb::kAbandon, 0, {}, {}), await();
    settle(wire::Reader({mailbox_->text() + 1, mailbox_->size - 1}), {});
    abandoned_ = false;
  }
  // There a replay would call the runner again, at any time, and with numbers that may have come to mean other plans.
  if (by_stream_ && is_capturing(stream)) refuse_capture("an operator that is served on the CPU cannot be captured");
  if (by_stream_ && stream_ && stream_ != stream) BP_CALL(synchronize(stream_)); // Steps must reach the runner in their order.
  stream_ = stream, has_planned_ = false;
  // PyTorch keeps workspaces for each stream, so an operator may allocate more in another stream.
  key_.assign(request.text) += static_cast<char>(number);
  auto found = known_.find(key_);
  if (found == known_.end() || found->second.number == 0) return learn(request, lent);

  const Known &known = found->second;
  if (wire::advance_in(known.plan.outcome) != 0 && is_capturing(stream))
    refuse_capture("a random operator cannot be captured, since every replay would draw the same numbers");
  lent.reserve(known.plan.loans.size());
  Operands operands = request.operands;
  for (int64_t size : known.plan.loans) operands.push_back(lend(size, lent));
  if (!operands.empty()) submit(wire::Verb::kRepeat, known.number, request.random, operands);
  return &known.plan;
}

const Plan *Link::learn(const Request &request, std::vector<c10::Storage> &lent) {
  // A graph could not repeat a conversation.
  if (is_capturing(stream_)) refuse_capture("an operator can be captured only if it has run twice in that stream, and never waits for its data");
  if (known_bytes_ > kMostKnownBytes) known_.clear(), known_bytes_ = 0, last_number_ = 0;
  auto before = known_.find(key_);
  Operands operands = request.operands;
  // A number is used up only by a plan that is confirmed, so the runner keeps no more than the program does.
  std::string answer = converse(request, before == known_.end() ? 0 : last_number_ + 1, lent, operands);

  wire::Reader ending(settle(wire::Reader(answer), lent));
  auto how = ending.get<wire::Answer>();
  if (how == wire::Answer::kDeclined) return nullptr;
  if (how == wire::Answer::kFailed) {
    auto kind = ending.get<uint8_t>();
    std::string text(ending.get_text());
    if (refusal_ && text.starts_with("the device is out of memory")) std::rethrow_exception(refusal_);
    BP_CALL(synchronize(stream_)); // If the operator has only met an earlier kernel's fault, this reports the loss.
    wire::Errors::raise(kind, text);
  }
  bool repeatable = ending.get<bool>() && request.is_builtin;
  Plan plan{{}, ending.get_numbers(), ending.get_numbers(), std::string(ending.get_text())};
  for (const c10::Storage &loan : lent) plan.loans.push_back(loan.nbytes());
  if (!repeatable) return &(passing_ = std::move(plan));

  if (before == known_.end()) {
    known_bytes_ += key_.size() + plan.outcome.size() + kPlanBytes;
    return &known_.emplace(key_, Known{std::move(plan)}).first->second.plan;
  }
  has_planned_ = before->second.plan == plan;
  before->second = {std::move(plan), has_planned_ ? ++last_number_ : 0};
  return &before->second.plan;
}

std::string Link::converse(const Request &request, uint64_t number, std::vector<c10::Storage> &lent, Operands &operands) {
  wire::Writer letter;
  letter.put_text(request.text);
  for (const std::string &path : request.libraries) letter.put_text(path);
  make_room(2 * letter.bytes.size()); // An outcome has about as many tensors as its request.
  mailbox_->size = letter.bytes.copy(mailbox_->text(), letter.bytes.size());
  refusal_ = nullptr;

  // An operator may write its operands during any step, so each step lists those. To list all would take quadratic time.
  Operands written;
  for (Operand each : operands)
    if (each.access & BACKPLANE_WRITES) written.push_back(each);
  started_by_ = question_ + 1;
  try {
    ask(wire::Verb::kStart, number, request.random, operands);
    while (await(), wire::Reader({mailbox_->text(), 1}).get<wire::Answer>() == wire::Answer::kWantsMemory) {
      try {
        operands.push_back(lend(wire::Reader({mailbox_->text() + 1, sizeof(size_t)}).get<size_t>(), lent));
      } catch (const c10::OutOfMemoryError &) { // The operator may have a way that needs less.
        refusal_ = std::current_exception();
        ask(wire::Verb::kRefuse, 0, {}, written);
        continue;
      }
      written.push_back(operands.back());
      ask(wire::Verb::kLend, 0, {}, written);
      written.pop_back();
    }
    if (!lent.empty()) submit(wire::Verb::kCover, 0, {}, operands);
  } catch (...) {
    abandon(lent, operands);
    throw;
  }
  return {mailbox_->text() + 1, mailbox_->size - 1};
}

// The operator may still be running, so its memory must not be used for anything else before the runner has ended it.
void Link::abandon(const std::vector<c10::Storage> &lent, const Operands &operands) {
  abandoned_ = true;
  for (size_t i = 0; i < lent.size(); i++) kept_.emplace(wire::name_of_loan(started_by_, i), lent[i]);
  try {
    ask(wire::Verb::kAbandon, 0, {}, {});
    submit(wire::Verb::kCover, 0, {}, operands);
  } catch (const std::exception &) { // The caller is throwing the error that came first.
  }
}

std::string_view Link::settle(wire::Reader answer, const std::vector<c10::Storage> &lent) {
  std::map<int64_t, c10::Storage> still;
  for (int64_t name : answer.get_numbers()) {
    auto known = kept_.find(name);
    still.emplace(name, known != kept_.end() ? known->second : lent.at(name - wire::name_of_loan(started_by_, 0)));
  }
  kept_ = std::move(still);
  std::string_view ending = answer.get_text();
  while (!answer.empty()) TORCH_WARN(answer.get_text());
  return ending;
}

}  // namespace bp

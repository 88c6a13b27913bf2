// What the program and the runner say to each other. served/link.h explains the exchange.
//
// Both ends are compiled from this file against one PyTorch, so the format needs no version.
#pragma once
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>

#include <atomic>
#include <bit>
#include <cstring>
#include <string>
#include <string_view>

namespace bp::wire {

// A step is one launch of the runner's only function. Its parameters are these four words, a token, and buffers.
enum Word { kHeadWord, kNumberWord, kSeedWord, kOffsetWord, kWords };
// A kernel has at most 64 parameters.
constexpr size_t kBuffersPerLaunch = 64 - kWords - 1;

enum class Verb : uint8_t {
  kAttach,   // Map the mailbox. The number has the program's process id above bit 32, and its descriptor below. The seed is its inode.
  kStart,    // Run the request in the mailbox. If the number is not zero, remember the request under that number.
  kLend,     // The last buffer is the one that the operator has asked for.
  kRefuse,   // There is no memory for the operator.
  kAbandon,  // The program has stopped waiting. Refuse whatever the operator asks for.
  kRepeat,   // Run the request that has this number. The buffers are its operands, and then all that it will ask for.
  kStage,    // These buffers belong to a later launch.
  kCover,    // Do nothing. It tells the host which buffers the launch before it has used.
};

// The first word.
struct Head {
  Verb verb : 8;
  // It is how many of the step's buffers came in earlier launches.
  uint64_t staged : 20;
  // It numbers the steps that have an answer.
  uint64_t question : 36;
};

// A loan that PyTorch keeps is known by the question that started its operator, and by its own number.
inline int64_t name_of_loan(uint64_t question, size_t loan) { return question << 24 | loan; }

enum class Answer : uint8_t { kDone, kWantsMemory, kFailed, kDeclined };

// Memory that both processes map. A request, and then its answer, follows this header.
struct Mailbox {
  // It is the latest question that has been answered. Each side touches the other fields only in its own turn.
  std::atomic<uint64_t> answered;
  uint64_t size;
  char *text() { return reinterpret_cast<char *>(this + 1); }
};

// It is thrown for a value that cannot travel. The operator then falls back on the CPU.
struct Unsupported {};

class Writer {
 public:
  template <class... T> void put(T... values) { (bytes.append(reinterpret_cast<const char *>(&values), sizeof values), ...); }
  void put_text(std::string_view text) { put(text.size()), bytes.append(text); }
  void put_numbers(c10::IntArrayRef numbers) { put_text({reinterpret_cast<const char *>(numbers.data()), 8 * numbers.size()}); }

  std::string bytes;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}
  template <class T> T get() {
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }
  std::string_view get_text() { return take(get<size_t>()); }
  c10::DimVector get_numbers() {
    std::string_view text = get_text();
    c10::DimVector numbers(text.size() / 8);
    std::memcpy(numbers.data(), text.data(), text.size());
    return numbers;
  }
  bool empty() const { return rest_.empty(); }

 private:
  std::string_view take(size_t size) {
    TORCH_INTERNAL_ASSERT(size <= rest_.size(), "a message between the program and its plugin is cut short");
    std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

// Numbers objects in the order in which they are first seen.
class Numbering {
 public:
  // Returns the object's number, and whether it is new.
  std::pair<uint32_t, bool> add(const void *object) {
    if (size_ < kFew) { // Most operators have a few tensors, and to search those is quicker than to hash them.
      uint32_t at = std::find(few_, few_ + size_, object) - few_;
      if (at < size_) return {at, false};
      few_[size_] = object;
      return {size_++, true};
    }
    for (uint32_t i = many_.size(); i < kFew; i++) many_.emplace(few_[i], i);
    auto [entry, is_new] = many_.emplace(object, size_);
    size_ += is_new;
    return {entry->second, is_new};
  }

 private:
  static constexpr uint32_t kFew = 16;
  const void *few_[kFew];
  std::unordered_map<const void *, uint32_t> many_;
  uint32_t size_ = 0;
};

// How a tensor views its storage.
struct Form {
  static void put(Writer &w, const at::Tensor &t) {
    const c10::TensorImpl &impl = *t.unsafeGetTensorImpl();
    w.put(t.scalar_type(), impl.is_conj(), impl.is_neg(), impl.is_wrapped_number(), impl.storage_offset());
    w.put_numbers(impl.sizes()), w.put_numbers(impl.strides());
  }
  explicit Form(Reader &r)
      : type(r.get<at::ScalarType>()), conj(r.get<bool>()), neg(r.get<bool>()), wrapped(r.get<bool>()), offset(r.get<int64_t>()),
        sizes(r.get_numbers()), strides(r.get_numbers()) {}

  at::Tensor over(c10::Storage storage, c10::DispatchKey key) const {
    auto t = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), c10::scalarTypeToTypeMeta(type));
    impose(t);
    if (wrapped) t.unsafeGetTensorImpl()->set_wrapped_number(true);
    return t;
  }
  void impose(const at::Tensor &t) const {
    if (t.sizes() != at::IntArrayRef(sizes) || t.strides() != at::IntArrayRef(strides) || t.storage_offset() != offset)
      t.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
    if (conj != t.is_conj()) t._set_conj(conj);
    if (neg != t.is_neg()) t._set_neg(neg);
  }

  at::ScalarType type;
  bool conj, neg, wrapped;
  int64_t offset;
  c10::DimVector sizes, strides;
};

enum class Tag : uint8_t {
  kNone, kBool, kInt, kUnsigned, kDouble, kComplex, kText, kOtherDevice, kOurDevice, kInts, kList,
  kUndefined,
  kOnDevice,  // A tensor's form, and the number of its storage.
  kOnHost,    // A tensor of the CPU, with its elements.
  kGhost,     // A tensor's form alone, for an operator that reads no element.
  kSeen,      // The number of a tensor that has been sent before.
};

// The types that the elements of a list may have. A list is sent with the index of its own.
inline const std::vector<c10::TypePtr> &element_types() {
  static const auto &types = *new std::vector<c10::TypePtr>{c10::TensorType::get(), c10::OptionalType::ofTensor(), c10::NumberType::get(),
                                                            c10::FloatType::get(), c10::BoolType::get(), c10::StringType::get()};
  return types;
}

// Writes values. Each side says which device is the backend's, and numbers the storages there.
template <class Side> class Encoder {
 public:
  explicit Encoder(Writer &w) : w_(w) {}

  void put_value(const c10::IValue &v) {
    if (v.isTensor()) return put_tensor(v.toTensor());
    if (v.isNone() || v.isGenerator()) return w_.put(Tag::kNone); // A generator's state travels apart.
    if (v.isBool()) return w_.put(Tag::kBool, v.toBool());
    if (v.isInt()) return w_.put(Tag::kInt, v.toInt());
    if (v.isUnsigned()) return w_.put(Tag::kUnsigned, v.toUInt());
    if (v.isDouble()) return w_.put(Tag::kDouble, v.toDouble());
    if (v.isComplexDouble()) return w_.put(Tag::kComplex, v.toComplexDouble());
    if (v.isString()) return w_.put(Tag::kText), w_.put_text(v.toStringView());
    if (v.isDevice() && side().claims(v.toDevice())) return w_.put(Tag::kOurDevice);
    if (v.isDevice()) return w_.put(Tag::kOtherDevice, v.toDevice().type(), v.toDevice().index());
    if (v.isIntList() || v.isSymIntList()) return w_.put(Tag::kInts), w_.put_numbers(v.toDimVector());
    if (!v.isList()) throw Unsupported();
    const auto &types = element_types();
    auto type = std::find_if(types.begin(), types.end(), [of = v.toList().elementType()](const auto &each) { return *each == *of; });
    if (type == types.end()) throw Unsupported();
    w_.put(Tag::kList, static_cast<uint8_t>(type - types.begin()), v.toListRef().size());
    for (const c10::IValue &element : v.toListRef()) put_value(element);
  }

  void put_tensor(const at::Tensor &t) {
    if (!t.defined()) return w_.put(Tag::kUndefined);
    if (!t.has_storage() || t.layout() != at::kStrided || t.is_quantized() || t.is_nested() || t._is_zerotensor()) throw Unsupported();
    auto [number, is_new] = tensors.add(t.unsafeGetTensorImpl());
    side().saw(t, number, is_new);
    if (!is_new) {
      w_.put(Tag::kSeen, number);
    } else if (side().claims(t.device())) {
      w_.put(Tag::kOnDevice), Form::put(w_, t), w_.put(side().number_of(t));
    } else if (t.is_meta()) {
      w_.put(Tag::kGhost), Form::put(w_, t), w_.put(t.requires_grad());
    } else {
      at::Tensor packed = t.contiguous();
      w_.put(Tag::kOnHost), Form::put(w_, packed), w_.put_text({static_cast<const char *>(packed.const_data_ptr()), packed.nbytes()});
    }
  }

  Numbering tensors;

 private:
  Side &side() { return static_cast<Side &>(*this); }

  Writer &w_;
};

// Reads what an Encoder wrote. Each side has the backend's device, its dispatch key, and the storages by their numbers.
class Decoder {
 public:
  Decoder(Reader &r, c10::Device device, const std::vector<c10::Storage> &storages, std::vector<at::Tensor> &tensors)
      : r_(r), device_(device), key_(c10::computeDispatchKey({}, {}, device)), storages_(storages), tensors_(tensors) {}

  c10::IValue get_value() {
    switch (Tag tag = r_.get<Tag>()) {
      case Tag::kNone: return {};
      case Tag::kBool: return r_.get<bool>();
      case Tag::kInt: return r_.get<int64_t>();
      case Tag::kUnsigned: return at::Scalar(r_.get<uint64_t>());
      case Tag::kDouble: return r_.get<double>();
      case Tag::kComplex: return r_.get<c10::complex<double>>();
      case Tag::kText: return r_.get_text();
      case Tag::kOurDevice: return device_;
      case Tag::kOtherDevice: return c10::Device{r_.get<c10::DeviceType>(), r_.get<c10::DeviceIndex>()};
      case Tag::kInts: return at::IntArrayRef(r_.get_numbers());
      case Tag::kList: return get_list();
      case Tag::kUndefined: return at::Tensor();
      case Tag::kSeen: return tensors_.at(r_.get<uint32_t>());
      default: return tensors_.emplace_back(get_tensor(tag));
    }
  }

 private:
  c10::IValue get_list() {
    c10::impl::GenericList list(element_types().at(r_.get<uint8_t>()));
    for (size_t left = r_.get<size_t>(); left > 0; left--) list.push_back(get_value());
    return list;
  }

  at::Tensor get_tensor(Tag tag) {
    Form form(r_);
    if (tag == Tag::kOnDevice) return form.over(storages_.at(r_.get<uint32_t>()), key_);
    if (tag == Tag::kGhost) return form.over(c10::Storage({}, 0, c10::DataPtr(nullptr, device_)), key_).set_requires_grad(r_.get<bool>());
    std::string_view elements = r_.get_text();
    c10::Storage storage({}, elements.size(), c10::GetDefaultCPUAllocator(), true);
    if (!elements.empty()) std::memcpy(storage.mutable_data(), elements.data(), elements.size());
    form.offset = 0;
    return form.over(std::move(storage), c10::DispatchKey::CPU);
  }

  Reader &r_;
  c10::Device device_;
  c10::DispatchKey key_;
  const std::vector<c10::Storage> &storages_;
  std::vector<at::Tensor> &tensors_;
};

// PyTorch's global settings that change what an operator does. Each is a getter and a setter, for visit.
template <class Visit> void each_setting(Visit visit) {
  at::Context &c = at::globalContext();
#define BP_SETTING(get, set) visit([&] { return c.get(); }, [&](auto value) { c.set(value); })
  BP_SETTING(userEnabledCuDNN, setUserEnabledCuDNN), BP_SETTING(benchmarkCuDNN, setBenchmarkCuDNN);
  BP_SETTING(benchmarkLimitCuDNN, setBenchmarkLimitCuDNN), BP_SETTING(deterministicCuDNN, setDeterministicCuDNN);
  BP_SETTING(userEnabledMkldnn, setUserEnabledMkldnn), BP_SETTING(allowFP16AccumulationCuBLAS, setAllowFP16AccumulationCuBLAS);
  BP_SETTING(userEnabledFlashSDP, setSDPUseFlash), BP_SETTING(userEnabledMemEfficientSDP, setSDPUseMemEfficient);
  BP_SETTING(userEnabledMathSDP, setSDPUseMath), BP_SETTING(userEnabledCuDNNSDP, setSDPUseCuDNN);
  BP_SETTING(linalgPreferredBackend, setLinalgPreferredBackend), BP_SETTING(blasPreferredBackend, setBlasPreferredBackend);
  BP_SETTING(deterministicFillUninitializedMemory, setDeterministicFillUninitializedMemory);
#undef BP_SETTING
  visit([&] { return std::array{c.deterministicAlgorithms(), c.deterministicAlgorithmsWarnOnly()}; },
        [&](auto both) { c.setDeterministicAlgorithms(both[0], both[1]); });
  visit([&] { return c.sDPPriorityOrder(); }, [&](auto order) {
    std::vector<int64_t> numbers;
    for (at::SDPBackend backend : order) numbers.push_back(static_cast<int64_t>(backend));
    c.setSDPPriorityOrder(numbers);
  });
  using Reduction = at::CuBLASReductionOption;
  constexpr auto kNarrow = Reduction::AllowReducedPrecisionWithSplitK, kWhole = Reduction::DisallowReducedPrecisionDisallowSplitK;
  visit([&] { return c.allowFP16ReductionCuBLAS(); }, [&](auto how) { c.setAllowFP16ReductionCuBLAS(how == kNarrow, how != kWhole); });
  visit([&] { return c.allowBF16ReductionCuBLAS(); }, [&](auto how) { c.setAllowBF16ReductionCuBLAS(how == kNarrow, how != kWhole); });
  // PyTorch has two interfaces for TF32, and refuses to read the older one unless both agree. So this sets both.
  constexpr auto kCUDA = at::Float32Backend::CUDA;
  constexpr auto kTF32 = at::Float32Precision::TF32;
  visit([&] { return c.float32Precision(kCUDA, at::Float32Op::MATMUL) == kTF32; }, [&](bool allow) { c.setAllowTF32CuBLAS(allow); });
  visit([&] { return std::array{c.float32Precision(kCUDA, at::Float32Op::CONV), c.float32Precision(kCUDA, at::Float32Op::RNN)}; },
        [&](auto both) {
          c.setAllowTF32CuDNN(both[0] == kTF32);
          c.setFloat32Precision(kCUDA, at::Float32Op::CONV, both[0]), c.setFloat32Precision(kCUDA, at::Float32Op::RNN, both[1]);
        });
  visit([] { return c10::get_default_dtype_as_scalartype(); }, [](auto type) { c10::set_default_dtype(c10::scalarTypeToTypeMeta(type)); });
}

// Whether an operator may draw random numbers. Only PyTorch's own are sure to say so.
inline bool may_draw(const c10::OperatorHandle &op) {
  return op.hasTag(at::Tag::nondeterministic_seeded) || !op.schema().name().starts_with("aten::");
}

// One kind of attention returns its seed and its offset as tensors of the CPU, and its backward pass takes those. No two of their
// requests or outcomes would be the same. So the numbers travel in a step's own words, and a placeholder stands for each tensor.
struct Seeds {
  static bool concern(const c10::FunctionSchema &schema) { return schema.name().find("efficient_attention") != std::string::npos; }

  // Calls visit with each such value of a list of arguments or of results, and with whether it is the offset.
  template <class Visit> static void each(const std::vector<c10::Argument> &params, torch::jit::Stack &stack, Visit visit) {
    for (size_t i = 0; i < params.size(); i++)
      if (params[i].name().starts_with("philox_")) visit(torch::jit::peek(stack, i, params.size()), params[i].name() == "philox_offset");
  }
  static at::Tensor tensor(uint64_t number) {
    at::Tensor t = at::detail::empty_cpu({}, at::kLong);
    *t.mutable_data_ptr<int64_t>() = static_cast<int64_t>(number);
    return t;
  }
  static std::optional<uint64_t> number(const c10::IValue &value) {
    const at::Tensor &t = value.toTensor();
    bool is_number = t.defined() && t.is_cpu() && t.dim() == 0 && t.scalar_type() == at::kLong;
    return is_number ? std::optional<uint64_t>(*t.const_data_ptr<int64_t>()) : std::nullopt;
  }
  // Puts the numbers in the place of the placeholders, which are None.
  static void fill_in(const std::vector<c10::Argument> &params, torch::jit::Stack &stack, uint64_t seed, uint64_t offset) {
    each(params, stack, [&](c10::IValue &value, bool is_offset) {
      if (value.isNone()) value = tensor(is_offset ? offset : seed);
    });
  }
};

// An outcome starts with how far the operator has advanced the generator.
inline uint64_t advance_in(std::string_view outcome) { return Reader(outcome).get<uint64_t>(); }

// The kinds of error that Python tells apart. An error travels as its index here, and one of another kind as the last.
template <class... Errors> struct ErrorKinds {
  static uint8_t index_of(const std::exception &error) {
    uint8_t index = 0;
    (void)((dynamic_cast<const Errors *>(&error) || (index++, false)) || ...);
    return std::min<uint8_t>(index, sizeof...(Errors) - 1);
  }
  [[noreturn]] static void raise(uint8_t index, const std::string &text) {
    ((index-- == 0 ? throw Errors({__func__, __FILE__, __LINE__}, text) : void()), ...);
    std::abort();
  }
};
using Errors = ErrorKinds<c10::IndexError, c10::ValueError, c10::TypeError, c10::NotImplementedError, c10::LinAlgError,
                          c10::OutOfMemoryError, c10::Error>;

}  // namespace bp::wire

// The names from MLIR, LLVM and FarmHash that XLA's headers mention.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/types/span.h"

namespace mlir {
class MLIRContext {};
class ModuleOp {
  void* op = nullptr;
};
template <class T>
struct OwningOpRef {
  T value;
  T operator*() const { return value; }
};
namespace vhlo {
// It only feeds two attributes of the plugin, where 0.0.0 means unknown.
struct Version {
  static Version getCurrentVersion() { return {}; }
  static Version getMinimumVersion() { return {}; }
  int64_t getMajor() const { return 0; }
  int64_t getMinor() const { return 0; }
  int64_t getPatch() const { return 0; }
};
}  // namespace vhlo
}  // namespace mlir

namespace llvm {
template <class T>
using ArrayRef = absl::Span<const T>;
template <class T>
using SmallVector = std::vector<T>;
}  // namespace llvm

namespace util {
using uint128_t = std::pair<uint64_t, uint64_t>;
uint32_t Fingerprint32(const char*, size_t);
uint64_t Fingerprint64(const char*, size_t);
uint128_t Fingerprint128(const char*, size_t);
uint64_t Uint128Low64(uint128_t);
uint64_t Uint128High64(uint128_t);
}  // namespace util

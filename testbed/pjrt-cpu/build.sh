#!/usr/bin/env bash
# usage: build.sh TENSORFLOW_PREFIX OUT_DIR
# No registry has XLA's CPU plugin ready-made. conda-forge's libtensorflow_cc has
# XLA's CPU client and the sources of its C wrapper, so this compiles the one
# against the other, into OUT_DIR/pjrt_cpu.so.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
prefix=$(realpath "$1")
include=$prefix/include
xla=$include/tensorflow/third_party/xla
mkdir -p "$2"
cd "$2"

# The package lacks MLIR's and LLVM's headers, so stand-ins declare the few names used.
for header in mlir/IR/{BuiltinOps,MLIRContext,OwningOpRef} llvm/ADT/{ArrayRef,SmallVector} stablehlo/dialect/Version farmhash; do
  mkdir -p "stubs/$(dirname "$header")"
  echo "#include \"$here/stubs.h\"" >"stubs/$header.h"
done

# The library does not export MLIRContext, but it does export a parser that needs none.
sed -e '/TF_ASSIGN_OR_RETURN(mlir::OwningOpRef<mlir::ModuleOp> module,/c\    xla::XlaComputation module;' \
  -e 's/xla::ParseMlirModuleString(module_str, \*context));/TF_RETURN_IF_ERROR(xla::ParseMlirModuleStringAndConvertToXlaComputation(module_str, module, false, false));/' \
  "$xla/xla/pjrt/c/pjrt_c_api_wrapper_impl.cc" >plugin.cc
for part in helpers ffi_internal cpu_internal cpu; do
  echo "#include \"xla/pjrt/c/pjrt_c_api_$part.cc\"" >>plugin.cc
done

echo '{ global: GetPjrtApi; local: *; };' >exports
g++ -std=c++17 -O1 -DNDEBUG -w -fPIC -shared -ffunction-sections -fdata-sections plugin.cc -o pjrt_cpu.so \
  -Istubs -I"$include" -I"$xla" -I"$xla/third_party/tsl" -I"$include/tensorflow/third_party" \
  -Wl,--version-script=exports,--gc-sections,--no-undefined,--as-needed,--disable-new-dtags,-rpath,"$prefix/lib" \
  -L"$prefix/lib" -ltensorflow_cc -ltensorflow_framework -lprotobuf "$prefix"/lib/libabsl_*.so
rm -r stubs plugin.cc exports

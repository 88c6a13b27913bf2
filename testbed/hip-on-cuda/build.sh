#!/usr/bin/env bash
# usage: build.sh CUDA13_TARGET_DIR HIP5_INCLUDE_DIR OUT_FILE
set -euo pipefail
exports=$(mktemp)
trap 'rm "$exports"' EXIT
echo '{ global: hip*; backplane_emulation; local: *; };' >"$exports"
g++ -std=c++17 -O2 -Wall -Werror -Wno-deprecated-declarations -fPIC -shared -s -D__HIP_PLATFORM_NVIDIA__ \
  -isystem "$1/include" -idirafter "$2" "$(dirname "$0")/shim.cc" -o "$3" \
  -Wl,-z,defs,--version-script="$exports" -L"$1/lib" -L"$1/lib/stubs" \
  -lcudart_static -lcuda -lnvrtc -ldl -lrt -lpthread

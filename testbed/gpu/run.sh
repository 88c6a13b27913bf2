#!/usr/bin/env bash
# usage: run.sh [STEP...]
# Runs the GPU tests and benchmarks, or the named ones, on a machine with an NVIDIA
# GPU, a C++ compiler, nvcc, and PyTorch, transformers, Triton, CuPy, JAX, Numba and cuda.core.
# Files go to $RESULTS, or ./results. Nothing else may use the GPU meanwhile, or its memory looks like a leak.
set -uo pipefail
results=$(realpath -m "${RESULTS:-results}")
mkdir -p "$results"
cd "$(dirname "$0")" || exit
hip=BACKPLANE_HIP_LIBRARY=$PWD/libamdhip64.so

conform() { env "$hip" ./backplane conform cuda hip xla --timeout 20s --json "$results/report.json" --html "$results/report.html"; }

gorgonia() { gorgonia/backplane conform cuda --timeout 15s --json "$results/gorgonia.json" && gorgonia/gorgonia; }

tests() { ./gpu.test -test.v -test.timeout 2m -test.skip ClosedBackend; }

closing() { ./gpu.test -test.v -test.timeout 5m -test.run ClosedBackend; }

# Each test has a process of its own, so that a fault of a linked device fails no other.
engine() { ./engine.test -test.list ^Test | grep -Ev 'FaultAfterFault|Torchrun' | xargs -I{} ./engine.test -test.v -test.timeout 2m -test.run '^{}$'; }

# Two ranks share the GPU, which NCCL allows only if it takes them for different machines.
ranks() {
  for flag in '' -isolate; do
    NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 torchrun --standalone --nproc-per-node 2 --no-python sh -c "NCCL_HOSTID=rank\$RANK exec ./allreduce $flag cuda" || return
  done
  ./engine.test -test.v -test.run Torchrun
}

ranks-bench() { torchrun --standalone --nproc-per-node 2 allreduce.py ./engine.test; }

llama() { (export "${hip?}" LLAMA="$PWD/llama" && pytest python/test_llama.py -k 'cuda or hip or xla'); }

llama-bench() { python3 llama.py ./llama; }

# The tests that are left out need a compiler or the simulator, or would repeat the suite.
xla() {
  BACKPLANE_PJRT_LIBRARY=$(python3 -c 'import importlib.util as u; print(u.find_spec("jax_plugins.xla_cuda13").submodule_search_locations[0])')/xla_cuda_plugin.so \
    ./xla.test -test.v -test.timeout 5m -test.skip 'BadLibraries|ClientOptions|FromAGPU|OtherHardwareConforms'
}

xla-bench() { ./bench xla jax_token.py; }

examples() {
  ./saxpy cuda:0 && ./saxpy -isolate cuda:0 && ./saxpy xla &&
    env BACKPLANE_CUDA_LIBRARY=/nonexistent "$hip" ./saxpy cuda:0 || return
  for device in cuda hip xla; do
    env "$hip" ./inference -rows 16384 -batches 16 "$device" &&
      env "$hip" BACKPLANE_TRACE="$results/trace.json" ./inference -rows 16384 -batches 16 "$device" >/dev/null &&
      python3 overlap.py "$results/trace.json" || return
  done
}

failover() { ./failover -mib 32768 -faults 3 cuda:0 && ./failover -mib 32768 -faults 3 -spare cuda:0 && ./failover -hang -spare cuda:0; }

faults() { ./engine.test -test.v -test.timeout 8m -test.run FaultAfterFault; }

recovery-bench() {
  ./engine.test -test.run NONE -test.bench . -test.benchtime 9x || return
  echo "From C, the driver reports such a fault after these milliseconds:"
  for _ in {1..9}; do peers/fault || exit; done | sort -n | xargs
}

pytest() { PYTHONPATH=$PWD/python timeout 580 python3 -m pytest -q --tb=short -p no:cacheprovider "$@"; }

python() { pytest python/tests/test_{gpu,gpu_launch,engine,protocols,runtime}.py; }

torch() { pytest python/tests/test_torch.py -k 'cuda or lost or recovery'; }

torch-models() { pytest python/tests/test_gpu_torch.py -n 4 -rP; }

torch-bench() { PYTHONPATH=python python3 pytorch.py; }

triton() { pytest python/tests/test_gpu_triton.py; }

python-bench() { PYTHONPATH=python python3 calls.py && PYTHONPATH=python python3 isolated.py; }

# Modules from the machine's own JAX, Triton, nvcc and NVRTC.
producers() { pytest python/producers; }

build_c10() {
  local torch cuda=${CUDA_HOME:-/usr/local/cuda}
  torch=$(python3 -c 'import importlib.util as u; print(u.find_spec("torch").submodule_search_locations[0])')
  g++ -std=c++17 -O2 -Wall -Werror peers/c10.cc -o peers/c10 -isystem "$torch/include" -isystem "$cuda/include" \
    -L"$torch/lib" -L"$cuda/lib64" -L"$cuda/lib64/stubs" -Wl,-rpath,"$torch/lib:$cuda/lib64",--no-as-needed \
    -ltorch -ltorch_cpu -ltorch_cuda -lc10 -lc10_cuda -lcudart -lcuda
}

bench() { wait "$compiling" && ./bench gpu peers "$results/chart.svg"; }

steps=(conform gorgonia tests closing engine xla ranks llama examples failover faults python triton torch torch-models producers bench python-bench torch-bench llama-bench xla-bench recovery-bench ranks-bench)
for step; do
  [[ " ${steps[*]} " == *" $step "* ]] || { echo "no step is named $step; there are: ${steps[*]}" >&2; exit 2; }
done
(($#)) || set -- "${steps[@]}"
if [[ " $* " == *" bench "* ]]; then
  build_c10 &
  compiling=$!
fi
failed=()
for step; do
  echo "== $step"
  "$step" > >(tee -a "$results/log.txt") 2>&1 || failed+=("$step")
done
sleep 0.2 # For tee.
echo "failed: ${failed[*]:-none}"
((${#failed[@]} == 0))

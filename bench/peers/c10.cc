// PyTorch's C++ device layer.
#include <ATen/DLConvertor.h>
#include <ATen/cuda/CUDAEvent.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/rand.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>

#include "peer.h"

int main() {
  at::Tensor tensor = at::empty({32, 32}, at::kCUDA), big = at::empty({BULK_SIZE / 4}, at::kCUDA);
  at::Tensor pageable = at::rand({BULK_SIZE / 4});
  c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool();
  at::cuda::CUDAEvent event;
  c10::Allocator* allocator = c10::cuda::CUDACachingAllocator::get();

  SERVE("device-guard stream-guard event-record stream-sync event-query alloc-free dlpack upload download") {
    TIME("device-guard", , c10::cuda::CUDAGuard guard(c10::DeviceIndex(0)), )
    TIME("stream-guard", , c10::cuda::CUDAStreamGuard guard(stream), )
    TIME("event-record", , event.record(stream), stream.synchronize())
    TIME("event-query", hold(stream); event.record(stream), MUST(event.query()), release(stream))
    TIME("stream-sync", , stream.synchronize(), )
    TIME("alloc-free", , allocator->allocate(1 << 20), )
    TIME("dlpack", , at::fromDLPackVersioned(at::toDLPackVersioned(tensor)), )
    TIME("upload", , big.copy_(pageable), )
    TIME("download", , pageable.copy_(big), )
  }
}

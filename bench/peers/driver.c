// The CUDA driver API from C. Its argument is a PTX file with bp_empty in it.
#include "peer.h"

#define LAUNCH MUST(cuLaunchKernel(empty, 1, 1, 1, 1, 1, 1, 0, stream, NULL, NULL))
#define SYNC MUST(cuStreamSynchronize(stream))
#define RECORD MUST(cuEventRecord(event, stream))

int main(int argc, char **argv) {
  CUcontext context;
  CUstream stream;
  CUevent event;
  CUmodule module;
  CUfunction empty;
  CUdeviceptr big;
  void *pinned;
  MUST(argc != 2);
  MUST(cuInit(0));
  MUST(cuDevicePrimaryCtxRetain(&context, 0));
  MUST(cuCtxSetCurrent(context));
  MUST(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  MUST(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
  MUST(cuModuleLoad(&module, argv[1]));
  MUST(cuModuleGetFunction(&empty, module, "bp_empty"));
  MUST(cuMemAlloc(&big, BULK_SIZE));
  MUST(cuMemHostAlloc(&pinned, BULK_SIZE, 0));
  for (size_t i = 0; i < BULK_SIZE / 4; i++) ((uint32_t *)pinned)[i] = (uint32_t)i * 2654435761u;

  SERVE("event-record stream-sync event-query launch launch-wait launch-100k pinned-copy") {
    TIME("event-record", , RECORD, SYNC)
    TIME("event-query", hold(stream); RECORD, MUST(cuEventQuery(event) != CUDA_ERROR_NOT_READY), release(stream))
    TIME("stream-sync", , SYNC, )
    TIME("launch", , LAUNCH, SYNC)
    TIME("launch-wait", , LAUNCH; SYNC, )
    TIME("launch-100k", , for (int j = 0; j < 100000; j++) LAUNCH; SYNC, )
    TIME("pinned-copy", , MUST(cuMemcpyHtoDAsync(big, pinned, BULK_SIZE, stream)); SYNC, )
  }
  return 0;
}

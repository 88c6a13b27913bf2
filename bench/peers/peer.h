// What the C and C++ peers share: the loop that answers bench's requests, and a
// gate that keeps an event pending.
#pragma once

#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define BULK_SIZE (256u << 20)

#define MUST(call)                                       \
  do {                                                   \
    int code_ = (call);                                  \
    if (code_) {                                         \
      fprintf(stderr, "%s returned %d\n", #call, code_); \
      exit(1);                                           \
    }                                                    \
  } while (0)

static inline int64_t now(void) {
  struct timespec t;
  clock_gettime(CLOCK_MONOTONIC, &t);
  return t.tv_sec * 1000000000ll + t.tv_nsec;
}

// Inside SERVE: if op is asked for, times n runs of the body.
#define TIME(op, before, body, after)      \
  if (strcmp(name, op) == 0) {             \
    before;                                \
    int64_t start = now();                 \
    for (int i = 0; i < n; i++) { body; }  \
    int64_t elapsed = now() - start;       \
    after;                                 \
    printf("%lld\n", (long long)elapsed);  \
  }

// Operations are sampled in the order of ops. stream-sync follows event-record on
// every side, since the driver's wait is four times as fast after a gate.
#define SERVE(ops) \
  char name[64];   \
  int n;           \
  for (puts(ops); fflush(stdout), scanf("%63s %d", name, &n) == 2;)

static volatile uint32_t *gate;

static inline void hold(CUstream stream) {
  if (!gate) MUST(cuMemHostAlloc((void **)&gate, 4, CU_MEMHOSTALLOC_DEVICEMAP));
  *gate = 0;
  MUST(cuStreamWaitValue32(stream, (CUdeviceptr)gate, 1, CU_STREAM_WAIT_VALUE_GEQ));
}

static inline void release(CUstream stream) {
  *gate = 1;
  MUST(cuStreamSynchronize(stream));
}

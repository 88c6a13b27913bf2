/* Kernels in C for Backplane's CPU backend. Build them into a shared library,
 * and load its bytes in the format "so". A kernel is
 *
 *     int name(const bp_cpu_work *work);
 *
 * A launch calls it from several threads at once, each with its own run of
 * blocks. A result other than 0 is a failure of queued work.
 */
#ifndef BACKPLANE_CPU_H
#define BACKPLANE_CPU_H

#include <stdint.h>

typedef struct bp_cpu_work {
  uint32_t grid[3];
  uint32_t block[3];
  uint64_t first, end;  /* This call's blocks, numbered with x running fastest. */
  const int64_t *sizes; /* The bytes of each buffer parameter. */
  void *const *args;    /* Each points to a parameter's value, as in CUDA. */
} bp_cpu_work;

/* The value of parameter i, such as BP_CPU_ARG(work, 0, float *). */
#define BP_CPU_ARG(work, i, type) (*(type *)(work)->args[i])

/* This call's share of n items, for a launch with one thread an item. */
static inline void bp_cpu_range(const bp_cpu_work *work, uint64_t n, uint64_t *lo, uint64_t *hi) {
  uint64_t threads = (uint64_t)work->block[0] * work->block[1] * work->block[2];
  *lo = work->first * threads < n ? work->first * threads : n;
  *hi = work->end * threads < n ? work->end * threads : n;
}

#endif /* BACKPLANE_CPU_H */

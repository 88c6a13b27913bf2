// The kernels of strided copies and of fills, for CUDA and HIP. They need no header.
//
// In a copy, neighbouring threads take neighbouring elements of dimension 0, along which the destination is
// densest. Each copies a run of elements of dimension 1, along which the source is. So even a
// transpose uses all of each sector that it reads or writes, with no shared memory.

#define DIMS 8
#define RUN 8

struct alignas(16) wide { unsigned long long low, high; };

// A dimension's size, and its steps in the destination and the source.
struct dimension { long long size, to, from; };

template <class T>
static __device__ inline void copy_run(char *dst, const char *src, long long length, dimension along) {
  T values[RUN] = {};  // All loads are issued before the first store.
#pragma unroll
  for (int i = 0; i < RUN; i++)
    if (i < length) values[i] = *(const T *)(src + i * along.from);
#pragma unroll
  for (int i = 0; i < RUN; i++)
    if (i < length) *(T *)(dst + i * along.to) = values[i];
}

// Takes the index in a dimension of that size off rest. A GPU divides 32 bits several times faster.
static __device__ inline long long take(unsigned long long &rest, unsigned long long size) {
  unsigned long long whole = rest;
  rest = (whole | size) >> 32 ? whole / size : unsigned(whole) / unsigned(size);
  return whole - rest * size;
}

#define PARAMS(d) long long size##d, long long to##d, long long from##d
#define DIM(d) {size##d, to##d, from##d}

// There are at least two dimensions.
extern "C" __global__ void bp_copy_strided(char *dst, const char *src, long long runs, int width, int dims, PARAMS(0), PARAMS(1),
                                           PARAMS(2), PARAMS(3), PARAMS(4), PARAMS(5), PARAMS(6), PARAMS(7)) {
  const dimension dim[DIMS] = {DIM(0), DIM(1), DIM(2), DIM(3), DIM(4), DIM(5), DIM(6), DIM(7)};
  for (long long run = 1ll * blockIdx.x * blockDim.x + threadIdx.x; run < runs; run += 1ll * gridDim.x * blockDim.x) {
    unsigned long long rest = run;
    long long across = take(rest, size0), first = RUN * take(rest, (size1 + RUN - 1) / RUN);
    char *to = dst + across * to0 + first * to1;
    const char *from = src + across * from0 + first * from1;
#pragma unroll
    for (int d = 2; d < DIMS; d++) {
      if (d >= dims) break;
      long long index = take(rest, dim[d].size);
      to += index * dim[d].to, from += index * dim[d].from;
    }
    switch (width) {
      case 1: copy_run<unsigned char>(to, from, size1 - first, dim[1]); break;
      case 2: copy_run<unsigned short>(to, from, size1 - first, dim[1]); break;
      case 4: copy_run<unsigned>(to, from, size1 - first, dim[1]); break;
      case 8: copy_run<unsigned long long>(to, from, size1 - first, dim[1]); break;
      default: copy_run<wide>(to, from, size1 - first, dim[1]);
    }
  }
}

// The pattern repeats within its four bytes if the elements are narrower.
extern "C" __global__ void bp_fill(void *dst, long long count, int width, unsigned pattern) {
  for (long long i = 1ll * blockIdx.x * blockDim.x + threadIdx.x; i < count; i += 1ll * gridDim.x * blockDim.x) {
    switch (width) {
      case 1: ((unsigned char *)dst)[i] = pattern; break;
      case 2: ((unsigned short *)dst)[i] = pattern; break;
      default: ((unsigned *)dst)[i] = pattern;
    }
  }
}

// Withdraws all the notes at dst if any at src differs from the one at wanted. dst points at the word that says
// whether its first note stands, and a note has that many words. See relay.go.
extern "C" __global__ void bp_relay(unsigned *dst, long long withdrawn, const unsigned *src, const unsigned *wanted, long long count, int words) {
  for (long long i = 1ll * blockIdx.x * blockDim.x + threadIdx.x; i < count; i += 1ll * gridDim.x * blockDim.x) {
    bool good = true;
    for (int k = 0; k < words; k++) good &= src[i * words + k] == wanted[i * words + k];
    for (long long j = 0; j < withdrawn && !good; j++) dst[j * words] = 0;
  }
}

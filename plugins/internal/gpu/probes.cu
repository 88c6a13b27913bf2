// The probe kernels that docs/vendors.md specifies.

extern "C" __global__ void bp_empty() {}

extern "C" __global__ void bp_iota(unsigned *out, unsigned start) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = start + i;
}

extern "C" __global__ void bp_axpy(float *y, const float *x, float a) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] += a * x[i];
}

extern "C" __global__ void bp_scalars(double *out, signed char a, long long b, unsigned short c, double d, int e, float f) {
  out[0] = a;
  out[1] = b;
  out[2] = c;
  out[3] = d;
  out[4] = e;
  out[5] = f;
}

extern "C" __global__ void bp_grid(unsigned *out) {
  unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  out[block * blockDim.x * blockDim.y * blockDim.z + thread] =
      blockIdx.z << 20 | blockIdx.y << 16 | blockIdx.x << 12 | threadIdx.z << 8 | threadIdx.y << 4 | threadIdx.x;
}

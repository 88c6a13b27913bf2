/* The one product of cuBLAS that Backplane uses, as its manual defines it: column-major, and queued
 * on the handle's stream. */
#define CUBLASAPI
#include <cublas_api.h>
#include <stdlib.h>
#include <string.h>

#include "sim.h"

struct cublasContext {
  CUcontext context;
  CUstream stream;
  void *workspace;
};

typedef struct {
  void *data;
  cudaDataType type;
  cublasOperation_t operation;
  long long leading, stride;
} matrix;

typedef struct {
  matrix a, b, c;
  int m, n, k, batch;
  float alpha, beta;
  volatile float *workspace;
} product;

/* The page of the workspace that the latest product was given, or 0. */
static long last_workspace;
long sim_workspace(void) { return __atomic_load_n(&last_workspace, __ATOMIC_RELAXED); }

static long long place(const matrix *x, int batch, int row, int column) {
  return batch * x->stride + (x->operation == CUBLAS_OP_N ? row + column * x->leading : column + row * x->leading);
}

static float load(const matrix *x, long long at) {
  if (x->type != CUDA_R_16BF) return x->type == CUDA_R_32F ? ((float *)x->data)[at] : (float)((_Float16 *)x->data)[at];
  union { uint32_t bits; float value; } wide = {(uint32_t)((uint16_t *)x->data)[at] << 16};
  return wide.value;
}

static void store(const matrix *x, long long at, float value) {
  union { float value; uint32_t bits; } wide = {value};
  if (x->type == CUDA_R_32F) ((float *)x->data)[at] = value;
  if (x->type == CUDA_R_16F) ((_Float16 *)x->data)[at] = (_Float16)value;
  if (x->type == CUDA_R_16BF) ((uint16_t *)x->data)[at] = (uint16_t)((wide.bits + 0x7FFF + (wide.bits >> 16 & 1)) >> 16);
}

static int multiply(const unsigned geometry[6], void **args) {
  const product *p = args[0];
  for (int batch = 0; batch < p->batch; batch++)
    for (int row = 0; row < p->m; row++)
      for (int column = 0; column < p->n; column++) {
        float sum = 0;
        for (int i = 0; i < p->k; i++) sum += load(&p->a, place(&p->a, batch, row, i)) * load(&p->b, place(&p->b, batch, i, column));
        /* The sum passes through the workspace, so one that was freed or is shared shows. */
        if (p->workspace) *p->workspace = sum, sum = *p->workspace;
        long long at = place(&p->c, batch, row, column);
        store(&p->c, at, p->alpha * sum + (p->beta != 0 ? p->beta * load(&p->c, at) : 0));
      }
  return (void)geometry, 0;
}

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) {
  if (!sim_current) return CUBLAS_STATUS_NOT_INITIALIZED;
  *handle = malloc(sizeof **handle);
  **handle = (struct cublasContext){sim_current, NULL, NULL};
  LOCK();
  sim.handles++;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy_v2(cublasHandle_t handle) {
  if (handle->context != sim_current) return CUBLAS_STATUS_NOT_INITIALIZED;
  free(handle);
  LOCK();
  sim.handles--;
  return CUBLAS_STATUS_SUCCESS;
}

/* No real version is 0.0.0. */
cublasStatus_t cublasGetProperty(libraryPropertyType type, int *value) { return (void)type, *value = 0, CUBLAS_STATUS_SUCCESS; }
cublasStatus_t cublasSetStream_v2(cublasHandle_t handle, cudaStream_t s) {
  handle->stream = s;
  handle->workspace = NULL;
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetWorkspace_v2(cublasHandle_t handle, void *workspace, size_t size) {
  handle->workspace = size ? workspace : NULL;
  return CUBLAS_STATUS_SUCCESS;
}
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) { return (void)handle, (void)mode, CUBLAS_STATUS_SUCCESS; }

static bool holds(const matrix *x, int rows, int columns) { return x->leading >= 1 && x->leading >= (x->operation == CUBLAS_OP_N ? rows : columns); }

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n, int k,
                                          const void *alpha, const void *a, cudaDataType a_type, int lda, long long stride_a, const void *b,
                                          cudaDataType b_type, int ldb, long long stride_b, const void *beta, void *c, cudaDataType c_type,
                                          int ldc, long long stride_c, int batch, cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  static struct CUfunc_st kernel = {.run = multiply, .count = 1, .sizes = {sizeof(product)}, .max_threads = 1};
  product p = {{(void *)a, a_type, transa, lda, stride_a}, {(void *)b, b_type, transb, ldb, stride_b}, {c, c_type, CUBLAS_OP_N, ldc, stride_c},
               m, n, k, batch, *(const float *)alpha, *(const float *)beta, handle->workspace};
  if (handle->context != sim_current) return CUBLAS_STATUS_NOT_INITIALIZED;
  if (!holds(&p.a, m, k) || !holds(&p.b, k, n) || !holds(&p.c, m, n)) return CUBLAS_STATUS_INVALID_VALUE;
  if (compute != CUBLAS_COMPUTE_32F || algorithm != CUBLAS_GEMM_DEFAULT || a_type != b_type || (c_type != a_type && c_type != CUDA_R_32F))
    return CUBLAS_STATUS_NOT_SUPPORTED;
  /* The manual does not say that C is scaled when there is nothing to sum, and some versions leave it. */
  __atomic_store_n(&last_workspace, (uintptr_t)handle->workspace >> 12, __ATOMIC_RELAXED);
  if (k == 0) return CUBLAS_STATUS_SUCCESS;
  return cuLaunchKernel(&kernel, 1, 1, 1, 1, 1, 1, 0, handle->stream, (void *[]){&p}, NULL) ? CUBLAS_STATUS_EXECUTION_FAILED : CUBLAS_STATUS_SUCCESS;
}

/* Modules, which are shared libraries that compiler.c made, and launches. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#include "sim.h"

#define MODULE_PREFIX "/tmp/backplane-sim-"

static void *load(const Elf64_Ehdr *image) {
  char path[] = MODULE_PREFIX "XXXXXX";
  int fd = mkstemp(path);
  if (fd < 0) return NULL;
  size_t size = image->e_shoff + (size_t)image->e_shnum * image->e_shentsize;
  void *library = write(fd, image, size) == (ssize_t)size ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : NULL;
  close(fd);
  unlink(path);
  return library;
}

/* The only PTX that it runs is one kernel whose body is "ret;". All such modules are this one. */
static int do_nothing(const unsigned geometry[6], void **args) { return (void)geometry, (void)args, 0; }
static struct CUfunc_st empty_kernel = {.run = do_nothing, .max_threads = 1024};
#define EMPTY_MODULE ((CUmodule)&empty_kernel)

static bool is_empty_ptx(const char *text) {
  int end = 0;
  const char *entry = strstr(text, ".entry");
  return entry && sscanf(entry, ".entry %*[A-Za-z0-9_] ( ) { ret ; } %n", &end) == 0 && end && !entry[end];
}

CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
  ENTER_CONTEXT();
  TRY(sim_unsafe_call(false));
  bool binary = strncmp(image, ELFMAG, SELFMAG) == 0;
  if (!binary && !is_empty_ptx(image)) {
    if (count == 2 && options[0] == CU_JIT_ERROR_LOG_BUFFER && options[1] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)
      snprintf(values[0], (size_t)values[1], "the simulator runs no PTX");
    return CUDA_ERROR_INVALID_PTX;
  }
  REQUIRE(*module = binary ? load(image) : EMPTY_MODULE, CUDA_ERROR_NO_BINARY_FOR_GPU);
  sim.handles++;
  return CUDA_SUCCESS;
}

/* As a real driver does, it waits for all the work in the context, whoever's that is. */
CUresult cuModuleUnload(CUmodule module) {
  ENTER_CONTEXT();
  TRY(sim_unsafe_call(true));
  REQUIRE(module, CUDA_ERROR_INVALID_HANDLE);
  TRY(sim_drain_context(sim_current));
  if (module != EMPTY_MODULE) dlclose(module);
  sim.handles--;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  ENTER_CONTEXT();
  char symbol[sizeof "sim_kernel_" + strlen(name)];
  snprintf(symbol, sizeof symbol, "sim_kernel_%s", name);
  return (*function = module == EMPTY_MODULE ? &empty_kernel : dlsym(module, symbol)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuModuleGetGlobal(CUdeviceptr *address, size_t *size, CUmodule module, const char *name) {
  ENTER_CONTEXT();
  char alias[sizeof "sim_variable_" + strlen(name)];
  snprintf(alias, sizeof alias, "sim_variable_%s", name);
  const struct { CUdeviceptr address; size_t size; } *named = module == EMPTY_MODULE ? NULL : dlsym(module, alias);
  if (named && named->address) return *address = named->address, *size = named->size, CUDA_SUCCESS;
  snprintf(alias, sizeof alias, "sim_kernel_%s", name);
  REQUIRE(module == EMPTY_MODULE || !dlsym(module, alias), CUDA_ERROR_INVALID_VALUE); /* As NVIDIA's driver does for a kernel's name. */
  void *variable = module == EMPTY_MODULE ? NULL : dlsym(module, name);
  Dl_info info;
  ElfW(Sym) * symbol;
  REQUIRE(sim_is_global((CUdeviceptr)variable) && dladdr1(variable, &info, (void **)&symbol, RTLD_DL_SYMENT) &&
              ELF64_ST_TYPE(symbol->st_info) == STT_OBJECT,
          CUDA_ERROR_NOT_FOUND);
  *address = (CUdeviceptr)variable;
  *size = symbol->st_size;
  return CUDA_SUCCESS;
}

bool sim_is_global(CUdeviceptr address) {
  Dl_info info;
  return dladdr((void *)address, &info) && strncmp(info.dli_fname, MODULE_PREFIX, strlen(MODULE_PREFIX)) == 0;
}

CUresult cuFuncGetParamInfo(CUfunction f, size_t index, size_t *offset, size_t *size) {
  ENTER_CONTEXT();
  REQUIRE(index < f->count, CUDA_ERROR_INVALID_VALUE);
  *offset = 8 * index;
  *size = f->sizes[index];
  return CUDA_SUCCESS;
}

static int dynamic_shared_limit(CUfunction f) {
  return f->max_dynamic_shared ? f->max_dynamic_shared : sim.rules.default_shared - f->static_shared;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction f) {
  ENTER_CONTEXT();
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = f->max_threads; break;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = f->static_shared; break;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: *value = dynamic_shared_limit(f); break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = 32; break;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: *value = 0; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction f, CUfunction_attribute attribute, int value) {
  ENTER_CONTEXT();
  if (attribute == CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) return f->large_clusters = value, CUDA_SUCCESS;
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES && value > 0 && value <= MAX_SHARED - f->static_shared,
          CUDA_ERROR_INVALID_VALUE);
  f->max_dynamic_shared = value;
  return CUDA_SUCCESS;
}

/* As on an H100, a compute unit holds 2,048 threads in at most 32 blocks. */
static unsigned blocks_per_unit(CUfunction f, unsigned threads, size_t shared) {
  size_t by_memory = MAX_SHARED / MAX(shared + (size_t)f->static_shared, 1);
  return (unsigned)MIN(MIN(2048 / threads, 32), by_memory);
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction f, int threads, size_t shared) {
  ENTER_CONTEXT();
  REQUIRE(threads > 0, CUDA_ERROR_INVALID_VALUE);
  *blocks = (int)blocks_per_unit(f, (unsigned)threads, shared);
  return CUDA_SUCCESS;
}

static CUresult check_attribute(const CUlaunchAttribute *a, const CUlaunchConfig *c, CUfunction f) {
  switch (a->id) {
    case CU_LAUNCH_ATTRIBUTE_COOPERATIVE: {
      unsigned resident = COMPUTE_UNITS * blocks_per_unit(f, c->blockDimX * c->blockDimY * c->blockDimZ, c->sharedMemBytes);
      sim.cooperative = a->value.cooperative;
      return 1ull * c->gridDimX * c->gridDimY * c->gridDimZ <= resident ? CUDA_SUCCESS : CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE;
    }
    case CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: {
      unsigned x = a->value.clusterDim.x, y = a->value.clusterDim.y, z = a->value.clusterDim.z;
      sim.cluster_blocks = (int)(x * y * z);
      bool divides = x && y && z && c->gridDimX % x == 0 && c->gridDimY % y == 0 && c->gridDimZ % z == 0;
      return sim.arch >= 90 && divides && x * y * z <= (f->large_clusters ? 16u : 8u) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CLUSTER_SIZE;
    }
    case CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: sim.dependent = a->value.programmaticStreamSerializationAllowed; return CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

static CUresult launch(const CUlaunchConfig *c, CUfunction f, void **args, void **extra) {
  CUstream s = c->hStream;
  ENTER_STREAM(s);
  unsigned gx = c->gridDimX, gy = c->gridDimY, gz = c->gridDimZ, bx = c->blockDimX, by = c->blockDimY, bz = c->blockDimZ;
  REQUIRE(gx && gy && gz && gy <= 65535 && gz <= 65535 && bx && by && bz && (double)bx * by * bz <= 1024 && !extra, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(c->sharedMemBytes <= (unsigned)dynamic_shared_limit(f), CUDA_ERROR_INVALID_VALUE);
  REQUIRE(bx * by * bz <= (unsigned)f->max_threads, sim.rules.above_launch_bounds);
  sim.cooperative = sim.dependent = sim.cluster_blocks = 0;
  for (unsigned i = 0; i < c->numAttrs; i++) TRY(check_attribute(&c->attrs[i], c, f));
  /* Some versions refuse such a grid. The worse ones cut the number of threads to 32 bits. */
  if (sim.rules.grid_counts_threads) gx = gx * bx / bx;
  op o = {.kind = OP_KERNEL, .function = f, .geometry = {gx, gy, gz, bx, by, bz}};
  for (size_t i = 0; i < f->count; i++) {
    void *place = &o.args[i];
    if (f->sizes[i] > sizeof o.args[i]) {
      o.args[i] = (uintptr_t)(place = aligned_alloc(128, roundup(f->sizes[i], 128)));
      o.copied |= 1ull << i;
    }
    memcpy(place, args[i], f->sizes[i]);
  }
  return sim_enqueue(s, o);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **args, void **extra) { return launch(config, f, args, extra); }

CUresult cuLaunchKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared,
                        CUstream s, void **args, void **extra) {
  return launch(&(CUlaunchConfig){gx, gy, gz, bx, by, bz, shared, s, NULL, 0}, f, args, extra);
}

CUresult cuLaunchCooperativeKernel(CUfunction f, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared,
                                   CUstream s, void **args) {
  CUlaunchAttribute cooperative = {.id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE, .value.cooperative = 1};
  return launch(&(CUlaunchConfig){gx, gy, gz, bx, by, bz, shared, s, &cooperative, 1}, f, args, NULL);
}

/* A real descriptor is opaque. This one has words that a test's kernel can read: the address, the type, the two innermost
 * sizes, the stride between rows in bytes, and the two innermost sizes of the tile. */
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address, const cuuint64_t *sizes,
                                const cuuint64_t *strides, const cuuint32_t *tile, const cuuint32_t *steps, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  ENTER_CONTEXT();
  (void)steps, (void)interleave, (void)swizzle, (void)promotion, (void)fill;
  REQUIRE(rank == 2 && (uintptr_t)map % 64 == 0 && (uintptr_t)address % 16 == 0 && strides[0] % 16 == 0, CUDA_ERROR_INVALID_VALUE);
  *map = (CUtensorMap){{(uintptr_t)address, type, sizes[0], sizes[1], strides[0], tile[0], tile[1]}};
  return CUDA_SUCCESS;
}

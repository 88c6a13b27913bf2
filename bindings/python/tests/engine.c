/* What an engine needs of the C API, on a CUDA device. Its argument, if any, is the command that isolates it. */
#include <backplane.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(holds)                                                            \
  if (!(holds)) {                                                                \
    fprintf(stderr, "line %d: %s\n%s\n", __LINE__, #holds, backplane_error());   \
    exit(1);                                                                     \
  }
#define OK(call) EXPECT(backplane_##call == 0)

static backplane_handle device, stream;

static backplane_handle matrix(const float values[4]) {
  backplane_handle t;
  OK(tensor_new(stream, "float32", (int64_t[]){2, 2}, 2, &t));
  OK(tensor_write(t, stream, values, 16));
  return t;
}

static int holds(backplane_handle t, const float want[4]) {
  float got[4];
  OK(tensor_read(t, got, sizeof got));
  return memcmp(got, want, sizeof got) == 0;
}

struct job {
  uint64_t in;
  int64_t at;
};

static backplane_handle compile(void) {
  const char *code = "#include \"job.h\"\n#warning careful\n__device__ float offsets[4];\n"
                     "template <int N> __global__ void scale(float *out, Job job, const float *unused, float by) {\n"
                     "  if (!unused) out[job.at + threadIdx.x] = N * FACTOR * by * job.in[threadIdx.x] + offsets[threadIdx.x];\n}";
  backplane_header header = {"job.h", "struct Job { const float *in; long long at; };"};
  backplane_source source = {"cuda", code, (int64_t)strlen(code), (const char *[]){"-DFACTOR=5"}, (const char *[]){"scale<2>"}, &header, 1, 1, 1};
  backplane_handle module;
  OK(module_compile(device, &source, &module));
  return module;
}

static const backplane_param params[] = {{"float32", BACKPLANE_WRITES}, {"uint8_x16", 0}, {"float32", BACKPLANE_READS}, {"float32", 0}};

static void check_compiler(backplane_handle module) {
  backplane_handle again, kernel;
  char *log, *format, *symbol;
  void *image;
  int64_t size;
  OK(module_log(module, &log));
  EXPECT(strstr(log, "careful"));
  OK(module_image(module, &format, &image, &size));
  OK(module_symbol(module, "scale<2>", &symbol));
  backplane_source binary = {.format = format, .code = image, .size = size};
  OK(module_compile(device, &binary, &again));
  OK(module_kernel(again, symbol, params, 4, &kernel));
  free(log), free(format), free(image), free(symbol);
}

static void check_launch(backplane_handle module) {
  backplane_handle kernel, global, cache, pool, graph, view, in = matrix((float[]){1, 2, 3, 4});
  backplane_geometry geometry = {.grid = {1}, .block = {4}, .cooperative = 1};
  backplane_kernel_info info;
  struct job job = {.at = 1 << 20};
  uint64_t address;
  int64_t size;
  OK(module_kernel(module, "scale<2>", params, 4, &kernel));
  OK(kernel_describe(kernel, &geometry, &info));
  EXPECT(info.registers > 0 && info.blocks_per_unit > 0 && info.max_block_threads == 1024);
  OK(module_global(module, "offsets", &global, &address, &size));
  EXPECT(address != 0 && size == 16);
  OK(global_write(global, in, stream));
  OK(growing_new(device, 0, 8 << 20, &cache));
  OK(device_address(in, &job.in));
  backplane_arg args[] = {{cache}, {0, &job, sizeof job - 1}, {0}, {0, &(float){10}, sizeof(float)}};
  EXPECT(backplane_launch_with(stream, kernel, &geometry, args, 4) == BACKPLANE_INVALID_ARGUMENT && strstr(backplane_error(), "15 bytes"));
  args[1].size++;

  OK(graph_pool_new(device, &pool));
  OK(stream_begin_capture_in(stream, pool));
  OK(stream_mark_used(stream, in));
  OK(launch_with(stream, kernel, &geometry, args, 4));
  OK(stream_end_capture(stream, &graph));
  OK(close(in));
  backplane_handle later = matrix((float[]){0, 0, 0, 0});
  EXPECT(backplane_buffer_resize(cache, 9 << 20) == BACKPLANE_OUT_OF_RANGE);
  OK(buffer_resize(cache, 5 << 20));
  OK(stream_replay(stream, graph));
  OK(view(cache, 4 * job.at, "float32", (int64_t[]){4}, NULL, 1, &view));
  EXPECT(holds(view, (float[]){101, 202, 303, 404}));
  OK(global_read(global, later, stream));
  EXPECT(holds(later, (float[]){1, 2, 3, 4}));
  OK(close(cache));
}

static void check_blas(void) {
  backplane_handle blas, a = matrix((float[]){1, 2, 3, 4}), b = matrix((float[]){1, 0, 1, 1}), c = matrix((float[]){1, 1, 1, 1});
  char *name;
  OK(blas_open(device, &blas, &name));
  EXPECT(strstr(name, "cuBLAS"));
  OK(blas_gemm(blas, stream, 1, 0, 2, a, b, 10, c));
  EXPECT(holds(c, (float[]){18, 16, 22, 18}));
  free(name);
}

int main(int argc, char **argv) {
  backplane_handle runtime;
  OK(runtime_new_with(argc > 1 ? argv[1] : NULL, NULL, 0, &runtime));
  OK(runtime_device(runtime, "cuda:0", &device));
  OK(stream_new(device, 0, &stream));
  backplane_handle module = compile();
  check_compiler(module);
  check_launch(module);
  check_blas();
  OK(close(runtime));
}

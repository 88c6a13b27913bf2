/* Backplane's C API, in libbackplane.so. It follows the Go package host.
 *
 * A function returns 0, or one of the codes below; backplane_error then has the
 * text. A handle that a function returns belongs to the caller, who passes it to
 * backplane_close. Handles but scopes may be used from any thread. Only functions
 * marked "Blocks" wait for a device. A child of fork must exec before it uses any,
 * though it may call an exported tensor's deleter, which then does nothing.
 */
#ifndef BACKPLANE_H
#define BACKPLANE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

enum {
  BACKPLANE_INTERNAL = 1,
  BACKPLANE_INVALID_ARGUMENT,
  BACKPLANE_OUT_OF_RANGE,
  BACKPLANE_CLOSED,
  BACKPLANE_WRONG_DEVICE,
  BACKPLANE_OUT_OF_MEMORY,
  BACKPLANE_UNSUPPORTED,
  BACKPLANE_NOT_FOUND,
  BACKPLANE_UNAVAILABLE,
  BACKPLANE_DEVICE_LOST,
  BACKPLANE_COMPILE,
  BACKPLANE_WORK_FAILED,
  BACKPLANE_CAPTURE,
  BACKPLANE_READ_ONLY,
  BACKPLANE_NOT_TIMED,
  BACKPLANE_NOT_RECORDED,
  BACKPLANE_NOT_READY,
  BACKPLANE_CANCELED
};

enum { BACKPLANE_COPY_IF_NEEDED, BACKPLANE_COPY_ALWAYS, BACKPLANE_COPY_NEVER };
enum { BACKPLANE_READS = 1, BACKPLANE_WRITES = 2 };
enum { BACKPLANE_SUM, BACKPLANE_PRODUCT, BACKPLANE_MAX, BACKPLANE_MIN, BACKPLANE_AVERAGE };

typedef uint64_t backplane_handle;

/* The arguments of __dlpack__. */
typedef struct backplane_request {
  int64_t stream;         /* The protocol's number; -1 keeps the producer's stream. */
  int32_t default_stream; /* Nonzero for the protocol's None, in place of stream. */
  int32_t legacy;         /* Nonzero for DLManagedTensor. */
  int32_t copy;
  int32_t device_type, device_id; /* Zero for where the data is. */
} backplane_request;

/* Sets *managed to a DLManagedTensorVersioned, or with *legacy to a DLManagedTensor,
 * and returns 0. It is called on the importing thread. */
typedef int32_t (*backplane_producer)(void *context, const backplane_request *request, void **managed, int32_t *legacy);

typedef struct backplane_tensor_info {
  int64_t shape[64];
  int64_t strides[64]; /* In elements. */
  int64_t size;        /* The bytes of the elements in row-major order. */
  int32_t ndim, readonly, copied, device_type, device_id;
  char dtype[44];
} backplane_tensor_info;

typedef struct backplane_param {
  const char *dtype; /* A struct of 24 bytes is "uint8_x24". */
  int32_t access; /* Zero for a scalar. */
} backplane_param;

typedef struct backplane_header {
  const char *name;
  const char *text;
} backplane_header;

/* Code, and what its compiler needs. Names are C++ expressions for templates, such as "scale<float, 4>". */
typedef struct backplane_source {
  const char *format;
  const void *code;
  int64_t size;
  const char *const *options;
  const char *const *names;
  const backplane_header *headers;
  int32_t option_count, name_count, header_count;
} backplane_source;

/* A zero in y or z counts as one. A cluster of zeros is none. */
typedef struct backplane_geometry {
  uint32_t grid[3];
  uint32_t block[3];
  uint32_t shared_bytes;
  uint32_t cluster[3];
  int32_t cooperative, dependent;
} backplane_geometry;

/* A buffer parameter takes memory: a tensor, a buffer, or 0 for a null pointer. Any other takes value and size. */
typedef struct backplane_arg {
  backplane_handle memory;
  const void *value;
  int64_t size;
} backplane_arg;

/* blocks_per_unit is the occupancy. Times the property "compute-units", it bounds a cooperative grid. */
typedef struct backplane_kernel_info {
  int64_t registers, local_bytes, max_block_threads, static_shared_bytes, max_shared_bytes, blocks_per_unit;
} backplane_kernel_info;

/* The runtime's own options have no backend. Its one is "progress", a time such as "2s" after which
 * an isolated device whose work is stuck is lost. */
typedef struct backplane_option {
  const char *backend;
  const char *name;
  const char *value;
} backplane_option;

/* In bytes, but for the count of the allocations that reached the backend. */
typedef struct backplane_memory_stats {
  int64_t allocated, reserved, peak, backend_allocations;
} backplane_memory_stats;

typedef struct backplane_durable_info {
  int64_t size;
  int32_t torn, keeps_address;
} backplane_durable_info;

/* How the ranks of one group find each other. On CUDA it is an ncclUniqueId. */
typedef struct backplane_group_id {
  unsigned char bytes[128];
} backplane_group_id;

/* Which group a device joins, as collective.Config says in Go. With size 0, the rank, the size and the address come from
 * the variables that torchrun sets. */
typedef struct backplane_group_config {
  int32_t rank, size;
  const char *address;          /* The host and the port where the ranks meet. */
  const backplane_group_id *id; /* Unless it is NULL, it takes the place of the address. */
  int64_t timeout;              /* In nanoseconds, or 0 for the default. */
  int32_t eager;
} backplane_group_config;

/* One half of a copy between two ranks. With sends 0, the tensor receives from the peer. */
typedef struct backplane_transfer {
  backplane_handle tensor;
  int32_t peer, sends;
} backplane_transfer;

/* Sets a device up, on any thread, and returns 0. If it fails, it writes why in cause, which has room bytes. */
typedef int32_t (*backplane_preparer)(void *context, backplane_handle device, char *cause, int64_t room);

/* Returns nonzero to end the call that is blocking its thread, which then returns BACKPLANE_CANCELED. */
typedef int32_t (*backplane_interrupt_check)(void);

/* The calling thread's last error, valid until its next one. */
const char *backplane_error(void);
int32_t backplane_close(backplane_handle handle);

/* From now on a call that waits asks check about every 50 ms, also one that waits for room in a full queue. That adds
 * some microseconds to each call that may block. A compiler that is interrupted goes on in the background. */
void backplane_set_interrupt_check(backplane_interrupt_check check);
/* Names the line that this thread's later calls come from, such as "train.py:12", for the race checker. */
void backplane_set_caller(const char *site);

/* Backends and plugins see the environment as it was at the latest call of this function
 * or of backplane_runtime_new_with. No other thread may change it during either. */
void backplane_read_environment(void);

/* Makes a runtime. With plugins NULL, the built-in backends run in this process. Otherwise plugins is
 * the path of the backplane command, which serves them, and any plugin that is a shared library, as
 * plugin processes. A program with no options passes NULL and 0.
 * Closing a runtime blocks, and releases all that was made with it. */
int32_t backplane_runtime_new_with(const char *plugins, const backplane_option *options, int32_t count, backplane_handle *runtime);
/* Blocks. Sets *json to a list of {name, backend, ordinal, count, type, model, mode, memory, formats, capabilities,
 * import_alignment, properties, extensions}, for free(). The count is of its backend's devices. */
int32_t backplane_runtime_devices(backplane_handle runtime, char **json);
/* These block. A device's handle belongs to its runtime, is always the same, and ends with the runtime. */
int32_t backplane_runtime_device(backplane_handle runtime, const char *selector, backplane_handle *device);
int32_t backplane_runtime_device_of(backplane_handle runtime, int32_t type, int32_t id, backplane_handle *device);
/* Blocks. Closes one backend, such as "cuda", and gives its devices back. Their handles then give BACKPLANE_CLOSED. The
 * next call that needs the backend opens it again. */
int32_t backplane_runtime_close_backend(backplane_handle runtime, const char *name);
/* Sets *json to the counters of every device that has been opened, for free(). It is a list of {device, backend, open,
 * in_use, cached, pinned, durable, submitted, failed}, each with the fields of backplane_device_health but the last. */
int32_t backplane_runtime_stats(backplane_handle runtime, char **json);

/* The device of a stream, an event, a buffer, a tensor, a group or a scope. */
int32_t backplane_device_of(backplane_handle handle, backplane_handle *device);
/* Sets *json to the same fields and {dlpack, allocated, reserved, peak}, for free(). */
int32_t backplane_device_info(backplane_handle device, char **json);
/* Blocks. */
int32_t backplane_device_empty_cache(backplane_handle device);
/* The first is of Backplane's allocator. The second is the backend's own account, for which the cache is not free. */
int32_t backplane_device_memory(backplane_handle device, backplane_memory_stats *stats);
int32_t backplane_device_free_memory(backplane_handle device, int64_t *free_bytes, int64_t *total_bytes);

/* Of a device, a stream or an event. Blocks. */
int32_t backplane_synchronize(backplane_handle handle);
/* The same, but it returns BACKPLANE_CANCELED once the time is up. */
int32_t backplane_synchronize_for(backplane_handle handle, int64_t nanoseconds);
/* Of a stream or an event. */
int32_t backplane_query(backplane_handle handle, int32_t *done);
int32_t backplane_id(backplane_handle handle, uint64_t *id);

int32_t backplane_stream_new(backplane_handle device, int32_t priority, backplane_handle *stream);
/* Each gives a new reference. */
int32_t backplane_stream_default(backplane_handle device, backplane_handle *stream);
int32_t backplane_stream_retain(backplane_handle stream, backplane_handle *same);
/* The caller closes it before its owner destroys the real one. */
int32_t backplane_stream_wrap(backplane_handle device, uintptr_t native, backplane_handle *stream);
int32_t backplane_stream_native(backplane_handle stream, uintptr_t *native);
/* For an event or another stream. */
int32_t backplane_stream_wait(backplane_handle stream, backplane_handle other);
int32_t backplane_stream_is_capturing(backplane_handle stream, int32_t *capturing);
int32_t backplane_stream_begin_capture(backplane_handle stream);
/* Graphs that are captured in one pool share the memory of their temporaries, and their replays take turns. */
int32_t backplane_graph_pool_new(backplane_handle device, backplane_handle *pool);
int32_t backplane_stream_begin_capture_in(backplane_handle stream, backplane_handle pool);
int32_t backplane_stream_end_capture(backplane_handle stream, backplane_handle *graph);
int32_t backplane_stream_replay(backplane_handle stream, backplane_handle graph);

int32_t backplane_event_new(backplane_handle device, int32_t timing, backplane_handle *event);
int32_t backplane_event_record(backplane_handle event, backplane_handle stream);
int32_t backplane_event_elapsed(backplane_handle start, backplane_handle end, int64_t *nanoseconds);

/* A scope holds one thread's current device and streams. Closing a guard restores them. */
int32_t backplane_scope_new(backplane_handle device, backplane_handle *scope);
/* Makes a device or a stream current. */
int32_t backplane_scope_use(backplane_handle scope, backplane_handle target, backplane_handle *guard);
int32_t backplane_scope_stream(backplane_handle scope, backplane_handle device, backplane_handle *stream);

/* Sets *name to that of a DLDataType, for free(). */
int32_t backplane_dtype_name(int32_t code, int32_t bits, int32_t lanes, char **name);
/* Sets *bits to those of one element. */
int32_t backplane_dtype_bits(const char *name, int64_t *bits);
int32_t backplane_tensor_new(backplane_handle stream, const char *dtype, const int64_t *shape, int32_t ndim, backplane_handle *tensor);
int32_t backplane_tensor_describe(backplane_handle tensor, backplane_tensor_info *info);
/* The stream that wrote it last. */
int32_t backplane_tensor_producer(backplane_handle tensor, backplane_handle *stream);
/* These may block. Data is in row-major order. */
int32_t backplane_tensor_write(backplane_handle tensor, backplane_handle stream, const void *data, int64_t size);
int32_t backplane_tensor_read(backplane_handle tensor, void *data, int64_t size);
int32_t backplane_tensor_copy(backplane_handle tensor, backplane_handle stream, backplane_handle *copy);
/* Blocks. Unlike backplane_tensor_read, it takes a contiguous tensor, and waits for that stream alone. */
int32_t backplane_tensor_download(backplane_handle tensor, backplane_handle stream, void *data, int64_t size);
/* Queues repeating a pattern of 1, 2 or 4 bytes over a contiguous tensor. */
int32_t backplane_tensor_fill(backplane_handle tensor, backplane_handle stream, const void *pattern, int32_t size);
/* Queues a copy between tensors of the same type and shape, with any strides. The first may block. */
int32_t backplane_tensor_copy_into(backplane_handle dst, backplane_handle src, backplane_handle stream);
/* May block. Whoever gets *managed calls its deleter. */
int32_t backplane_tensor_export(backplane_handle tensor, const backplane_request *request, void **managed);
/* May block. Asks producer for a tensor on the DLPack device type:id, and takes over what it returns. */
int32_t backplane_tensor_import(backplane_handle stream, int32_t type, int32_t id, backplane_producer producer, void *context, int32_t copy,
                                backplane_handle *tensor);
/* May block. Takes over a struct that was exported already, also when it fails.
 * With stream 0 it goes to the current stream of its own device in scope. */
int32_t backplane_tensor_adopt(backplane_handle runtime, backplane_handle scope, backplane_handle stream, void *managed, int32_t legacy,
                               int32_t copy, backplane_handle *tensor);

/* A buffer is bytes with no type. */
int32_t backplane_buffer_new(backplane_handle stream, int64_t size, backplane_handle *buffer);
/* One that grows in place, up to its capacity in bytes. As an argument it spans all of that. */
int32_t backplane_growing_new(backplane_handle device, int64_t size, int64_t capacity, backplane_handle *buffer);
/* One of host memory, which queued copies can reach. Its data is valid until it is closed. */
int32_t backplane_pinned_new(backplane_handle device, int64_t size, backplane_handle *buffer);
int32_t backplane_pinned_data(backplane_handle buffer, void **data);
int32_t backplane_buffer_size(backplane_handle buffer, int64_t *size);
/* It keeps the contents, and moves them unless the buffer grows in place. No other thread may use the handle meanwhile. */
int32_t backplane_buffer_resize(backplane_handle buffer, int64_t size);
/* A tensor that shares the memory of a buffer or a tensor, and starts offset bytes after the first element
 * of that. With strides NULL it is row-major. */
int32_t backplane_view(backplane_handle memory, int64_t offset, const char *dtype, const int64_t *shape, const int64_t *strides,
                       int32_t ndim, backplane_handle *tensor);
/* Blocks. Where kernels see a buffer, or a tensor's first element. */
int32_t backplane_device_address(backplane_handle memory, uint64_t *address);
/* Keeps the memory for work on the stream that reaches it through such an address. Call it before queuing that work. */
int32_t backplane_stream_mark_used(backplane_handle stream, backplane_handle memory);

/* Recovery, as the Go package describes it. Returns why a device can no longer be used, or 0. */
int32_t backplane_device_check(backplane_handle device);
/* Kills the plugin of an isolated device. */
int32_t backplane_device_reset(backplane_handle device);
/* Sets *json to {losses, last_loss, restarts, warm_starts, last_recovery, last_fallback, spare_ready, spare_failures,
 * is_spare}, for free(). The time is in seconds. */
int32_t backplane_device_health(backplane_handle device, char **json);
/* Memory that outlives its plugin. With a capacity that is not zero, its buffers grow in place. */
int32_t backplane_durable_new(backplane_handle device, int64_t size, int64_t capacity, backplane_handle *durable);
int32_t backplane_durable_describe(backplane_handle durable, backplane_durable_info *info);
int32_t backplane_durable_clear_torn(backplane_handle durable);
/* These block. The caller closes either descriptor. */
int32_t backplane_durable_attach(backplane_handle durable, backplane_handle device, backplane_handle *buffer);
int32_t backplane_durable_seal(backplane_handle durable);
int32_t backplane_durable_export(backplane_handle durable, int32_t *fd);
int32_t backplane_durable_import(backplane_handle device, int32_t fd, backplane_handle *durable);
/* These block, and so does closing a failover. It calls prepare for the device and for each successor, never twice at
 * once, and with spare ahead of a loss. The current device is the live one, and has been prepared. */
int32_t backplane_failover_new(backplane_handle device, backplane_preparer prepare, void *context, int32_t spare,
                               backplane_handle *failover);
int32_t backplane_failover_current(backplane_handle failover, backplane_handle *device);
int32_t backplane_failover_wait_spare(backplane_handle failover);

/* Memory that both this process and an isolated device can address, for another library's allocator. It is durable, so it
 * outlives the plugin. The first function makes a device, and its successors, the source for its DLPack ordinal. linked
 * is the same hardware in a runtime with no plugins. */
int32_t backplane_shared_serve(backplane_handle isolated, backplane_handle linked);
/* These block, and have the form of PyTorch's pluggable allocator. The first returns NULL if it fails. The second waits
 * for the work on the native stream. Both leave the text of a failure to backplane_error. */
void *backplane_shared_alloc(size_t size, int ordinal, void *stream);
void backplane_shared_free(void *address, size_t size, int ordinal, void *stream);
/* May block. Sets *tensor to the device's view of those bytes, or to 0 if the device does not share them. Backplane knows
 * nothing of the other library's work, so wait for that work before you use the view, and for your own afterwards.
 * For the same reason it refuses no bytes of this memory that have come from failed work. Repeat the call after a
 * failure, even on a lost device: it then waits until the old plugin can write no more. */
int32_t backplane_shared_view(backplane_handle device, uintptr_t address, int64_t size, backplane_handle *tensor);

/* These block. The first loads source code or a binary. A binary needs only the format, the code and the size. */
int32_t backplane_module_compile(backplane_handle device, const backplane_source *source, backplane_handle *module);
int32_t backplane_module_kernel(backplane_handle module, const char *name, const backplane_param *params,
                                int32_t count, backplane_handle *kernel);
/* Queues one run of a kernel, with an argument for each of its parameters. */
int32_t backplane_launch_with(backplane_handle stream, backplane_handle kernel, const backplane_geometry *geometry,
                              const backplane_arg *args, int32_t count);
/* Blocks. The occupancy is for the geometry's block and shared bytes. */
int32_t backplane_kernel_describe(backplane_handle kernel, const backplane_geometry *geometry, backplane_kernel_info *info);

/* These block, and their texts and code are for free(). The log has the compiler's warnings, and the
 * image has each template under its symbol. */
int32_t backplane_module_log(backplane_handle module, char **log);
int32_t backplane_module_image(backplane_handle module, char **format, void **code, int64_t *size);
int32_t backplane_module_symbol(backplane_handle module, const char *name, char **symbol);
/* Blocks. Finds a variable, which is valid while its module is. */
int32_t backplane_module_global(backplane_handle module, const char *name, backplane_handle *global, uint64_t *address, int64_t *size);
/* These queue a copy between a tensor and the start of a variable. */
int32_t backplane_global_write(backplane_handle global, backplane_handle tensor, backplane_handle stream);
int32_t backplane_global_read(backplane_handle global, backplane_handle tensor, backplane_handle stream);

/* Blocks. *name says what computes the products, and is for free(). */
int32_t backplane_blas_open(backplane_handle device, backplane_handle *blas, char **name);
/* Queues c = alpha a b + beta c, as the Go package blas describes. */
int32_t backplane_blas_gemm(backplane_handle blas, backplane_handle stream, int32_t transpose_a, int32_t transpose_b, float alpha,
                            backplane_handle a, backplane_handle b, float beta, backplane_handle c);

/* Collectives, as the Go package collective describes them. Sets *own to the selector of this rank's device, for free(). */
int32_t backplane_rank_selector(const char *selector, char **own);
/* These block. So does closing a group, which after an interrupt goes on in the background. The last makes
 * a group of this process's devices, with a handle for each rank. */
int32_t backplane_group_new_id(backplane_handle device, backplane_group_id *id);
int32_t backplane_group_join(backplane_handle device, const backplane_group_config *config, backplane_handle *group);
int32_t backplane_group_join_all(const backplane_handle *devices, int32_t count, int64_t timeout, backplane_handle *groups);
/* Sets *json to {rank, size, library}, for free(). */
int32_t backplane_group_info(backplane_handle group, char **json);
/* Each queues an operation on contiguous tensors. Unless the group is eager, the first use of an operation or a peer
 * blocks until the peers make theirs. An interrupt during one of these calls aborts the group. */
int32_t backplane_group_all_reduce(backplane_handle group, backplane_handle stream, backplane_handle target, backplane_handle source,
                                   int32_t reduction);
int32_t backplane_group_reduce_scatter(backplane_handle group, backplane_handle stream, backplane_handle target, backplane_handle source,
                                       int32_t reduction);
int32_t backplane_group_all_gather(backplane_handle group, backplane_handle stream, backplane_handle target, backplane_handle source);
int32_t backplane_group_broadcast(backplane_handle group, backplane_handle stream, backplane_handle tensor, int32_t root);
int32_t backplane_group_exchange(backplane_handle group, backplane_handle stream, const backplane_transfer *transfers, int32_t count);
/* These block. The first returns why the group has failed, or 0. The second makes it fail now. */
int32_t backplane_group_check(backplane_handle group);
int32_t backplane_group_abort(backplane_handle group);

/* Finds an operation of one of the device's extensions. Its payload and its result are the
 * structs that its vendor publishes. An operand is a tensor, a module, a kernel or a graph. */
int32_t backplane_operation_find(backplane_handle device, const char *extension, int32_t version, const char *name,
                                 backplane_handle *operation);
int32_t backplane_operation_enqueue(backplane_handle operation, backplane_handle stream, const void *payload, int64_t size,
                                    const backplane_handle *operands, int32_t count);
/* Blocks. *result_size is the room in result, and then how much of it was used. */
int32_t backplane_operation_call(backplane_handle operation, const void *payload, int64_t size, const backplane_handle *operands,
                                 int32_t count, void *result, int64_t *result_size);

#ifdef __cplusplus
}
#endif

#endif /* BACKPLANE_H */

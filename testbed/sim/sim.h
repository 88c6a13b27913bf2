/* A simulated CUDA driver, for tests on machines with no GPU.
 *
 * It is strict where real drivers forgive: a call needs the right current context,
 * freeing memory that queued work uses is a fault, and a peer copy needs peer access.
 * It blocks where they do: in a launch behind a full queue, and in unloading a module.
 * Queued work is put off, and streams interleave by a seed. Kernels are compiled for the host.
 *
 * It reads these variables in cuInit:
 *   BACKPLANE_SIM_DEVICES  how many devices; 2 by default
 *   BACKPLANE_SIM_VERSION  the driver's version; from 13000 on, calls on a stream
 *                          need no current context
 *   BACKPLANE_SIM_SEED     the seed
 *   BACKPLANE_SIM_ARCH     the compute capability; 90 by default
 *   BACKPLANE_SIM_PEERS    0 for devices that cannot reach each other's memory
 *   BACKPLANE_SIM_TEGRA    1 for a device without host registration and IPC
 *
 * One lock guards everything. Entry points take it with ENTER or one of its kin.
 */
#ifndef SIM_H
#define SIM_H

#include <cuda.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

#define MAX_DEVICES 8
#define MAX_MEMBERS 80
#define MAX_PARAMS 64
#define DEVICE_MEMORY (1ull << 30)
/* How many operations a stream holds before the next one blocks. An H200 takes about 1,020. */
#define QUEUE_DEPTH 1024
#define MAX_SHARED (227 << 10)
#define COMPUTE_UNITS 2

struct CUctx_st {
  int device, retained, created;
  size_t used;
  CUstream legacy;
  /* A bit for each device whose memory this one has been enabled to reach. */
  unsigned peers;
  /* How many threads are blocked by a full queue. They hold up the context's other calls. */
  int blocked;
};

/* What a compiled module exports for each kernel, as sim_kernel_NAME. */
struct CUfunc_st {
  /* Returns nonzero if the kernel trapped. */
  int (*run)(const unsigned geometry[6], void **args);
  size_t count, sizes[MAX_PARAMS];
  /* From __launch_bounds__ and __shared__. */
  int max_threads, static_shared;
  /* Zero until cuFuncSetAttribute. */
  int max_dynamic_shared, large_clusters;
  /* Set for one that waits for other devices. Any others run one at a time. */
  bool waits;
};

/* One use of an event. */
typedef struct record {
  int refs;
  bool done;
  double ms;
  uint64_t capture_id;
  int covers[MAX_MEMBERS];
} record;

typedef enum { OP_COPY, OP_FILL, OP_KERNEL, OP_RECORD, OP_WAIT, OP_WAIT_VALUE, OP_WRITE_VALUE, OP_HOST, OP_GRAPH } op_kind;

typedef struct op {
  struct op *next;
  op_kind kind;
  /* Counts the operations of all streams. */
  uint64_t number;
  char *dst, *src;
  size_t size;
  uint32_t value, width;
  uint32_t *word;
  record *record;
  CUhostFn host;
  CUgraph graph;
  CUfunction function;
  unsigned geometry[6];
  /* An argument of over eight bytes is the address of a copy, which has its bit in copied. */
  uint64_t args[MAX_PARAMS], copied;
} op;

struct CUstream_st {
  CUstream next;
  CUcontext context;
  op *head, *tail;
  uint64_t queued, finished;
  int waiters;
  bool running, destroyed;
  struct capture *capture;
  int member;
  /* The hardware queue, or zero for one of its own. */
  int queue;
};

struct CUevent_st {
  CUevent next;
  CUcontext context;
  unsigned flags;
  record *latest;
  /* Where the latest record was made, unless that stream has been destroyed. */
  CUstream stream;
  bool stream_destroyed;
  /* Set while a thread holds the event's own lock. */
  bool locked;
  /* Counts of records made and finished, if the event is shared between processes. */
  uint32_t *shared;
  int fd;
};

struct CUgraph_st {
  int refs;
  CUcontext context;
  op *head, *tail;
  CUuserObject objects;
};

/* Where a vendor differs from CUDA, for which the functions are NULL and the flags false. */
typedef struct {
  int least_priority, greatest_priority, default_shared;
  void (*assign_queue)(CUstream created, int priority);
  CUresult (*look_at_event)(CUevent event), (*wait_for_event)(CUevent event);
  bool destroy_waits, synchronize_locks_event, failed_capture_stays, grid_counts_threads;
  CUresult above_launch_bounds;
} sim_rules;

extern const sim_rules sim_amd_rules;

typedef struct {
  sim_rules rules;
  pthread_mutex_t lock;
  pthread_cond_t changed;
  int devices, version, arch;
  bool peers, tegra;
  unsigned seed;
  CUresult fault;
  struct CUctx_st contexts[MAX_DEVICES];
  CUstream streams;
  CUevent events;
  long calls, handles, allocations, disturbances, staged_copies;
  /* The attributes of the latest launch. Blocks take turns, so they change nothing else. */
  int cooperative, dependent, cluster_blocks;
} sim_state;

extern sim_state sim;
extern __thread CUcontext sim_current;

static inline void sim_leave(int *unused) {
  (void)unused;
  pthread_mutex_unlock(&sim.lock);
}

#define TRY(call)                           \
  do {                                      \
    CUresult result_ = (call);              \
    if (result_ != CUDA_SUCCESS) return result_; \
  } while (0)
#define REQUIRE(condition, error) TRY((condition) ? CUDA_SUCCESS : (error))
#define LOCK() __attribute__((cleanup(sim_leave))) int locked_ = pthread_mutex_lock(&sim.lock)
#define ENTER() \
  LOCK();       \
  sim.calls++;  \
  REQUIRE(sim.devices > 0, CUDA_ERROR_NOT_INITIALIZED)
/* For a call that uses the current context. */
#define ENTER_CONTEXT() \
  ENTER();              \
  TRY(sim.fault);       \
  REQUIRE(sim_current, CUDA_ERROR_INVALID_CONTEXT); \
  REQUIRE(sim_current->retained, CUDA_ERROR_INVALID_CONTEXT); \
  TRY(sim_check_context(sim_current))
/* For a call on a stream, whose handle it resolves. */
#define ENTER_STREAM(s) \
  ENTER();              \
  TRY(sim_resolve(&(s)))

int sim_setting(const char *name, int fallback);
/* Loses every device with that error, and returns it. */
CUresult sim_fail(CUresult fault);
CUresult sim_resolve(CUstream *stream);
CUresult sim_check_context(CUcontext owner);
CUstream sim_new_stream(CUcontext context);
void sim_start_workers(void);
/* A kernel that waits calls this with 1 and then -1, so that other work has a thread meanwhile. */
void sim_count_waiting_kernel(int change);
/* The context that a library finds current. */
CUcontext sim_library_context(void);
CUresult sim_enqueue(CUstream stream, op work);
CUresult sim_drain(CUstream stream);
CUresult sim_drain_context(CUcontext context);
void sim_free_op(op *o);
bool sim_is_global(CUdeviceptr address);
void sim_drop_record(record *r);
bool sim_queued_use(const char *start, size_t size);

CUresult sim_capture_add(CUstream stream, op *work);
CUresult sim_capture_mark(CUstream stream, record *r);
CUresult sim_capture_wait(CUstream stream, const record *r);
CUresult sim_capture_ruin(CUstream stream);
bool sim_capture_is_active(CUstream stream);
/* For the calls that a capture in global mode forbids to every thread. */
CUresult sim_unsafe_call(bool housekeeping);
void sim_drop_graph(CUgraph graph);

#endif

/* A simulated CUDA driver, for tests on machines with no GPU.
 *
 * It is strict where real drivers forgive: a call needs the right current context,
 * and freeing memory that queued work uses is a fault. Queued work is put off, and
 * streams interleave by a seed. Kernels are compiled for the host.
 *
 * It reads these variables in cuInit:
 *   BACKPLANE_SIM_DEVICES  how many devices; 2 by default
 *   BACKPLANE_SIM_VERSION  the driver's version; from 13000 on, calls on a stream
 *                          need no current context
 *   BACKPLANE_SIM_SEED     the seed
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
#define MAX_MEMBERS 32
#define MAX_PARAMS 64
#define DEVICE_MEMORY (1ull << 30)

struct CUctx_st {
  int device, retained, created;
  size_t used;
  CUstream legacy;
};

/* What a compiled module exports for each kernel, as sim_kernel_NAME. */
struct CUfunc_st {
  /* Returns nonzero if the kernel trapped. */
  int (*run)(const unsigned geometry[6], void **args);
  size_t count, sizes[MAX_PARAMS];
};

/* One use of an event. */
typedef struct record {
  int refs;
  bool done;
  double ms;
  uint64_t capture_id;
  int covers[MAX_MEMBERS];
} record;

typedef enum { OP_COPY, OP_FILL, OP_KERNEL, OP_RECORD, OP_WAIT, OP_WAIT_VALUE, OP_HOST, OP_GRAPH } op_kind;

typedef struct op {
  struct op *next;
  op_kind kind;
  char *dst, *src;
  size_t size;
  uint32_t value, width;
  uint32_t *word;
  record *record;
  CUhostFn host;
  CUgraph graph;
  CUfunction function;
  unsigned geometry[6];
  uint64_t args[MAX_PARAMS];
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
};

struct CUevent_st {
  CUcontext context;
  unsigned flags;
  record *latest;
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

typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t changed;
  int devices, version;
  unsigned seed;
  CUresult fault;
  struct CUctx_st contexts[MAX_DEVICES];
  CUstream streams;
  long calls, handles, allocations, disturbances;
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
  REQUIRE(sim_current && sim_current->retained, CUDA_ERROR_INVALID_CONTEXT)
/* For a call on a stream, whose handle it resolves. */
#define ENTER_STREAM(s) \
  ENTER();              \
  TRY(sim_resolve(&(s)))

CUresult sim_resolve(CUstream *stream);
CUresult sim_check_context(CUcontext owner);
CUstream sim_new_stream(CUcontext context);
void sim_start_workers(void);
CUresult sim_enqueue(CUstream stream, op work);
CUresult sim_drain(CUstream stream);
void sim_drop_record(record *r);
bool sim_queued_use(const char *start, size_t size);

CUresult sim_capture_add(CUstream stream, op *work);
CUresult sim_capture_mark(CUstream stream, record *r);
CUresult sim_capture_wait(CUstream stream, const record *r);
CUresult sim_capture_ruin(CUstream stream);
/* For the calls that a capture in global mode forbids to every thread. */
CUresult sim_unsafe_call(bool housekeeping);
void sim_drop_graph(CUgraph graph);

#endif

/* Streams, and the workers that run what is queued on them. */
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "sim.h"

/* The worker for host functions sleeps apart while none is queued. Waking it for all other work would slow every test. */
static long host_functions;
static pthread_cond_t host_function_queued = PTHREAD_COND_INITIALIZER;

CUstream sim_new_stream(CUcontext context) {
  CUstream s = calloc(1, sizeof *s);
  s->context = context;
  s->next = sim.streams;
  return sim.streams = s;
}

CUresult sim_resolve(CUstream *stream) {
  if (*stream == NULL || *stream == CU_STREAM_LEGACY) {
    REQUIRE(sim_current, CUDA_ERROR_INVALID_CONTEXT);
    *stream = sim_current->legacy;
  }
  for (CUstream s = sim.streams; s; s = s->next)
    if (s == *stream && !s->destroyed) return sim_check_context(s->context);
  return CUDA_ERROR_INVALID_HANDLE;
}

CUresult sim_enqueue(CUstream s, op work) {
  static uint64_t count;
  if (!s->capture && s->queued - s->finished >= QUEUE_DEPTH) {
    s->context->blocked++;
    while (s->queued - s->finished >= QUEUE_DEPTH && !sim.fault) pthread_cond_wait(&sim.changed, &sim.lock);
    s->context->blocked--;
  }
  op *o = malloc(sizeof *o);
  *o = work;
  o->number = ++count;
  if (s->capture) return sim_capture_add(s, o);
  *(s->head ? &s->tail->next : &s->head) = o;
  s->tail = o;
  s->queued++;
  if (o->kind == OP_HOST && host_functions++ == 0) pthread_cond_signal(&host_function_queued);
  pthread_cond_broadcast(&sim.changed);
  return CUDA_SUCCESS;
}

CUresult sim_drain(CUstream s) {
  if (s->capture) return sim_capture_ruin(s);
  s->waiters++;
  for (uint64_t target = s->queued; s->finished < target && !sim.fault;) pthread_cond_wait(&sim.changed, &sim.lock);
  s->waiters--;
  return sim.fault;
}

/* Waits for what all the context's streams have queued so far. */
CUresult sim_drain_context(CUcontext context) {
  uint64_t last = 0;
  for (CUstream s = sim.streams; s; s = s->next)
    if (s->head && s->tail->number > last) last = s->tail->number;
  for (CUstream s = sim.streams; s && !sim.fault;) {
    if (s->context == context && s->head && s->head->number <= last) {
      pthread_cond_wait(&sim.changed, &sim.lock);
      s = sim.streams; /* The list may have changed. */
    } else {
      s = s->next;
    }
  }
  return sim.fault;
}

static bool uses(const op *o, const char *start, size_t size) {
  for (; o; o = o->next) {
    bool found = (size_t)(o->dst - start) < size || (size_t)(o->src - start) < size;
    for (size_t i = 0; o->kind == OP_KERNEL && i < o->function->count; i++) found |= o->args[i] - (uintptr_t)start < size;
    if (found || (o->kind == OP_GRAPH && uses(o->graph->head, start, size))) return true;
  }
  return false;
}

bool sim_queued_use(const char *start, size_t size) {
  for (CUstream s = sim.streams; s; s = s->next)
    if (uses(s->head, start, size)) return true;
  return false;
}

/* A module keeps the thread's index and its shared memory in globals. */
static bool run_kernel(op *o, void **args) {
  static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
  if (o->function->waits) return o->function->run(o->geometry, args) != 0;
  pthread_mutex_lock(&turn);
  bool trapped = o->function->run(o->geometry, args) != 0;
  pthread_mutex_unlock(&turn);
  return trapped;
}

/* Runs without the lock. Returns whether a kernel trapped. */
static bool run(op *o) {
  void *args[MAX_PARAMS];
  switch (o->kind) {
    case OP_COPY: memcpy(o->dst, o->src, o->size); break;
    case OP_FILL:
      /* Each copy doubles what is filled. */
      if (o->size) memcpy(o->dst, &o->value, o->width);
      for (size_t done = o->width; done < o->size; done *= 2) memcpy(o->dst + done, o->dst, done < o->size - done ? done : o->size - done);
      break;
    case OP_KERNEL:
      for (size_t i = 0; i < o->function->count; i++) args[i] = o->copied >> i & 1 ? (void *)o->args[i] : &o->args[i];
      return run_kernel(o, args);
    case OP_WRITE_VALUE: __atomic_store_n(o->word, o->value, __ATOMIC_RELEASE); break;
    case OP_HOST: o->host(o->dst); break;
    case OP_GRAPH:
      for (op *node = o->graph->head; node; node = node->next)
        if (run(node)) return true;
      break;
    default: break;
  }
  return false;
}

void sim_free_op(op *o) {
  for (int i = 0; i < MAX_PARAMS; i++)
    if (o->copied >> i & 1) free((void *)o->args[i]);
  free(o);
}

static void finish(CUstream s, op *o) {
  if (o->kind == OP_RECORD) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    o->record->ms = (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
    o->record->done = true;
    if (o->word) __atomic_store_n(o->word, o->value, __ATOMIC_RELEASE);
  }
  sim_drop_record(o->record);
  if (o->graph) sim_drop_graph(o->graph);
  s->head = o->next;
  s->finished++;
  host_functions -= o->kind == OP_HOST;
  sim_free_op(o);
  pthread_cond_broadcast(&sim.changed);
}

static bool behind_another_stream(CUstream s) {
  for (CUstream other = sim.streams; other && s->queue; other = other->next)
    if (other->queue == s->queue && other->head && other->head->number < s->head->number) return true;
  return false;
}

/* Picks one of the streams that can go on. *polling is set if one waits on memory. */
static CUstream pick(bool host, bool *polling) {
  CUstream chosen = NULL;
  unsigned ready = 0;
  for (CUstream *link = &sim.streams, s; (s = *link);) {
    op *o = s->head;
    if (!o && s->destroyed && !s->waiters) {
      *link = s->next;
      free(s);
      continue;
    }
    link = &s->next;
    if (!o || s->running || (o->kind == OP_HOST) != host || (o->kind == OP_WAIT && !o->record->done)) continue;
    if (behind_another_stream(s)) continue;
    if (o->kind == OP_WAIT_VALUE && (int32_t)(__atomic_load_n(o->word, __ATOMIC_ACQUIRE) - o->value) < 0)
      *polling = true;
    else if ((unsigned)rand_r(&sim.seed) % ++ready == 0)
      chosen = s;
  }
  return chosen;
}

static void pause_unlocked(unsigned microseconds) {
  pthread_mutex_unlock(&sim.lock);
  usleep(microseconds);
  pthread_mutex_lock(&sim.lock);
}

/* One worker runs device work. The other runs host functions, one at a time. */
static void *worker(void *host) {
  LOCK();
  for (;;) {
    while (host && host_functions == 0) pthread_cond_wait(&host_function_queued, &sim.lock);
    bool polling = false;
    CUstream s = sim.fault ? NULL : pick(host != NULL, &polling);
    if (!s && polling) {
      pause_unlocked(50);
    } else if (!s) {
      pthread_cond_wait(&sim.changed, &sim.lock);
      if (!host && rand_r(&sim.seed) % 4 == 0) pause_unlocked((unsigned)rand_r(&sim.seed) % 200);
    } else {
      op *o = s->head;
      s->running = true;
      pthread_mutex_unlock(&sim.lock);
      bool trapped = run(o);
      pthread_mutex_lock(&sim.lock);
      s->running = false;
      if (trapped) sim.fault = CUDA_ERROR_LAUNCH_FAILED;
      finish(s, o);
    }
  }
  return NULL;
}

void sim_start_workers(void) {
  pthread_t thread;
  pthread_create(&thread, NULL, worker, NULL);
  pthread_create(&thread, NULL, worker, &sim);
}

void sim_count_waiting_kernel(int change) {
  static int waiting, extra_workers;
  pthread_t thread;
  LOCK();
  if ((waiting += change) > extra_workers) extra_workers += pthread_create(&thread, NULL, worker, NULL) == 0;
}

CUresult cuStreamCreateWithPriority(CUstream *stream, unsigned flags, int priority) {
  ENTER_CONTEXT();
  /* Streams that wait for the legacy one are not simulated. */
  REQUIRE(flags == CU_STREAM_NON_BLOCKING && priority <= sim.rules.least_priority && priority >= sim.rules.greatest_priority,
          CUDA_ERROR_INVALID_VALUE);
  *stream = sim_new_stream(sim_current);
  if (sim.rules.assign_queue) sim.rules.assign_queue(*stream, priority);
  sim.handles++;
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) { return cuStreamCreateWithPriority(stream, flags, 0); }

CUresult cuStreamDestroy(CUstream s) {
  ENTER_STREAM(s);
  REQUIRE(s != s->context->legacy && !s->capture, CUDA_ERROR_INVALID_HANDLE);
  if (sim.rules.destroy_waits) TRY(sim_drain(s));
  for (CUevent e = sim.events; e; e = e->next)
    if (e->stream == s) e->stream = NULL, e->stream_destroyed = true;
  s->destroyed = true;
  sim.handles--;
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  ENTER();
  for (CUstream s = sim.streams; s; s = s->next)
    if (s == stream && !s->destroyed) return *context = s->context, CUDA_SUCCESS;
  return CUDA_ERROR_INVALID_HANDLE;
}

CUresult cuStreamQuery(CUstream s) {
  ENTER_STREAM(s);
  if (s->capture) return sim_capture_ruin(s);
  return s->head ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream s) {
  ENTER_STREAM(s);
  return sim_drain(s);
}

CUresult cuLaunchHostFunc(CUstream s, CUhostFn fn, void *arg) {
  ENTER_STREAM(s);
  return sim_enqueue(s, (op){.kind = OP_HOST, .host = fn, .dst = arg});
}

CUresult cuStreamWaitValue32(CUstream s, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  ENTER_STREAM(s);
  REQUIRE(flags == CU_STREAM_WAIT_VALUE_GEQ && !s->capture, CUDA_ERROR_NOT_SUPPORTED);
  return sim_enqueue(s, (op){.kind = OP_WAIT_VALUE, .word = (uint32_t *)address, .value = value});
}

CUresult cuStreamWriteValue32(CUstream s, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  ENTER_STREAM(s);
  REQUIRE(flags == CU_STREAM_WRITE_VALUE_DEFAULT && !s->capture, CUDA_ERROR_NOT_SUPPORTED);
  return sim_enqueue(s, (op){.kind = OP_WRITE_VALUE, .word = (uint32_t *)address, .value = value});
}

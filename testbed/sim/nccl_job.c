/* The kernel of the simulator's NCCL. Like the real one it waits for its peers until it is aborted,
 * also after an error, and then ends as if all were well. So do those of its peers, as over NVLink. */
#include "nccl_job.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

size_t sim_nccl_width(ncclDataType_t type) {
  static const size_t widths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};
  return type <= ncclBfloat16 ? widths[type] : 0;
}

static float from_bfloat(uint16_t narrow) {
  union { uint32_t bits; float value; } wide = {(uint32_t)narrow << 16};
  return wide.value;
}

static uint16_t to_bfloat(float value) {
  union { float value; uint32_t bits; } wide = {value};
  return (uint16_t)((wide.bits + 0x7FFF + (wide.bits >> 16 & 1)) >> 16);
}

#define REDUCE(stored, computed, load, store)                                                                    \
  for (size_t i = 0; i < j->count; i++) {                                                                        \
    computed all = load(((const stored *)parts)[i]);                                                             \
    for (int rank = 1; rank < j->comm->size; rank++) {                                                           \
      computed x = load(((const stored *)parts)[rank * j->count + i]);                                           \
      all = j->op == ncclProd ? all * x : j->op == ncclMax ? MAX(all, x) : j->op == ncclMin ? MIN(all, x) : all + x; \
    }                                                                                                            \
    ((stored *)j->out)[i] = store(j->op == ncclAvg ? all / (computed)j->comm->size : all);                       \
  }                                                                                                              \
  break

static void reduce(const job *j, const char *parts) {
  switch (j->type) {
    case ncclInt8: REDUCE(int8_t, int, , );
    case ncclUint8: REDUCE(uint8_t, unsigned, , );
    case ncclInt32: REDUCE(int32_t, int64_t, , );
    case ncclUint32: REDUCE(uint32_t, uint64_t, , );
    case ncclInt64: REDUCE(int64_t, int64_t, , );
    case ncclUint64: REDUCE(uint64_t, uint64_t, , );
    case ncclFloat16: REDUCE(_Float16, float, , );
    case ncclFloat32: REDUCE(float, float, , );
    case ncclFloat64: REDUCE(double, double, , );
    default: REDUCE(uint16_t, float, from_bfloat, to_bfloat);
  }
}

/* Moves one chunk, if it can. */
static bool advance(ncclComm_t comm, transfer *t, char *data) {
  world *w = comm->world;
  mailbox *box = t->sends ? &w->mail[comm->rank][t->peer] : &w->mail[t->peer][comm->rank];
  bool aborted = w->aborted[t->peer], dead = kill(w->pids[t->peer], 0) != 0;
  if (t->sends == (box->filled > 0)) {
    if (aborted) t->done = t->size;
    if (dead) comm->error = ncclRemoteError;
    return false;
  }
  size_t size = MIN(t->size - t->done, CHUNK);
  if (t->sends) {
    memcpy(box->data, data + t->done, size);
    box->total = t->size;
  } else if (box->total == t->size) {
    memcpy(data + t->done, box->data, size);
  } else {
    comm->error = ncclInvalidUsage;
    return false;
  }
  t->done += size;
  box->filled = t->sends ? size : 0;
  return true;
}

static bool stopped(ncclComm_t comm) { return comm->world->aborted[comm->rank] || __atomic_load_n(&sim.fault, __ATOMIC_RELAXED); }

/* Returns whether all has been sent and received. Transfers the same way with one peer keep their order. */
static bool transfer_all(job *j, char *parts) {
  for (int i = 0; i < j->length; i++) j->transfers[i].done = 0;
  while (!stopped(j->comm)) {
    unsigned unfinished = 0;
    bool moved = false;
    for (transfer *t = j->transfers; t < j->transfers + j->length; t++) {
      unsigned link = t->sends ? LINK_SEND(t->peer) : LINK_RECEIVE(t->peer);
      if (t->done == t->size || unfinished & link) continue;
      unfinished |= link;
      moved |= advance(j->comm, t, parts && !t->sends ? parts + t->peer * t->size : t->data);
    }
    if (!unfinished) return true;
    if (!moved) usleep(100);
  }
  return false;
}

static int run(const unsigned geometry[6], void **args) {
  job *j = *(job **)args[0];
  ncclComm_t comm = j->comm;
  sim_count_waiting_kernel(1);
  while ((!j->captured && comm->served != j->ticket) || atomic_exchange(&comm->busy, true)) usleep(100);
  char *parts = j->out ? malloc(comm->size * j->count * sim_nccl_width(j->type)) : NULL;
  if (transfer_all(j, parts) && parts) reduce(j, parts);
  free(parts);
  comm->busy = false;
  if (!j->captured) free(j), comm->served++;
  sim_count_waiting_kernel(-1);
  return (void)geometry, 0;
}

struct CUfunc_st sim_nccl_kernel = {.run = run, .count = 1, .sizes = {sizeof(job *)}, .max_threads = 1, .waits = true};

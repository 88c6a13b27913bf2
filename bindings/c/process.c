/* The C half of process.go. A child of fork has none of Go's threads, so a call into Go may
 * wait for ever there. All that such a child can run into stays in C. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdbool.h>
#include <unistd.h>

#include "support.h"

typedef struct descriptor {
  struct descriptor *next;
  int fd;
} descriptor;

/* The lock guards the list, and is held across a fork. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static descriptor *closed_on_fork;
static bool forked;

static void before_fork(void) { pthread_mutex_lock(&lock); }
static void in_parent(void) { pthread_mutex_unlock(&lock); }

static void in_child(void) {
  forked = true;
  for (descriptor *d = closed_on_fork; d; d = d->next) close(d->fd);
  closed_on_fork = NULL;
  pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(before_fork, in_parent, in_child); }

void support_close_on_fork(int fd, int32_t set) {
  pthread_mutex_lock(&lock);
  descriptor **link = &closed_on_fork;
  while (*link && (*link)->fd != fd) link = &(*link)->next;
  descriptor *found = *link;
  if (found && !set) {
    *link = found->next;
    free(found);
  } else if (!found && set && (*link = calloc(1, sizeof **link))) {
    (*link)->fd = fd;
  }
  pthread_mutex_unlock(&lock);
}

typedef void (*deleter)(void *managed);

/* Returns the deleter field of a DLManagedTensorVersioned, or with legacy of a DLManagedTensor. */
static deleter *deleter_of(void *managed, int32_t legacy) {
  enum { VERSIONED_DELETER = 2, LEGACY_DELETER = 7 }; /* In words. */
  return (deleter *)managed + (legacy ? LEGACY_DELETER : VERSIONED_DELETER);
}

/* The deleter that a guard replaces. Go gives every exported tensor the same one. */
static _Atomic deleter go_deleter;

static void guarded_deleter(void *managed) {
  if (!forked) support_release(managed, 0);
}

static void guarded_legacy_deleter(void *managed) {
  if (!forked) support_release(managed, 1);
}

static deleter guarded(int32_t legacy) { return legacy ? guarded_legacy_deleter : guarded_deleter; }

void support_guard_deleter(void *managed, int32_t legacy) {
  go_deleter = *deleter_of(managed, legacy);
  *deleter_of(managed, legacy) = guarded(legacy);
}

void support_unguard_deleter(void *managed, int32_t legacy) {
  if (managed && *deleter_of(managed, legacy) == guarded(legacy)) *deleter_of(managed, legacy) = go_deleter;
}

/* setenv gives a changed entry a new address, so the addresses are enough. */
uint64_t support_environment_stamp(void) {
  uint64_t stamp = 1;
  for (char **entry = environ; entry && *entry; entry++) stamp = (stamp ^ (uintptr_t)*entry) * 0x100000001b3;
  return stamp;
}

uintptr_t support_environment_entry(size_t index) { return environ ? (uintptr_t)environ[index] : 0; }

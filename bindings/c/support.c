#include "support.h"

#include <pthread.h>
#include <stdio.h>

static pthread_key_t last_error;

__attribute__((constructor)) static void make_key(void) { pthread_key_create(&last_error, free); }

void support_set_error(char *text) {
  free(pthread_getspecific(last_error));
  pthread_setspecific(last_error, text);
}

const char *backplane_error(void) {
  const char *text = pthread_getspecific(last_error);
  return text ? text : "";
}

int32_t support_produce(backplane_producer producer, void *context, const backplane_request *request, void **managed, int32_t *legacy) {
  return producer(context, request, managed, legacy);
}

int32_t support_prepare(backplane_preparer prepare, void *context, backplane_handle device, char *cause, int64_t room) {
  return prepare(context, device, cause, room);
}

static _Atomic backplane_interrupt_check interrupt_check;
static _Thread_local char caller[512];

void backplane_set_interrupt_check(backplane_interrupt_check check) { interrupt_check = check; }

int32_t support_has_interrupt_check(void) { return interrupt_check != NULL; }

int32_t support_interrupted(void) {
  backplane_interrupt_check check = interrupt_check;
  return check && check();
}

void backplane_set_caller(const char *site) { snprintf(caller, sizeof caller, "%s", site ? site : ""); }

const char *support_caller(void) { return caller; }

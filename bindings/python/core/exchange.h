/* What the files that handle DLPack's structs share. */
#pragma once
#include "core.h"
#include "dl.h"

/* Returns a capsule that owns the struct. If that fails, the struct is released. */
PyObject *capsule_of(void *managed, bool legacy);
/* Takes the struct out of a capsule. It returns NULL with an exception set if there is none. */
void *consume_capsule(PyObject *capsule, bool *legacy);
/* Returns a struct for tensor, whose deleter gives back inner and owner. Either may be NULL. It takes over inner. */
dl_managed *new_loan(const dl_tensor *tensor, uint64_t flags, dl_managed *inner, PyObject *owner);
/* Returns the table of version 1 in such a capsule, or NULL. It sets no exception. */
const dl_table *table_in(PyObject *capsule);
PyObject *tuple_of(const int64_t *values, int count);

static inline void release(dl_managed *managed) {
  if (managed->deleter) managed->deleter(managed);
}

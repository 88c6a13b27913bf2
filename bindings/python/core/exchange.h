/* What the files that handle DLPack's structs share. */
#pragma once
#include "core.h"
#include "dl.h"

/* The fields of _device.Lending. */
enum { LENDING_PLACE, LENDING_TABLES, LENDING_STREAMS };

/* Returns a capsule that owns the struct. If that fails, the struct is released. */
PyObject *capsule_of(void *managed, bool legacy);
/* Takes the struct out of a capsule. It returns NULL with an exception set if there is none. */
void *consume_capsule(PyObject *capsule, bool *legacy);
/* Returns a struct for tensor, whose deleter gives back inner and owner. Either may be NULL. It takes over inner. */
dl_managed *new_loan(const dl_tensor *tensor, uint64_t flags, dl_managed *inner, PyObject *owner);
/* Returns the table of version 1 in such a capsule, or NULL. It sets no exception. */
const dl_table *table_in(PyObject *capsule);
/* Returns the struct of x through its library's table, or NULL with no exception set if that is left to __dlpack__. */
dl_managed *take_struct(const dl_table *table, PyObject *x);
/* Returns the library's current stream, borrowed from lending, or NULL with no exception set if that does not have it. */
PyObject *framework_stream(const dl_table *table, dl_device place, PyObject *lending);
PyObject *tuple_of(const int64_t *values, int count);

static inline void release(dl_managed *managed) {
  if (managed->deleter) managed->deleter(managed);
}

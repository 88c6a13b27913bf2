/* Structs over other libraries' memory. Backplane releases one on a thread of its own, where taking the GIL
 * would stall the program. So its deleter only lists it, and a thread that has the GIL gives it back. */
#include "exchange.h"

#include <stdatomic.h>

typedef struct loan {
  dl_managed managed;
  struct loan *next;
  dl_managed *inner;
  PyObject *owner;
  int64_t dims[];
} loan;

static loan *_Atomic ended;
/* It is set once the interpreter may be ending. */
static atomic_bool closing;

void settle_loans(void) {
  if (!atomic_load_explicit(&ended, memory_order_relaxed)) return;
  for (loan *l = atomic_exchange(&ended, NULL), *next; l; l = next) {
    next = l->next;
    if (l->inner) release(l->inner);
    Py_XDECREF(l->owner);
    free(l);
  }
}

static int settle_now(void *unused) {
  settle_loans();
  return 0;
}

static void end_loan(dl_managed *managed) {
  loan *l = (loan *)managed, *others = ended;
  do l->next = others;
  while (!atomic_compare_exchange_weak(&ended, &others, l));
  if (!others && !closing) Py_AddPendingCall(settle_now, NULL); /* The program may make no more calls. */
}

FUNCTION(end_loans) {
  closing = true;
  Py_RETURN_NONE;
}

dl_managed *new_loan(const dl_tensor *tensor, uint64_t flags, dl_managed *inner, PyObject *owner) {
  size_t ndim = inner ? 0 : (size_t)tensor->ndim; /* An inner struct keeps its own shape. */
  loan *l = malloc(sizeof *l + 2 * ndim * sizeof *l->dims);
  if (!l) {
    if (inner) release(inner);
    PyErr_NoMemory();
    return NULL;
  }
  *l = (loan){{DL_MAJOR, DL_MINOR, NULL, end_loan, flags, *tensor}, NULL, inner, Py_XNewRef(owner)};
  if (ndim) l->managed.tensor.shape = memcpy(l->dims, tensor->shape, ndim * sizeof *l->dims);
  if (ndim && tensor->strides) l->managed.tensor.strides = memcpy(l->dims + ndim, tensor->strides, ndim * sizeof *l->dims);
  return &l->managed;
}

FUNCTION(take) {
  TAKES(2);
  const dl_table *table = table_in(args[0]);
  dl_managed *inner = table ? take_struct(table, args[1]) : NULL;
  if (!inner) Py_RETURN_NONE;
  void *stream = NULL;
  dl_device where = inner->tensor.device;
  if (where.type != DL_CPU && table->current_stream(where.type, where.id, &stream) != 0) {
    PyErr_Clear();
    release(inner);
    Py_RETURN_NONE;
  }
  dl_managed *outer = new_loan(&inner->tensor, inner->flags, inner, NULL);
  return outer ? Py_BuildValue("NN", capsule_of(outer, false), PyLong_FromVoidPtr(stream)) : NULL;
}

FUNCTION(lend) {
  TAKES(4);
  int64_t facts[6], shape[MAX_DIMS], strides[MAX_DIMS];
  int ndim = read_sizes(args[2], shape, MAX_DIMS);
  bool dense = args[3] == Py_None;
  if (read_sizes(args[1], facts, 6) != 6 || ndim < 0 || (!dense && read_sizes(args[3], strides, MAX_DIMS) != ndim))
    return PyErr_Format(dlpack_error, "no tensor has the shape %R and the strides %R", args[2], args[3]);
  dl_tensor tensor = {(void *)facts[0], {(int32_t)facts[1], (int32_t)facts[2]}, ndim, {(uint8_t)facts[3], (uint8_t)facts[4], 1}};
  if (ndim) tensor.shape = shape, tensor.strides = dense ? NULL : strides;
  dl_managed *managed = new_loan(&tensor, facts[5] ? DL_READ_ONLY : 0, NULL, args[0]);
  return managed ? capsule_of(managed, false) : NULL;
}

/* backplane._core: the calls that are made too often for ctypes, on Python's stable ABI.
 *
 * It takes only the usual forms of its arguments. For any other it says so, and the package then converts or
 * refuses them, so that each check and message is written once. _core.pyi describes the functions. */
#pragma once
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "backplane.h"

/* libbackplane.so is opened at first use, so that a process which has only imported the package can fork. */
#define API(X)                                                                                                              \
  X(close) X(device_of) X(stream_wait) X(tensor_new) X(tensor_describe) X(tensor_export) X(tensor_adopt) X(launch_with) \
  X(device_check) X(set_interrupt_check)
#define SLOT(name) __typeof__(backplane_##name) *name;
extern struct api { API(SLOT) } api;

typedef struct {
  PyObject_HEAD
  backplane_handle handle;
  /* It is set if closing the handle waits for nothing, and so is not worth releasing the GIL for. */
  bool closes_at_once;
} Handle;

extern PyTypeObject *handle_type;
extern PyObject *dlpack_error;

static inline backplane_handle handle_of(PyObject *owner) { return ((Handle *)owner)->handle; }
/* Returns an instance of type, a subclass of Handle, that owns handle. */
PyObject *own(PyObject *type, backplane_handle handle);

/* Each returns false with an exception set if it fails. */
bool before_call(void);
bool after_call(int32_t code);

/* Makes a call without the GIL, and reports whether it has succeeded. */
#define WITHOUT_GIL(call, raises)                        \
  ({                                                     \
    bool good_ = before_call();                          \
    if (good_) {                                         \
      PyThreadState *state_ = PyEval_SaveThread();       \
      int32_t code_ = api.call;                          \
      PyEval_RestoreThread(state_);                      \
      good_ = after_call((raises) ? code_ : 0) && !code_; \
    }                                                    \
    good_;                                               \
  })
#define CALL(call) WITHOUT_GIL(call, true)
/* This is for a caller that leaves a failure to be met again. It sets an exception only for another cause, such as Ctrl-C. */
#define TRY(call) WITHOUT_GIL(call, false)

/* What a step gives. UNUSUAL leaves the call to the package. */
typedef enum { FAILED = -1, UNUSUAL, GOOD } outcome;

/* geometry has the grid, the block, the shared bytes, the cluster, cooperative and dependent. */
outcome try_launch(PyObject *kernel, PyObject *codes, PyObject *const *values, Py_ssize_t count, PyObject *stream, PyObject *lending,
                   PyObject *const *geometry);

enum { MAX_DIMS = 64 };

/* Reads an int, or a tuple or list of at most room ints. It returns their count, or -1 for anything else. */
int read_sizes(PyObject *sizes, int64_t *out, int room);

/* Gives back what Backplane has finished with. */
void settle_loans(void);

#define FUNCTION(name) PyObject *name(PyObject *module, PyObject *const *args, Py_ssize_t count)
#define TAKES(n) \
  if (count != (n)) return PyErr_Format(PyExc_TypeError, "%s takes %d arguments", __func__, n)

FUNCTION(empty);
FUNCTION(describe);
FUNCTION(export);
FUNCTION(adopt);
FUNCTION(consume);
FUNCTION(peek);
FUNCTION(take);
FUNCTION(lend);
FUNCTION(end_loans);
FUNCTION(exchange_table);
FUNCTION(launch);
FUNCTION(shorten);

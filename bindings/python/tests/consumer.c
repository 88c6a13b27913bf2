/* A library that knows only DLPack's header. It also holds the native core's structs to that. */
#include <Python.h>
#include <dlpack/dlpack.h>
#include "dl.h"

#define SAME(ours, field, theirs, name) _Static_assert(offsetof(ours, field) == offsetof(theirs, name) && sizeof(ours) == sizeof(theirs), #field);
SAME(dl_tensor, device.id, DLTensor, device.device_id)
SAME(dl_tensor, ndim, DLTensor, ndim)
SAME(dl_tensor, dtype.lanes, DLTensor, dtype.lanes)
SAME(dl_tensor, strides, DLTensor, strides)
SAME(dl_tensor, byte_offset, DLTensor, byte_offset)
SAME(dl_legacy, deleter, DLManagedTensor, deleter)
SAME(dl_managed, deleter, DLManagedTensorVersioned, deleter)
SAME(dl_managed, flags, DLManagedTensorVersioned, flags)
SAME(dl_managed, tensor, DLManagedTensorVersioned, dl_tensor)
SAME(dl_table, current_stream, DLPackExchangeAPI, current_work_stream)
_Static_assert((int)DL_COMPLEX == kDLComplex && DL_READ_ONLY == DLPACK_FLAG_BITMASK_READ_ONLY && DL_MINOR == DLPACK_MINOR_VERSION, "");

static void set_error(void *text, const char *kind, const char *message) { snprintf(text, 200, "%s: %s", kind, message); }

/* Returns twice x, of length elements, as a library that knows only the table would. */
PyObject *twice(PyObject *x, int64_t length) {
  PyObject *capsule = PyObject_GetAttrString((PyObject *)Py_TYPE(x), "__dlpack_c_exchange_api__");
  const DLPackExchangeAPI *api = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  DLManagedTensorVersioned *in, *out;
  void *stream = &stream, *result;
  char text[200];
  if (api->managed_tensor_from_py_object_no_sync(x, &in) || api->current_work_stream(kDLCPU, 0, &stream)) return NULL;
  DLTensor like = in->dl_tensor;
  like.shape = &length;
  PyThreadState *state = PyEval_SaveThread();
  int failed = api->managed_tensor_allocator(&like, &out, text, set_error);
  PyEval_RestoreThread(state);
  for (int i = 0; !failed && !stream && i < length; i++) ((int *)out->dl_tensor.data)[i] = 2 * ((int *)in->dl_tensor.data)[i];
  in->deleter(in);
  if (failed) return PyErr_Format(PyExc_RuntimeError, "%s", text);
  return api->managed_tensor_to_py_object_no_sync(out, &result) ? NULL : result;
}

/* DLPack's C exchange API: finding another library's table, and Tensor's own, whose entries call the package. */
#include "exchange.h"

static const char capsule_name[] = "dlpack_exchange_api";

const dl_table *table_in(PyObject *capsule) {
  const dl_table *table = PyCapsule_IsValid(capsule, capsule_name) ? PyCapsule_GetPointer(capsule, capsule_name) : NULL;
  while (table && table->major != DL_MAJOR) table = table->previous;
  return table;
}

dl_managed *take_struct(const dl_table *table, PyObject *x) {
  dl_managed *managed;
  if (table->from_object(x, &managed) != 0) return PyErr_Clear(), NULL;
  /* PyTorch's table drops the conjugation of a complex view, which its __dlpack__ refuses. */
  return managed->tensor.dtype.code == DL_COMPLEX ? release(managed), NULL : managed;
}

PyObject *framework_stream(const dl_table *table, dl_device place, PyObject *lending) {
  void *native;
  PyObject *key = table->current_stream(place.type, place.id, &native) == 0 ? PyLong_FromVoidPtr(native) : NULL;
  if (!key) return PyErr_Clear(), NULL;
  PyObject *stream = PyDict_GetItem(PyTuple_GetItem(lending, LENDING_STREAMS), key);
  Py_DECREF(key);
  return stream;
}

static PyObject *on_allocate, *on_export, *on_adopt, *on_stream;

/* Takes over capsule, which is NULL after an exception. */
static int unwrap(PyObject *capsule, dl_managed **out) {
  bool legacy;
  *out = capsule ? consume_capsule(capsule, &legacy) : NULL;
  Py_XDECREF(capsule);
  return *out ? 0 : -1;
}

/* Unlike the others, it may be called without the GIL, and reports through set_error. */
static int allocate(dl_tensor *like, dl_managed **out, void *context, dl_set_error set_error) {
  PyGILState_STATE state = PyGILState_Ensure();
  dl_dtype t = like->dtype;
  int status = unwrap(PyObject_CallFunction(on_allocate, "N(iii)(ii)", tuple_of(like->shape, like->ndim), t.code, t.bits, t.lanes,
                                            like->device.type, like->device.id), out);
  if (status != 0) {
    PyObject *type, *value, *traceback;
    const char *kind = PyErr_ExceptionMatches(PyExc_MemoryError) ? "MemoryError" : "RuntimeError";
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *text = PyObject_Str(value);
    const char *message = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    PyErr_Clear();
    set_error(context, kind, message ? message : "the allocation failed");
    Py_XDECREF(text), Py_XDECREF(type), Py_XDECREF(value), Py_XDECREF(traceback);
  }
  PyGILState_Release(state);
  return status;
}

static int from_object(void *object, dl_managed **out) { return unwrap(PyObject_CallFunctionObjArgs(on_export, object, NULL), out); }

static int to_object(dl_managed *managed, void **out) {
  *out = PyObject_CallFunction(on_adopt, "N", capsule_of(managed, false));
  return *out ? 0 : -1;
}

static int current_stream(int32_t type, int32_t id, void **out) {
  PyGILState_STATE state = PyGILState_Ensure();
  PyObject *native = PyObject_CallFunction(on_stream, "((ii))", type, id);
  *out = native ? PyLong_AsVoidPtr(native) : NULL;
  Py_XDECREF(native);
  PyGILState_Release(state);
  return native ? 0 : -1;
}

FUNCTION(exchange_table) {
  TAKES(4);
  static dl_table table = {DL_MAJOR, DL_MINOR, NULL, allocate, from_object, to_object, NULL, current_stream};
  on_allocate = Py_NewRef(args[0]), on_export = Py_NewRef(args[1]), on_adopt = Py_NewRef(args[2]), on_stream = Py_NewRef(args[3]);
  return PyCapsule_New(&table, capsule_name, NULL);
}

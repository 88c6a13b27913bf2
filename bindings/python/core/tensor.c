/* Making and describing tensors, and passing them through DLPack's capsules. */
#include "exchange.h"

int read_sizes(PyObject *sizes, int64_t *out, int room) {
  if (PyLong_CheckExact(sizes) && room > 0) { /* On the stable ABI, each of the checks below is a call. */
    int overflow;
    *out = PyLong_AsLongLongAndOverflow(sizes, &overflow);
    return overflow ? -1 : 1;
  }
  bool tuple = PyTuple_Check(sizes), list = PyList_Check(sizes);
  Py_ssize_t count = tuple ? PyTuple_Size(sizes) : list ? PyList_Size(sizes) : 1;
  if (count > room) return -1;
  for (Py_ssize_t i = 0; i < count; i++) {
    PyObject *size = tuple ? PyTuple_GetItem(sizes, i) : list ? PyList_GetItem(sizes, i) : sizes;
    int overflow;
    if (!PyLong_Check(size)) return -1;
    out[i] = PyLong_AsLongLongAndOverflow(size, &overflow);
    if (overflow) return -1;
  }
  return (int)count;
}

PyObject *tuple_of(const int64_t *values, int count) {
  PyObject *tuple = PyTuple_New(count);
  for (int i = 0; tuple && i < count; i++) {
    PyObject *value = PyLong_FromLongLong(values[i]);
    if (!value || PyTuple_SetItem(tuple, i, value) < 0) Py_CLEAR(tuple);
  }
  return tuple;
}

FUNCTION(empty) {
  TAKES(4);
  int64_t shape[MAX_DIMS];
  int ndim = read_sizes(args[2], shape, MAX_DIMS);
  if (ndim < 0) Py_RETURN_NONE;
  const char *dtype = PyUnicode_AsUTF8AndSize(args[3], NULL);
  backplane_handle tensor;
  PyObject *owner = dtype && CALL(tensor_new(handle_of(args[1]), dtype, shape, ndim, &tensor)) ? own(args[0], tensor) : NULL;
  if (owner) ((Handle *)owner)->closes_at_once = true;
  return owner;
}

FUNCTION(describe) {
  TAKES(1);
  backplane_tensor_info info;
  backplane_handle tensor = handle_of(args[0]), device;
  if (!CALL(tensor_describe(tensor, &info)) || !CALL(device_of(tensor, &device))) return NULL;
  return Py_BuildValue("NNsLNN(ii)K", tuple_of(info.shape, info.ndim), tuple_of(info.strides, info.ndim), info.dtype, (long long)info.size,
                       PyBool_FromLong(info.readonly), PyBool_FromLong(info.copied), info.device_type, info.device_id,
                       (unsigned long long)device);
}

/* By whether the struct is the legacy one. */
static const char *const fresh[] = {"dltensor_versioned", "dltensor"}, *const used[] = {"used_dltensor_versioned", "used_dltensor"};

static void release_either(void *managed, bool legacy) {
  dl_legacy *old = managed;
  if (!legacy)
    release(managed);
  else if (old->deleter)
    old->deleter(old);
}

static void *struct_in(PyObject *capsule, bool *legacy) {
  for (int i = 0; i < 2; i++) {
    *legacy = i;
    if (PyCapsule_IsValid(capsule, fresh[i])) return PyCapsule_GetPointer(capsule, fresh[i]);
  }
  return NULL;
}

static void destroy_capsule(PyObject *capsule) {
  bool legacy;
  void *managed = struct_in(capsule, &legacy);
  if (managed) release_either(managed, legacy);
}

PyObject *capsule_of(void *managed, bool legacy) {
  PyObject *capsule = PyCapsule_New(managed, fresh[legacy], destroy_capsule);
  if (!capsule) release_either(managed, legacy);
  return capsule;
}

void *consume_capsule(PyObject *capsule, bool *legacy) {
  void *managed = struct_in(capsule, legacy);
  if (managed)
    PyCapsule_SetName(capsule, used[*legacy]);
  else if (PyCapsule_IsValid(capsule, used[0]) || PyCapsule_IsValid(capsule, used[1]))
    PyErr_SetString(dlpack_error, "the capsule was already consumed");
  else
    PyErr_Format(dlpack_error, "%R is not a DLPack capsule", capsule);
  return managed;
}

FUNCTION(consume) {
  TAKES(1);
  bool legacy;
  void *managed = consume_capsule(args[0], &legacy);
  return managed ? Py_BuildValue("Ni", PyLong_FromVoidPtr(managed), legacy) : NULL;
}

FUNCTION(peek) {
  TAKES(1);
  bool legacy;
  dl_managed *managed = struct_in(args[0], &legacy);
  if (!managed || (!legacy && managed->major != DL_MAJOR)) Py_RETURN_NONE;
  const dl_tensor *t = legacy ? &((dl_legacy *)managed)->tensor : &managed->tensor;
  return Py_BuildValue("(ii)Ki", t->device.type, t->device.id, (unsigned long long)((uintptr_t)t->data + t->byte_offset),
                       (t->dtype.bits * t->dtype.lanes + 7) / 8);
}

FUNCTION(export) {
  TAKES(5);
  int64_t stream = -1, device[2] = {0};
  if (args[1] != Py_None && (!PyLong_Check(args[1]) || read_sizes(args[1], &stream, 1) < 0)) Py_RETURN_NONE;
  if (args[4] != Py_None && (read_sizes(args[4], device, 2) != 2 || (device[0] | device[1]) >> 31)) Py_RETURN_NONE;
  backplane_request request = {stream, args[1] == Py_None, args[2] == Py_True, (int32_t)PyLong_AsLong(args[3]), (int32_t)device[0], (int32_t)device[1]};
  void *managed;
  return CALL(tensor_export(handle_of(args[0]), &request, &managed)) ? capsule_of(managed, request.legacy) : NULL;
}

FUNCTION(adopt) {
  TAKES(5);
  backplane_handle stream = handle_of(args[1]), tensor;
  if (args[4] != Py_None && !CALL(stream_wait(stream, handle_of(args[4])))) return NULL;
  bool legacy;
  int32_t copy = (int32_t)PyLong_AsLong(args[3]);
  void *managed = consume_capsule(args[2], &legacy);
  return managed && CALL(tensor_adopt(0, 0, stream, managed, legacy, copy, &tensor)) ? own(args[0], tensor) : NULL;
}

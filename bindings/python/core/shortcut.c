/* Builtins that stand in for the package's busiest functions, since a frame of Python costs a tenth of a launch.
 *
 * Each takes the usual call by itself, and passes any other to the function that it stands for. A call that fails is
 * passed on too if it can be made again, so that the package words the error. */
#include "exchange.h"

/* The interned names. A launch's keywords come first, in the order of try_launch, and then those of empty. */
#define NAMES(X)                                                                                                         \
  X(grid) X(block) X(shared_bytes) X(cluster) X(cooperative) X(dependent) X(stream) X(shape) X(dtype) X(device) X(streams) \
  X(guards) X(_plan) X(_usual) X(requires_grad)
#define INDEX(name) NAME_##name,
#define TEXT(name) #name,
enum { NAMES(INDEX) NAME_COUNT };
static PyObject *names[NAME_COUNT];

/* Each shortcut has its function, and the tuple of the package's objects that _core.pyi lists for it. */
typedef struct {
  PyMethodDef definition;
  PyObject *function, *facts;
} shortcut;

enum { LAUNCH, EMPTY, FROM_DLPACK, SHORTCUT_COUNT };
static shortcut shortcuts[SHORTCUT_COUNT];

#define FACT(which, index) PyTuple_GetItem(shortcuts[which].facts, index)
#define SHORTCUT(name) static PyObject *name(PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords)

/* self is NULL unless the function is a method. */
static PyObject *pass_on(int which, PyObject *self, PyObject *const *args, Py_ssize_t count, PyObject *keywords) {
  Py_ssize_t first = self != NULL;
  PyObject *positional = PyTuple_New(first + count), *named = PyDict_New(), *result = NULL;
  bool good = positional && named;
  for (Py_ssize_t i = 0; good && i < first + count; i++) PyTuple_SetItem(positional, i, Py_NewRef(i < first ? self : args[i - first]));
  for (Py_ssize_t i = 0; good && keywords && i < PyTuple_Size(keywords); i++)
    good = PyDict_SetItem(named, PyTuple_GetItem(keywords, i), args[count + i]) == 0;
  if (good) result = PyObject_Call(shortcuts[which].function, positional, named);
  Py_XDECREF(positional), Py_XDECREF(named);
  return result;
}

/* Puts the value of the keyword names[first + i] in out[i], and reports false for one outside that range. */
static bool read_keywords(PyObject *const *values, PyObject *keywords, int first, int end, PyObject **out) {
  for (Py_ssize_t i = 0, count = keywords ? PyTuple_Size(keywords) : 0; i < count; i++) {
    int name = first;
    while (name < end && names[name] != PyTuple_GetItem(keywords, i)) name++;
    if (name == end) return false;
    out[name - first] = values[i];
  }
  return true;
}

/* Returns a new reference to the attribute, or NULL with no exception set. */
static PyObject *attribute(PyObject *owner, int name) {
  PyObject *value = PyObject_GetAttr(owner, names[name]);
  if (!value) PyErr_Clear();
  return value;
}

/* Returns a new reference to the stream that a `with` has made current on the device, or NULL. */
static PyObject *guarded_stream(PyObject *thread, PyObject *device_handle) {
  PyObject *streams = attribute(thread, NAME_streams);
  PyObject *stream = streams && PyDict_Size(streams) > 0 ? Py_XNewRef(PyDict_GetItem(streams, device_handle)) : NULL;
  Py_XDECREF(streams);
  return stream;
}

/* The fields of _device.Usual. */
enum { USUAL_DEVICE, USUAL_STREAM, USUAL_LENDING };

SHORTCUT(quick_launch) {
  enum { THREAD, STREAM_TYPE, DEFAULTS };
  PyObject *options[NAME_stream + 1];
  for (int i = 0; i <= NAME_stream; i++) options[i] = PyTuple_GetItem(FACT(LAUNCH, DEFAULTS), i);
  PyObject *plan = read_keywords(args + count, keywords, 0, NAME_stream + 1, options) ? attribute(self, NAME__plan) : NULL;
  if (!plan) return pass_on(LAUNCH, self, args, count, keywords);
  PyObject *usual = PyTuple_GetItem(plan, 1), *asked = options[NAME_stream];
  PyObject *chosen = asked == Py_None ? guarded_stream(FACT(LAUNCH, THREAD), PyTuple_GetItem(usual, USUAL_DEVICE)) : Py_NewRef(asked);
  outcome result = UNUSUAL;
  if (!chosen || PyObject_TypeCheck(chosen, (PyTypeObject *)FACT(LAUNCH, STREAM_TYPE)))
    result = try_launch(self, PyTuple_GetItem(plan, 0), args, count, chosen ? chosen : PyTuple_GetItem(usual, USUAL_STREAM),
                        chosen ? Py_None : PyTuple_GetItem(usual, USUAL_LENDING), options);
  Py_XDECREF(chosen), Py_DECREF(plan);
  return result == UNUSUAL ? pass_on(LAUNCH, self, args, count, keywords) : result == GOOD ? Py_NewRef(Py_None) : NULL;
}

SHORTCUT(quick_empty) {
  enum { THREAD, TENSOR_TYPE, DEVICE_TYPE, DTYPE_NAMES, DEFAULT_DTYPE };
  PyObject *given[3] = {NULL, FACT(EMPTY, DEFAULT_DTYPE), Py_None};
  for (Py_ssize_t i = 0; i < count && i < 3; i++) given[i] = args[i];
  if (count > 3 || !read_keywords(args + count, keywords, NAME_shape + (int)count, NAME_device + 1, given + count) || !given[0])
    return pass_on(EMPTY, NULL, args, count, keywords);
  PyObject *name = PyDict_GetItem(FACT(EMPTY, DTYPE_NAMES), given[1]);
  PyObject *usual = name && PyObject_TypeCheck(given[2], (PyTypeObject *)FACT(EMPTY, DEVICE_TYPE)) ? attribute(given[2], NAME__usual) : NULL;
  if (!usual) return pass_on(EMPTY, NULL, args, count, keywords);
  PyObject *chosen = guarded_stream(FACT(EMPTY, THREAD), PyTuple_GetItem(usual, USUAL_DEVICE));
  PyObject *tensor = empty(NULL, (PyObject *[]){FACT(EMPTY, TENSOR_TYPE), chosen ? chosen : PyTuple_GetItem(usual, USUAL_STREAM), given[0], name}, 4);
  Py_XDECREF(chosen), Py_DECREF(usual);
  if (tensor != Py_None) return tensor;
  Py_DECREF(tensor);
  return pass_on(EMPTY, NULL, args, count, keywords);
}

static bool is_false(PyObject *owner, int name) {
  PyObject *value = attribute(owner, name);
  int truth = value ? PyObject_IsTrue(value) : 0;
  Py_XDECREF(value);
  if (truth < 0) PyErr_Clear();
  return truth == 0;
}

/* Returns a new reference to the Usual of the device that shares tensors at that place, or NULL. */
static PyObject *sharer_of(PyObject *sharers, dl_device place) {
  PyObject *key = tuple_of((int64_t[]){place.type, place.id}, 2), *usual = key ? Py_XNewRef(PyDict_GetItem(sharers, key)) : NULL;
  Py_XDECREF(key);
  PyErr_Clear();
  return usual;
}

/* Takes over inner. It returns NULL with no exception set if the import is not a plain one. */
static PyObject *share(PyObject *type, const dl_table *table, dl_managed *inner, PyObject *usual) {
  PyObject *lending = PyTuple_GetItem(usual, USUAL_LENDING), *theirs = lending == Py_None ? NULL : framework_stream(table, inner->tensor.device, lending);
  backplane_handle stream = handle_of(PyTuple_GetItem(usual, USUAL_STREAM)), tensor;
  if (lending != Py_None && (!theirs || !TRY(stream_wait(stream, handle_of(theirs))))) return release(inner), NULL;
  dl_managed *outer = new_loan(&inner->tensor, inner->flags, inner, NULL);
  return outer && TRY(tensor_adopt(0, 0, stream, outer, false, BACKPLANE_COPY_NEVER, &tensor)) ? own(type, tensor) : NULL;
}

SHORTCUT(quick_from_dlpack) {
  enum { THREAD, TENSOR_TYPE, TABLES, SHARERS };
  PyObject *capsule = count == 1 && !keywords ? PyDict_GetItem(FACT(FROM_DLPACK, TABLES), (PyObject *)Py_TYPE(args[0])) : NULL;
  const dl_table *table = capsule ? table_in(capsule) : NULL;
  dl_managed *inner = table && is_false(FACT(FROM_DLPACK, THREAD), NAME_guards) && is_false(args[0], NAME_requires_grad) ? take_struct(table, args[0]) : NULL;
  PyObject *usual = inner ? sharer_of(FACT(FROM_DLPACK, SHARERS), inner->tensor.device) : NULL, *tensor = NULL;
  if (usual)
    tensor = share(FACT(FROM_DLPACK, TENSOR_TYPE), table, inner, usual);
  else if (inner)
    release(inner);
  Py_XDECREF(usual);
  return tensor || PyErr_Occurred() ? tensor : pass_on(FROM_DLPACK, NULL, args, count, keywords);
}

#define DEFINE(name) {{#name, (PyCFunction)(void (*)(void))quick_##name, METH_FASTCALL | METH_KEYWORDS, NULL}, NULL, NULL}
static shortcut shortcuts[SHORTCUT_COUNT] = {[LAUNCH] = DEFINE(launch), [EMPTY] = DEFINE(empty), [FROM_DLPACK] = DEFINE(from_dlpack)};

FUNCTION(shorten) {
  TAKES(5);
  static const char *const texts[] = {NAMES(TEXT)};
  for (int i = 0; i < NAME_COUNT; i++)
    if (!names[i] && !(names[i] = PyUnicode_InternFromString(texts[i]))) return NULL;
  for (shortcut *s = shortcuts; s < shortcuts + SHORTCUT_COUNT; s++) {
    if (PyUnicode_CompareWithASCIIString(args[0], s->definition.ml_name) != 0) continue;
    if (!(s->definition.ml_doc = PyUnicode_AsUTF8AndSize(Py_NewRef(args[1]), NULL))) return NULL;
    s->function = Py_NewRef(args[2]), s->facts = Py_NewRef(args[3]);
    return PyType_Check(args[4]) ? PyDescr_NewMethod((PyTypeObject *)args[4], &s->definition) : PyCFunction_NewEx(&s->definition, NULL, args[4]);
  }
  return PyErr_Format(PyExc_ValueError, "no shortcut is named %R", args[0]);
}

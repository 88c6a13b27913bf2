/* The module itself: its library, its handles, and what surrounds every call. */
#include "core.h"

#include <dlfcn.h>
#include <pthread.h>
#include <structmember.h>

struct api api;
PyTypeObject *handle_type;
PyObject *dlpack_error;

/* The GIL guards these. The first two are the package's functions. */
static PyObject *raise_error, *note_caller, *interruption;
static unsigned long main_thread;
static bool forked;

static void in_child(void) { forked = true; }

bool before_call(void) {
  if (forked) return after_call(BACKPLANE_UNAVAILABLE);
  if (!note_caller) return true;
  PyObject *none = PyObject_CallNoArgs(note_caller);
  Py_XDECREF(none);
  return none;
}

bool after_call(int32_t code) {
  if (!forked) settle_loans();
  if (interruption && PyThread_get_thread_ident() == main_thread) {
    PyErr_SetObject((PyObject *)Py_TYPE(interruption), interruption);
    Py_CLEAR(interruption);
    return false;
  }
  if (code) Py_XDECREF(PyObject_CallFunction(raise_error, "i", code));
  return !code;
}

/* Runs Python's signal handlers while a call blocks. What one raises cannot cross Go, so after_call raises it. */
static int32_t interrupted(void) {
  if (PyThread_get_thread_ident() != main_thread) return 0;
  PyGILState_STATE state = PyGILState_Ensure();
  bool raised = PyErr_CheckSignals() < 0;
  if (raised) {
    PyObject *type, *traceback;
    PyErr_Fetch(&type, &interruption, &traceback);
    PyErr_NormalizeException(&type, &interruption, &traceback);
    if (traceback) PyException_SetTraceback(interruption, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
  }
  PyGILState_Release(state);
  return raised;
}

static FUNCTION(bind) {
  TAKES(4);
  void *library = PyLong_AsVoidPtr(args[0]);
  main_thread = PyLong_AsUnsignedLong(args[3]);
  if (PyErr_Occurred()) return NULL;
#define FIND(name) \
  if (!(api.name = dlsym(library, "backplane_" #name))) return PyErr_Format(PyExc_ImportError, "%s", dlerror());
  API(FIND)
  raise_error = Py_NewRef(args[1]), dlpack_error = Py_NewRef(args[2]);
  api.set_interrupt_check(interrupted);
  pthread_atfork(NULL, NULL, in_child);
  Py_RETURN_NONE;
}

static FUNCTION(name_callers) {
  TAKES(1);
  note_caller = Py_NewRef(args[0]);
  Py_RETURN_NONE;
}

static FUNCTION(begin) { return before_call() ? Py_NewRef(Py_None) : NULL; }

static FUNCTION(check) {
  TAKES(1);
  long code = PyLong_AsLong(args[0]);
  return !PyErr_Occurred() && after_call((int32_t)code) ? Py_NewRef(Py_None) : NULL;
}

static FUNCTION(alive) {
  TAKES(1);
  return PyBool_FromLong(!forked && api.device_check(PyLong_AsUnsignedLongLong(args[0])) == 0);
}

static FUNCTION(default_selector) {
  const char *selector = getenv("BACKPLANE_DEVICE");
  return PyBytes_FromString(selector ? selector : "");
}

static void close_quietly(backplane_handle handle) {
  if (!handle || forked) return;
  /* Closing may run another library's deleter, which must not see an exception that is on its way up. */
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  Py_BEGIN_ALLOW_THREADS
  api.close(handle);
  Py_END_ALLOW_THREADS
  settle_loans();
  PyErr_Restore(type, value, traceback);
}

PyObject *own(PyObject *type, backplane_handle handle) {
  PyObject *owner = PyType_GenericAlloc((PyTypeObject *)type, 0);
  if (owner)
    ((Handle *)owner)->handle = handle;
  else
    close_quietly(handle);
  return owner;
}

/* It is a finalizer so that it runs before a subclass's attributes go, such as the owner of a wrapped stream. */
static void finalize(PyObject *self) {
  backplane_handle handle = handle_of(self);
  ((Handle *)self)->handle = 0;
  if (((Handle *)self)->closes_at_once && !forked)
    api.close(handle);
  else
    close_quietly(handle);
}

static PyMemberDef members[] = {{"_handle", T_ULONGLONG, offsetof(Handle, handle), 0, NULL}, {0}};
static PyType_Slot slots[] = {{Py_tp_members, members}, {Py_tp_finalize, finalize}, {0}};
static PyType_Spec handle_spec = {"backplane._core.Handle", sizeof(Handle), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};

#define METHOD(name) {#name, (PyCFunction)(void (*)(void))name, METH_FASTCALL, NULL}
static PyMethodDef methods[] = {
    METHOD(bind),   METHOD(name_callers), METHOD(begin), METHOD(check),   METHOD(default_selector), METHOD(empty), METHOD(describe),
    METHOD(export), METHOD(adopt),        METHOD(peek),  METHOD(consume), METHOD(exchange_table),   METHOD(take),  METHOD(lend),
    METHOD(launch), METHOD(end_loans),    METHOD(alive), METHOD(shorten), {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "backplane._core", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__core(void) {
  PyObject *module = PyModule_Create(&definition);
  if (!module) return NULL;
  handle_type = (PyTypeObject *)PyType_FromSpec(&handle_spec);
  if (!handle_type || PyModule_AddType(module, handle_type) < 0) Py_CLEAR(module);
  return module;
}

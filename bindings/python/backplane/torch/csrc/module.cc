// The Python module, and all that needs Python: opening devices and raising errors.
#include <pthread.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "served/operators.h"
#include "triton.h"

namespace bp {
namespace {

// The package's functions. They are never released, since tensors may outlive the interpreter.
PyObject *open_device, *begin_call, *check_code;
bool names_callers;
Device *devices;

// Needs the GIL. The error is taken off this thread, which may be one of autograd's.
py::object returned(PyObject *result) {
  if (result) return py::reinterpret_steal<py::object>(result);
  python_error error;
  error.persist();
  throw error;
}

void start(int count, int first, py::function open, py::function begin, py::function check, bool name_callers) {
  TORCH_CHECK(count < std::numeric_limits<c10::DeviceIndex>::max(), "PyTorch cannot number ", count, " devices");
  device_count = static_cast<c10::DeviceIndex>(count), first_device = static_cast<c10::DeviceIndex>(first), devices = new Device[count];
  open_device = open.release().ptr(), begin_call = begin.release().ptr(), check_code = check.release().ptr(), names_callers = name_callers;
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  at::RegisterPrivateUse1HooksInterface(new_hooks());
  c10::SetAllocator(kType, device_allocator());
  at::globalContext().lazyInitDevice(kType); // Until then PyTorch takes no memory for pinned.
  register_profiler(), register_attention();
}

}  // namespace

void fail(int32_t code) {
  py::gil_scoped_acquire gil;
  returned(PyObject_CallFunction(check_code, "i", code));
  std::abort(); // It always raises.
}

void check_signals() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() < 0) returned(nullptr);
}

void refuse_capture(const char *why) {
  py::gil_scoped_acquire gil;
  PyErr_SetString(py::module_::import("backplane").attr("Error").ptr(), why);
  returned(nullptr);
  std::abort(); // It always raises.
}

void without_gil(c10::function_ref<void()> call) {
  std::optional<py::gil_scoped_release> released;
  if (PyGILState_Check()) released.emplace();
  call();
}

std::vector<std::string> operator_libraries() {
  py::gil_scoped_acquire gil;
  return py::list(py::module_::import("torch").attr("ops").attr("loaded_libraries")).cast<std::vector<std::string>>();
}

void before_call() {
  if (!forked && !names_callers) return;
  py::gil_scoped_acquire gil;
  returned(PyObject_CallNoArgs(begin_call));
}

bool is_open(c10::DeviceIndex index) { return index >= 0 && index < device_count && devices[index].handle; }

Device &device(c10::DeviceIndex index) {
  if (index < 0) index = current_device();
  TORCH_CHECK(index < device_count, "there is no device ", c10::Device(kType, index), ": the backend has ", int(device_count));
  Device &d = devices[index];
  if (!d.handle) {
    py::gil_scoped_acquire gil;
    auto facts = returned(PyObject_CallFunction(open_device, "i", int(index))).cast<std::tuple<bool, bool, bool, bool, int64_t, backplane_handle>>();
    std::tie(d.caches, d.pins, d.copies_strides, d.multiplies, d.memory, d.handle) = facts;
  }
  return d;
}

}  // namespace bp

PYBIND11_MODULE(_backplane_torch, m) {
  m.def("start", torch::wrap_pybind_function(bp::start));
  m.def("serve_with", torch::wrap_pybind_function([](const std::string &runner, bool is_cuda, bool is_isolated) {
          bp::serve_with(runner, is_cuda ? bp::Kernels::kCUDA : bp::Kernels::kCPU, is_isolated);
        }));
  m.def("stop_serving", bp::stop_serving);
  m.def("rehearse", torch::wrap_pybind_function_no_gil([](int index, backplane_handle spare) { bp::rehearse(index, spare); }));
  m.def("default_generator", torch::wrap_pybind_function([](int index) { return at::globalContext().defaultGenerator(c10::Device(bp::kType, index)); }));
  m.def("launch_triton", torch::wrap_pybind_function(bp::launch_triton));
  m.def("empty_strided", torch::wrap_pybind_function(bp::empty_strided_quickly));
  m.def("while_serving_none", torch::wrap_pybind_function([](int index, py::function call) {
          std::optional<bp::Pause> others;
          bp::without_gil([&] { others.emplace(index); });
          call();
        }));
  // For each tensor's storage: its address, its references, and whether a Backplane tensor may still view it.
  m.def("storage_states", torch::wrap_pybind_function([](const std::vector<at::Tensor> &tensors) {
          std::vector<std::tuple<uintptr_t, size_t, bool>> states;
          for (const at::Tensor &t : tensors)
            states.emplace_back(reinterpret_cast<uintptr_t>(t.storage().data()), t.storage().use_count(), bp::was_viewed(t.storage().data()));
          return states;
        }));
  m.def("follow_all_streams", torch::wrap_pybind_function_no_gil([](int index) { bp::follow_all_streams(index); }));
  m.def("epoch", [] { return bp::epoch.load(); });
  m.attr("CAPTURE_STREAM") = bp::Device::kCaptureStream;
  m.def("fallback_costs", bp::fallback_costs);
  m.def("keep", torch::wrap_pybind_function_no_gil(bp::keep));
  m.def("reopen", torch::wrap_pybind_function_no_gil([](int index) { bp::reopen(static_cast<c10::DeviceIndex>(index)); }));
  m.def("forked", [] { return bp::forked.load(); });
  m.def("stream_handle", torch::wrap_pybind_function([](int index, int64_t id) {
          return bp::stream_of(c10::Stream(c10::Stream::UNSAFE, {bp::kType, static_cast<c10::DeviceIndex>(index)}, id));
        }));
  // The caller owns the handle.
  m.def("view", torch::wrap_pybind_function([](const at::Tensor &t, const std::string &dtype) {
          t.mutable_data_ptr();
          bp::note_view(t.storage().data());
          return bp::view_of(t, dtype.c_str()).release();
        }));
}

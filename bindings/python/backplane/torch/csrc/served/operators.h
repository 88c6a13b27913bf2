// Operators that are served: PyTorch's own kernels run them where the backend runs. link.h says how.
#pragma once
#include <mutex>

#include "../device.h"

namespace bp {

// Serves every operator from now on. The runner is the bytes of its library. This must come before the device's start.
void serve_with(const std::string &runner, Kernels kernels, bool is_isolated);

// Lets the forms of an operator, such as "add", be made of its form with out again, as they are where nothing is served.
void stop_serving(const std::string &name);

// Replaces the operator's arguments with its results. It returns false, and changes nothing, if it cannot serve the call.
bool serve(const c10::OperatorHandle &op, torch::jit::Stack &stack);

// While it lasts, no other thread's operator is served on the device. It must be made without the GIL.
class Pause {
 public:
  explicit Pause(c10::DeviceIndex index);
  ~Pause();

 private:
  std::unique_lock<std::mutex> all_devices_, device_;
};

// Runs on a spare, with zeros for data, what the device has run again and again. The spare has then loaded those kernels.
void rehearse(c10::DeviceIndex index, backplane_handle spare);

// Releases the memory and the plans of the device's lost lives.
void drop_lost_links(c10::DeviceIndex index);

}  // namespace bp

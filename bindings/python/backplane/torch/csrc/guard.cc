// The current device and streams of each thread, and events: what torch.accelerator, torch.Stream and torch.Event use.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device.h"

namespace bp {
namespace {

thread_local c10::DeviceIndex chosen_device = -1;
thread_local c10::StreamId chosen_streams[std::numeric_limits<c10::DeviceIndex>::max()];

c10::DeviceIndex valid_index(c10::Device d) {
  TORCH_CHECK_VALUE(d.type() == kType, d, " is not a Backplane device");
  TORCH_CHECK(d.index() < device_count, "there is no device ", d, ": the backend has ", int(device_count));
  return d.has_index() ? d.index() : current_device();
}

c10::Stream stream_with(c10::Device d, c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, {kType, valid_index(d)}, id); }

// PyTorch keeps an event as a pointer, and shows that as its id.
backplane_handle event_of(void *event) { return reinterpret_cast<uintptr_t>(event); }

bool is_done(backplane_handle handle) {
  int32_t done;
  BP_CALL(query(handle, &done));
  return done;
}

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kType, current_device()}; }
  void setDevice(c10::Device d) const override { chosen_device = valid_index(d); }
  void uncheckedSetDevice(c10::Device d) const noexcept override { chosen_device = d.index(); }
  c10::Device exchangeDevice(c10::Device d) const override {
    c10::Device before = getDevice();
    setDevice(d);
    return before;
  }
  void synchronizeDevice(c10::DeviceIndex index) const override { BP_CALL(synchronize(device(index).handle)); }

  c10::DeviceCapability getDeviceCapability(c10::Device d) const override {
    valid_index(d);
    c10::DeviceCapability capability;
    capability.capability_data.capability_bits = 0;
    for (size_t i = 0; i < c10::NumScalarTypes; i++) { // A type works if the CPU can convert it.
      auto t = static_cast<c10::ScalarType>(i);
      bool number = c10::isIntegralType(t, true) || c10::isComplexType(t) || (c10::isFloatingType(t) && t != at::kFloat4_e2m1fn_x2);
      capability.capability_data.capability_bits |= uint64_t{number} << i;
    }
    return capability;
  }

  c10::Stream getStream(c10::Device d) const override { return stream_with(d, chosen_streams[valid_index(d)]); }
  c10::Stream getDefaultStream(c10::Device d) const override { return stream_with(d, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device d, bool urgent) const override {
    c10::Stream stream = stream_with(d, 1 + urgent * Device::kPool + device(valid_index(d)).turn++ % Device::kPool);
    stream_of(stream); // A driver may wait for the whole device when it makes a stream, which the stream's first use must not.
    return stream;
  }
  // To PyTorch, lower numbers are more urgent.
  c10::Stream getNewStream(c10::Device d, int priority) const override { return getStreamFromGlobalPool(d, priority < 0); }
  c10::Stream exchangeStream(c10::Stream s) const override {
    return stream_with(s.device(), std::exchange(chosen_streams[valid_index(s.device())], s.id()));
  }
  bool queryStream(const c10::Stream &s) const override { return is_done(stream_of(s)); }
  void synchronizeStream(const c10::Stream &s) const override { BP_CALL(synchronize(stream_of(s))); }
  void recordDataPtrOnStream(const c10::DataPtr &data, const c10::Stream &s) const override { record_stream(data.get(), s); }

  void record(void **event, const c10::Stream &s, c10::DeviceIndex index, c10::EventFlag flag) const override {
    TORCH_CHECK(index == -1 || index == s.device_index(), "Event device index ", int(index), " does not match recording stream's device index ",
                int(s.device_index()), ".");
    if (!*event) {
      backplane_handle made;
      BP_CALL(event_new(device(s.device_index()).handle, flag == c10::EventFlag::BACKEND_DEFAULT, &made));
      *event = reinterpret_cast<void *>(made);
    }
    BP_CALL(event_record(event_of(*event), stream_of(s)));
  }
  void block(void *event, const c10::Stream &s) const override {
    if (event) BP_CALL(stream_wait(stream_of(s), event_of(event)));
  }
  bool queryEvent(void *event) const override { return !event || is_done(event_of(event)); }
  void synchronizeEvent(void *event) const override {
    if (event) BP_CALL(synchronize(event_of(event)));
  }
  double elapsedTime(void *start, void *end, c10::DeviceIndex) const override {
    int64_t nanoseconds;
    BP_CALL(event_elapsed(event_of(start), event_of(end), &nanoseconds));
    return static_cast<double>(nanoseconds) / 1e6;
  }
  void destroyEvent(void *event, c10::DeviceIndex) const noexcept override {
    if (event && !forked) backplane_close(event_of(event));
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

c10::DeviceIndex current_device() { return chosen_device < 0 ? first_device : chosen_device; }

backplane_handle stream_of(c10::Stream stream) {
  Device &d = device(valid_index(stream.device()));
  c10::StreamId id = stream.id();
  TORCH_CHECK(id >= 0 && id <= Device::kCaptureStream, "no stream of ", stream.device(), " has the id ", id);
  return once(d.streams[id], [&](backplane_handle *out) {
    if (id == 0)
      BP_CALL(stream_default(d.handle, out));
    else
      BP_CALL(stream_new(d.handle, id > Device::kPool && id != Device::kCaptureStream ? INT32_MAX : 0, out));
  });
}

void follow_all_streams(c10::DeviceIndex index) {
  backplane_handle current = current_stream(index);
  for (int id = 0; id < Device::kCaptureStream; id++)
    if (backplane_handle other = device(index).streams[id]; other && other != current) BP_CALL(stream_wait(current, other));
}

bool is_capturing(backplane_handle stream) {
  int32_t capturing;
  BP_CALL(stream_is_capturing(stream, &capturing));
  return capturing;
}

backplane_handle current_stream(c10::DeviceIndex index) { return stream_of(Guard().getStream({kType, index})); }

}  // namespace bp

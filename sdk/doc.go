// Package sdk is what a vendor implements to put a device behind Backplane.
//
// A [Backend] describes and opens devices. A [Device] has memory, streams and
// events. Everything else is an optional interface, which counts only when
// [DeviceInfo.Capabilities] declares it. Package sdk/soft has ready streams and
// events, sdk/plugin makes an executable of a backend, and conformance checks it.
//
// # What a backend may assume
//
//   - Handles are live ones that this device gave out. Regions lie inside their
//     memory, are not empty, and do not overlap in a copy. Kernel arguments
//     match the signature.
//   - Memory, modules and graphs are freed only after the work that uses them
//     has finished, and everything is freed before the device is closed.
//   - Pointers and slices in arguments are not changed during the call.
//
// # What a backend must do
//
//   - Accept calls from any goroutine and thread, several at once, and depend on
//     no thread state.
//   - Return from a method that takes no context without waiting for queued work,
//     or for another caller's wait. Free, UnloadModule and Close may wait, and so
//     may a call that queues more than the device's [PropQueueDepth].
//   - Keep no pointer or slice from the arguments, unless the method says so.
//   - Leave nothing behind when a call fails, and give the error a [Code].
//   - Give back what a handle held when it is released: memory, threads and files.
//   - Describe each device truly: what is within its limits works.
//
// # Failure of queued work
//
// Work that fails marks its stream, and later work still runs. Events recorded
// on a marked stream complete with the failure, and a stream that waits for such
// an event is marked too. The next SyncStream, Read, or QueryStream that finds
// the stream idle returns the failure and clears the mark. So may a Write that
// waits, but not a wait whose context ends first. [ErrDeviceLost] is never cleared.
// A backend may also say which operations failed: see [Ticket].
package sdk

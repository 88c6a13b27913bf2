// Package host is what a program or a framework calls to use a device that is chosen at run time.
//
// A [Runtime] finds backends and opens a [Device]. The program queues work on a [Stream], and orders two streams with
// an [Event]. Data lives in a [Buffer], or in a [Tensor], which is a buffer with a type and a shape. Code lives in a
// [Module], and a [Kernel] is one function of a module. A stream can capture its work in a [Graph], to replay that work
// later. [Enqueue] and [Call] use a device's extensions. A [Scope] gives one goroutine a current device and current
// streams.
//
// In these comments, "the host" is Backplane's code in the program's own process, as opposed to a backend. "Host
// memory" has its usual meaning in GPU programming: the processor's own memory.
//
// # Rules that hold everywhere
//
//   - Every handle knows its device. All handles but a Scope are safe for concurrent use.
//   - The caller owns a handle that a method returns, and closes it, unless the method says otherwise. Closing a handle
//     never disturbs queued work, and only the Close of a Runtime or of a Failover waits.
//   - A method that waits for queued work takes a context. A method that queues work returns once the work is queued,
//     and blocks only while its stream's queue in the driver is full. Any exception is stated on the method.
//   - Errors are [*sdk.Error] values. Test them with [errors.Is] and an [sdk.Code].
//   - If queued work fails, the bytes that it should have written are damaged. Every call that would read them gives
//     [sdk.ErrWorkFailed], until they are overwritten.
//   - Once a device is lost, the device and all its handles give [sdk.ErrDeviceLost] for good. [Runtime.Device] then
//     returns a new device, and a [Failover] returns a new device that is already set up.
package host

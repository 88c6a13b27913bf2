// Package order keeps a device's streams in order, and knows how far their work has come. It is the bottom of the
// host's core: package memory asks it when a block may be reused, and packages graph and durable build on both. Package
// host has checked all arguments before they arrive here.
//
// Each [Stream] numbers the operations that are submitted to it. A stream and such a number are a [Position]. A
// [Resource], which is memory, a module or a graph, remembers the position of its latest use on each stream. Every
// successful wait raises the stream's count of finished operations. So the question "is this still in use?" usually
// compares two numbers. When the numbers do not settle it, the host records a [Fence] behind the work, and the
// reclaimer's goroutine polls that fence.
//
// All queued work goes through [Stream.Submit], or through [Stream.Launch], which takes the same steps. To follow a
// launch, start there. Two words are used strictly. To follow is to make one stream wait for another on the device,
// which blocks no goroutine. To wait is to block a goroutine.
//
// A method whose name ends in Locked needs its receiver's mutex. Package lock has the order of the mutexes. A caller
// "has entered the device" if it is between [Device.Enter] and [Device.Exit].
package order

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
// Work that uses a resource is admitted by [Stream.Submit], or by [Stream.Launch], which takes the same steps. To trace
// a launch, start there. Fences, and the waits of one stream for another, have paths of their own.
//
// A stream follows other work if it waits for that work on the device, which blocks no goroutine. Real work is work
// that runs, as opposed to work that is captured. A method whose name ends in Locked needs its receiver's mutex, and
// package lock has the order of the mutexes. A caller "has entered the device" if it is between [Device.Enter] and
// [Device.Exit].
package order

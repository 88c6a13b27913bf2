package sdk

import "time"

// Timer is a device that measures the time between two events.
type Timer interface {
	// Elapsed returns the device's time from start to end. Both events were made with [EventOptions.Timing], and have
	// been recorded. It returns [ErrNotReady] if either event is not complete.
	Elapsed(start, end Event) (time.Duration, error)
}

// Prioritizer is a device that has streams of different urgency.
type Prioritizer interface {
	// PriorityRange returns the least and the most urgent priority. The range
	// includes zero, the default.
	PriorityRange() (lowest, highest int, err error)
}

// Notifier is a device that runs a function of the host in the order of a stream.
type Notifier interface {
	// Callback keeps fn, and queues a call of it on s. Later work on s waits until fn returns. fn does not call the
	// backend. fn need not run if the device is lost.
	Callback(s Stream, fn func()) error
}

// Gate is the handle of a closed gate: a point in a stream that work cannot pass until the host opens it.
type Gate uint64

// Gatekeeper is a device that can hold a stream still. The conformance suite uses gates to force the orders that
// would show a bug. The host uses them to make a stream of one backend wait for work on another backend.
type Gatekeeper interface {
	// Hold queues a gate on s, so that later work on s waits until the gate is released. Other streams go on.
	Hold(s Stream) (Gate, error)
	// Release opens the gate and ends its handle. It never blocks, even if the stream has not reached the gate yet.
	Release(g Gate) error
}

// Native is a device that exposes the vendor's own streams and thread state, so that a program can use other
// libraries on the same device in the same process.
type Native interface {
	// NativeStream returns the vendor's handle of s.
	NativeStream(s Stream) (uintptr, error)
	// WrapStream returns a handle for a vendor's stream that other code made on this device. DestroyStream ends that
	// handle, and leaves the vendor's stream alone.
	WrapStream(native uintptr) (Stream, error)
	// Bind makes the device current on the calling thread, to which the caller has locked its goroutine. It returns what
	// Unbind needs to undo that.
	Bind() (previous uintptr, err error)
	// Unbind restores the state that the thread had before Bind. It prepares no other device for use.
	Unbind(previous uintptr)
}

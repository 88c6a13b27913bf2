package sdk

import "time"

// Timer measures device time.
type Timer interface {
	// Elapsed returns the time from start to end, which are recorded events with
	// timing. It returns [ErrNotReady] if either is not complete.
	Elapsed(start, end Event) (time.Duration, error)
}

// Prioritizer has streams of different urgency.
type Prioritizer interface {
	// PriorityRange returns the least and the most urgent priority. The range
	// includes zero, the default.
	PriorityRange() (lowest, highest int, err error)
}

// Notifier runs host code in stream order.
type Notifier interface {
	// Callback queues fn, which it keeps. Later work on s waits until fn returns.
	// fn does not call the backend. It need not run if the device is lost.
	Callback(s Stream, fn func()) error
}

// Gate is the handle of a closed gate.
type Gate uint64

// Gatekeeper can hold a stream still. The conformance suite forces bad orders
// with it, and the host makes one backend wait for another.
type Gatekeeper interface {
	// Hold makes later work on s wait until the gate is released. Other streams
	// go on.
	Hold(s Stream) (Gate, error)
	// Release opens the gate and ends its handle. It never blocks, also if the
	// stream has not reached the gate.
	Release(g Gate) error
}

// Native exposes the vendor's own streams and thread state, for use with other
// libraries in the process.
type Native interface {
	// NativeStream returns the vendor's handle of s.
	NativeStream(s Stream) (uintptr, error)
	// WrapStream returns a handle for a stream that other code made on this
	// device. DestroyStream on it leaves the vendor's stream alone.
	WrapStream(native uintptr) (Stream, error)
	// Bind makes the device current on the calling thread, which the caller has
	// locked, and returns what Unbind needs.
	Bind() (previous uintptr, err error)
	// Unbind restores the thread's state. It prepares no other device for use.
	Unbind(previous uintptr)
}

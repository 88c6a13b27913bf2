package faulty

import (
	"context"
	"errors"
	"sync"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

// before makes a hook call fn first.
func before[H any](hook *func(H) error, fn func(H)) {
	next := *hook
	*hook = func(h H) error {
		fn(h)
		return next(h)
	}
}

// after makes a hook call fn with its argument and its result, whenever it has succeeded.
func after[A, R any](hook *func(A) (R, error), fn func(A, R)) {
	next := *hook
	*hook = func(arg A) (R, error) {
		result, err := next(arg)
		if err == nil {
			fn(arg, result)
		}
		return result, err
	}
}

// afterAlloc calls fn with each new allocation.
func afterAlloc(f *hooks, fn func(whole sdk.Region, opts sdk.AllocOptions)) {
	next := f.alloc
	f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
		m, err := next(size, opts)
		if err == nil {
			fn(sdk.Region{Memory: m, Size: size}, opts)
		}
		return m, err
	}
}

// beforeRecord calls fn ahead of each RecordEvent.
func beforeRecord(f *hooks, fn func(sdk.Event, sdk.Stream)) {
	next := f.recordEvent
	f.recordEvent = func(e sdk.Event, s sdk.Stream) error {
		fn(e, s)
		return next(e, s)
	}
}

// must is for a call to the correct device that has no reason to fail.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// holding calls fn with mu locked.
func holding(mu sync.Locker, fn func() error) error {
	mu.Lock()
	defer mu.Unlock()
	return fn()
}

// always is the condition of a bug that has no condition.
func always[T any](T) bool { return true }

// peek is like QueryStream, but asks through an event, so that a failure stays on the stream.
func peek(d device, s sdk.Stream) (done bool, err error) {
	e, err := d.NewEvent(sdk.EventOptions{})
	if err != nil {
		return false, err
	}
	defer func() { _ = d.DestroyEvent(e) }()
	if err := d.RecordEvent(e, s); err != nil {
		return false, err
	}
	return d.QueryEvent(e)
}

// idle reports whether all the work on s has finished.
func idle(d device, s sdk.Stream) bool {
	done, _ := peek(d, s)
	return done
}

// capturing reports whether s is in a capture, which it began or joined.
func capturing(d device, s sdk.Stream) bool {
	_, err := peek(d, s)
	return errors.Is(err, sdk.ErrCapture)
}

// busy reports whether s has unfinished work and is not capturing.
func busy(d device, s sdk.Stream) bool {
	done, err := peek(d, s)
	return !done && !errors.Is(err, sdk.ErrCapture)
}

// drain blocks until the work queued on s has finished. A failure stays on the stream.
func drain(d device, s sdk.Stream) {
	e := must(d.NewEvent(sdk.EventOptions{}))
	_ = d.RecordEvent(e, s)
	_ = d.SyncEvent(context.Background(), e)
	_ = d.DestroyEvent(e)
}

// aside calls queue with a new stream and waits for that stream, as a driver's blocking call would.
func aside(d device, queue func(side sdk.Stream) error) error {
	side, err := d.NewStream(sdk.StreamOptions{})
	if err != nil {
		return err
	}
	defer func() { _ = d.DestroyStream(side) }()
	if err := queue(side); err != nil {
		return err
	}
	return d.SyncStream(context.Background(), side)
}

// later queues a step on s that calls [aside] when the stream reaches it. A bug uses it to read its arguments too late.
func later(d device, s sdk.Stream, queue func(side sdk.Stream) error) error {
	// The CPU device has this method from package sdk/soft. Unlike a callback, such a step can be captured, and can fail.
	queues := d.Device.(interface {
		Enqueue(sdk.Stream, func() error) error
	})
	return queues.Enqueue(s, func() error { return aside(d, queue) })
}

// view returns the bytes of r, as a driver sees them through its own mapping.
func view(d device, r sdk.Region) ([]byte, error) {
	base, err := d.Lend(context.Background(), r.Memory)
	if err != nil {
		return nil, err
	}
	return ffi.Bytes(base+uintptr(r.Offset), r.Size), nil
}

// zero fills r with zeros at once, in the order of no stream.
func zero(d device, r sdk.Region) error {
	return aside(d, func(side sdk.Stream) error { return d.Fill(side, r, 0, 1) })
}

// pool keeps released handles for reuse, oldest first. Its capacity is how many it keeps.
type pool[H any] chan H

// offer keeps h if there is room, and reports whether there was.
func (p pool[H]) offer(h H) bool {
	select {
	case p <- h:
		return true
	default:
		return false
	}
}

// reuse returns the oldest handle that is kept, or else the result of create.
func (p pool[H]) reuse(create func() (H, error)) (H, error) {
	select {
	case h := <-p:
		return h, nil
	default:
		return create()
	}
}

package collectives

import (
	"context"
	"runtime"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// abortGrace bounds the waits around an abort that might otherwise never end: the wait for the communicator's thread to
// take the abort, and a caller's wait for the abort to finish.
const abortGrace = time.Second

// communicator is one of the library's communicators (an ncclComm_t), with the thread that makes all its calls.
//
// The communicator is of the kind whose calls do not block, because only that kind may be aborted while it waits for a
// peer. NCCL keeps the state of such a call with the calling thread until the next call, which is why each communicator
// has a thread of its own.
type communicator struct {
	device *Device
	lib    *nccl
	// alive ends when the communicator must take no more calls. Its cause says why.
	alive context.Context
	// calls hands a function to the communicator's thread. It has no buffer, so a send succeeds only when the thread is
	// idle.
	calls chan func()
	// handle is the ncclComm_t. The first call writes it, and sets made once that call has returned.
	handle uintptr
	made   atomic.Bool
	// freed is closed when the library has destroyed or aborted the communicator.
	freed chan struct{}
}

// newCommunicator starts the thread of a communicator that is not connected yet. The thread runs until free has
// finished.
func newCommunicator(alive context.Context, d *Device, lib *nccl) *communicator {
	c := &communicator{device: d, lib: lib, alive: alive, calls: make(chan func()), freed: make(chan struct{})}
	go func() {
		runtime.LockOSThread() // It is never unlocked, so the thread and the library's state on it end with the goroutine.
		for {
			select {
			case call := <-c.calls:
				call()
			case <-c.freed:
				return
			}
		}
	}()
	return c
}

// do makes calls to the library on the communicator's thread, one after the other. It blocks until the library has
// carried them out, ctx ends, or the communicator fails.
//
// An operation counts as carried out when its kernel is queued, not when the kernel has run. The first use may take
// long, since the library then connects to each peer.
func (c *communicator) do(ctx context.Context, calls ...func() error) error {
	done := make(chan error, 1)
	run := func() {
		done <- c.device.calls.WithCurrent(func() error {
			err := context.Cause(c.alive)
			for i := 0; i < len(calls) && err == nil; i++ {
				if err = calls[i](); err == nil {
					err = driverapi.Poll(ctx, c.ready)
				}
			}
			return err
		})
	}
	select {
	case c.calls <- run:
		return <-done
	case <-c.alive.Done():
		return context.Cause(c.alive)
	}
}

// ready reports whether the library has finished with the last call. It returns an error if the communicator cannot go
// on.
func (c *communicator) ready() (bool, error) {
	if err := context.Cause(c.alive); err != nil {
		return false, err
	}
	var state int32
	if err := c.lib.call(&c.lib.AsyncError, c.handle, uintptr(unsafe.Pointer(&state))); err != nil {
		return false, err
	}
	return state != ncclInProgress, c.lib.fail(state)
}

// report has the communicator's thread ask the library for an error that arose in the background, and pass any such
// error to fail. report does not block. If the thread is busy it does nothing, because the call in progress will meet
// the error itself.
func (c *communicator) report(fail func(error)) {
	check := func() {
		if _, err := c.ready(); err != nil {
			fail(err)
		}
	}
	select {
	case c.calls <- check:
	default:
	}
}

// connect creates the library's communicator. It blocks until all ranks have joined, or ctx ends.
func (c *communicator) connect(ctx context.Context, m *sdk.GroupMember) error {
	id, _ := plain.Decode[ncclID](m.ID[:]) // The two types have one size.
	config := &Config{Size: unsafe.Sizeof(Config{}), Magic: ncclMagic, Version: ncclOldest, ClusterSize: ncclUnset}
	return c.do(ctx, func() error {
		defer c.made.Store(true)
		return c.lib.fail(c.lib.init(&c.handle, m.Size, id, m.Rank, config))
	})
}

// free has f called, which is the library's Destroy or Abort. The caller has ended alive, and learns from freed when f
// has returned. An abort stops the kernels at once, but neither function returns while a graph still has the
// communicator's work.
func (c *communicator) free(f *driverapi.Fn) {
	run := func() {
		defer close(c.freed)
		if c.handle != 0 {
			_ = c.device.calls.WithCurrent(func() error { return c.lib.call(f, c.handle) }) // A failure to free has no remedy.
		}
	}
	// A thread that does not take the call in time is stuck in the driver, behind a kernel that only the abort will
	// end. So the call is then made from another thread. Before the communicator is made it has no kernel, and its
	// thread may only be slow.
	var stuck <-chan time.Time
	if c.made.Load() {
		stuck = time.After(abortGrace)
	}
	select {
	case c.calls <- run:
	case <-stuck:
		go run()
	}
}

// awaitFreed blocks until the library has freed the communicator, or until limit has passed.
func (c *communicator) awaitFreed(limit time.Duration) {
	select {
	case <-c.freed:
	case <-time.After(limit):
	}
}

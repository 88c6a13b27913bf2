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

// abortGrace is how long one side of an abort waits for the other, where it cannot wait for good.
const abortGrace = time.Second

// communicator is an ncclComm_t whose calls do not block, the only kind that may be aborted while it
// waits for a peer. NCCL keeps a call's state with its thread until the next call, so each
// communicator has a thread of its own.
type communicator struct {
	device *Device
	lib    *nccl
	// alive ends, with the cause, when the communicator must take no more calls.
	alive context.Context
	calls chan func()
	// handle is written once, by the first call. made is set when that has returned.
	handle uintptr
	made   atomic.Bool
	// freed is closed when the library has let go of it.
	freed chan struct{}
}

func newCommunicator(alive context.Context, d *Device, lib *nccl) *communicator {
	c := &communicator{device: d, lib: lib, alive: alive, calls: make(chan func()), freed: make(chan struct{})}
	go func() {
		runtime.LockOSThread() // The thread ends with the goroutine, and so does what the library left on it.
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

// do makes calls to the library one after the other, and blocks until it has carried them out or ctx ends. For an operation
// that means that its kernel is queued, which the first time takes a connection to each peer.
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

// ready reports whether the library is done with the last call, or why it cannot go on.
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

// report passes any error that the library has met in the background to fail. It does not block, and
// does nothing during another call, which meets that error itself.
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

func (c *communicator) connect(ctx context.Context, m *sdk.GroupMember) error {
	id, _ := plain.Decode[ncclID](m.ID[:]) // It has that size.
	config := &Config{Size: unsafe.Sizeof(Config{}), Magic: ncclMagic, Version: ncclOldest, ClusterSize: ncclUnset}
	return c.do(ctx, func() error {
		defer c.made.Store(true)
		return c.lib.fail(c.lib.init(&c.handle, m.Size, id, m.Rank, config))
	})
}

// free calls the library's Destroy or Abort once alive has ended. An abort stops the kernels at once,
// but either returns only when no graph has the communicator.
func (c *communicator) free(f *driverapi.Fn) {
	run := func() {
		defer close(c.freed)
		if c.handle != 0 {
			_ = c.device.calls.WithCurrent(func() error { return c.lib.call(f, c.handle) }) // Nothing more can be done with it.
		}
	}
	var stuck <-chan time.Time
	if c.made.Load() { // Before that it has no kernel, and may only be slow.
		stuck = time.After(abortGrace)
	}
	select {
	case c.calls <- run:
	case <-stuck:
		go run() // The thread is in the driver, behind a kernel that only this ends.
	}
}

// awaitFreed blocks until the library has let go, for limit at most.
func (c *communicator) awaitFreed(limit time.Duration) {
	select {
	case <-c.freed:
	case <-time.After(limit):
	}
}

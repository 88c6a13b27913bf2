package order

import (
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/internal/layer/race"
	"github.com/backplane/backplane/sdk"
)

// Stream is a stream of the backend, which any number of handles share.
//
// When its last reference goes it is retired: the end of its work is fenced, and the backend's
// stream is destroyed. When that work has finished, the device forgets it.
type Stream struct {
	Device   *Device
	ID       uint64
	Handle   sdk.Stream
	Priority int
	// Cache is the slot in which the allocator keeps the free blocks that were last used on this stream.
	Cache Cache

	native uintptr
	object *ref.Object
	refs   ref.Count

	// submitted counts the operations, records among them. It changes only under mu.
	submitted atomic.Uint64
	// finished is the count up to which the work is known to be over, with no failure to report.
	finished atomic.Uint64
	// These two are for the race checker, and unused without it. awaited is the part of finished
	// that the program itself has waited for.
	timeline *race.Timeline
	awaited  atomic.Uint64

	// exposed is set once other code may queue work on the stream, or capture it.
	exposed atomic.Bool
	capture atomic.Pointer[Capture]
	// failures is nil until the stream has an operation that can fail unknown to the backend.
	failures atomic.Pointer[failureLog]
	waiters  waitQueue
	// lane is the stream's part in the device's journal.
	lane damage.Lane
	// claims counts those that are open.
	claims atomic.Int32
	// beginningCaptures counts the calls of BeginCapture that are under way.
	beginningCaptures atomic.Int32
	// reported is set once the program has heard of a failure that the stream had when it was closed.
	reported atomic.Bool
	// aside is set if the program does not know the stream. What fails there is reported with its data alone.
	aside bool
	// progress is nil unless the device has a deadline for it.
	progress *progress

	// mu guards the fields below, and is held across each call that queues work.
	mu      lock.Mutex[lock.Stream]
	retired bool
	// tail is the latest fence that the host recorded for its own purposes, or nil. No other can
	// be recorded while the stream is frozen: in a capture that began here, and once retired.
	tail   *Fence
	frozen bool
	window window
	// usedMemory is set if an operation has used memory since the last callback.
	usedMemory bool
	// followed has the latest positions of a few other streams that this one waits for.
	followed [4]Position
	launches launches
	// launch is reused, so that launching allocates nothing.
	launch sdk.Launch
	// ticket and uses are those of the operation that is being submitted.
	ticket sdk.Ticket
	uses   []damage.Use
}

// Cache is what a layer above keeps for each stream.
type Cache interface {
	// StreamGone is called once, when the stream has been closed and all its work has finished.
	StreamGone()
}

// Expose returns the vendor's handle. From now on, other code may use the stream unseen.
func (s *Stream) Expose() uintptr {
	s.exposed.Store(true)
	return s.native
}

// Is reports whether native is the vendor's handle of s.
func (s *Stream) Is(native uintptr) bool { return s.Device.Has(sdk.CapNative) && s.native == native }

// Retain adds a reference for a caller that has one.
func (s *Stream) Retain() { s.refs.Retain() }

// TryRetain adds a reference, unless the last is gone.
func (s *Stream) TryRetain() bool { return s.refs.TryRetain() }

// IsOpen reports whether anybody still holds a reference to the stream.
func (s *Stream) IsOpen() bool { return s.refs.Open() }

// Release gives up a reference. It does not wait for the stream's work.
func (s *Stream) Release() {
	if s.refs.Release() {
		s.close()
	}
}

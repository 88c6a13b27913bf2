package sdk

import (
	"context"

	"github.com/backplane/backplane/dlpack"
)

// Handles are numbers of the backend's choosing, never zero.
type (
	// Memory is one allocation.
	Memory uint64
	// Stream is a first-in, first-out queue of work, independent of all others.
	Stream uint64
	// Event is a point in a stream.
	Event uint64
)

// Region is Size bytes at Offset in an allocation.
type Region struct {
	Memory       Memory
	Offset, Size int64
}

// Slice returns size bytes at offset in r.
func (r Region) Slice(offset, size int64) Region { return Region{r.Memory, r.Offset + offset, size} }

// AllocOptions qualifies an allocation.
type AllocOptions struct {
	// DType and Shape say what the memory will hold, for devices that keep typed
	// arrays. DType is zero if that is unknown.
	DType dlpack.DType
	Shape []int64
	// Shareable is set for memory that may be given to [MemorySharer.ShareMemory].
	Shareable bool
	// Growing asks for addresses alone, of which [OpGrow] makes more and more usable. It is set only
	// for a device that has that operation. A kernel's argument may span them all.
	Growing bool
	// Address, unless it is zero, is where growing memory must lie for the device's kernels. It is a
	// multiple of [AddressUnit], and is set only for a device that has [ExtPlacement]. If the range is not
	// free, the error is [ErrOutOfRange].
	Address uint64
}

// StreamOptions qualifies a stream.
type StreamOptions struct {
	// Priority lies in [Prioritizer.PriorityRange]. Higher is more urgent.
	Priority int
}

// EventOptions qualifies an event.
type EventOptions struct {
	// Timing is set for an event that may be given to [Timer.Elapsed].
	Timing bool
	// Shareable is set for one that may be given to [EventSharer.ShareEvent].
	Shareable bool
}

// Device is the part that every backend implements.
type Device interface {
	// Alloc returns size bytes with undefined contents, or [ErrOutOfMemory].
	Alloc(size int64, opts AllocOptions) (Memory, error)
	// Free releases memory, whichever method returned it.
	Free(m Memory) error
	// Write copies src to dst in the order of s. It may block, and it is done
	// with src when it returns.
	Write(ctx context.Context, s Stream, dst Region, src []byte) error
	// Read copies src to dst after the work queued on s, and blocks until dst is
	// filled. It does not touch dst after it has returned.
	Read(ctx context.Context, s Stream, dst []byte, src Region) error
	// Copy queues a copy between regions of the same size.
	Copy(s Stream, dst, src Region) error
	// Fill queues repeating the low width bytes of pattern, little-endian, over
	// dst. width is 1, 2 or 4, and divides the offset and the size.
	Fill(s Stream, dst Region, pattern uint32, width int) error

	// NewStream makes a stream that waits for no other, default streams included.
	NewStream(opts StreamOptions) (Stream, error)
	// DestroyStream returns at once. Work already queued still runs.
	DestroyStream(s Stream) error
	// QueryStream reports whether all work queued on s has finished.
	QueryStream(s Stream) (done bool, err error)
	// SyncStream blocks until the work queued on s so far has finished, or
	// returns the context's error.
	SyncStream(ctx context.Context, s Stream) error

	// NewEvent makes an event, which is complete until it is recorded.
	NewEvent(opts EventOptions) (Event, error)
	// DestroyEvent returns at once. Waits already queued keep their meaning.
	DestroyEvent(e Event) error
	// RecordEvent makes e stand for the work queued on s so far.
	RecordEvent(e Event, s Stream) error
	// WaitEvent makes later work on s wait for the latest record of e. Recording
	// e again does not change this wait.
	WaitEvent(s Stream, e Event) error
	// QueryEvent reports whether the latest record of e is complete.
	QueryEvent(e Event) (done bool, err error)
	// SyncEvent blocks until the latest record of e is complete, or returns the
	// context's error.
	SyncEvent(ctx context.Context, e Event) error

	// Close releases the device.
	Close() error
}

package sdk

import (
	"context"

	"github.com/backplane/backplane/dlpack"
)

// A handle is a number by which the host names something that the backend has made. The backend chooses the number,
// which is never zero.
type (
	// Memory is the handle of one allocation.
	Memory uint64
	// Stream is the handle of a first-in, first-out queue of work, which is independent of all other streams.
	Stream uint64
	// Event is the handle of a point in a stream. The host and other streams can wait for the work before that point.
	Event uint64
)

// Region is Size bytes at Offset in an allocation.
type Region struct {
	Memory       Memory
	Offset, Size int64
}

// Slice returns the size bytes that start at offset in r. It does not check that they lie inside r.
func (r Region) Slice(offset, size int64) Region { return Region{r.Memory, r.Offset + offset, size} }

// AllocOptions says what an allocation is for. The zero value asks for plain bytes.
type AllocOptions struct {
	// DType and Shape say what the memory will hold, for devices that keep typed
	// arrays. DType is zero if that is unknown.
	DType dlpack.DType
	Shape []int64
	// Shareable is set for memory that may be given to [MemorySharer.ShareMemory].
	Shareable bool
	// Growing asks for a range of addresses with no memory behind them yet. [OpGrow] then makes more and more of the
	// range usable. Growing is set only for a device that has that operation. A kernel's argument may span the whole
	// range. It comes with Shareable only if the device's memory is the host's, and the file then has the whole range.
	Growing bool
	// Address, unless it is zero, is where growing memory must lie for the device's kernels. It is a multiple of
	// [AddressUnit], and is set only for a device that has [ExtPlacement]. If the range at that address is not free, the
	// error is [ErrOutOfRange].
	Address uint64
}

// StreamOptions says what kind of stream to make.
type StreamOptions struct {
	// Priority lies in [Prioritizer.PriorityRange]. Higher is more urgent.
	Priority int
}

// EventOptions says what an event will be used for.
type EventOptions struct {
	// Timing is set for an event that may be given to [Timer.Elapsed].
	Timing bool
	// Shareable is set for an event that may be given to [EventSharer.ShareEvent].
	Shareable bool
}

// Device is an open device, with the methods that every backend implements: those of memory, streams and events.
//
// A method that queues work returns without waiting for that work. The package's documentation has the rules that all
// methods share, and says how a failure of queued work is reported.
type Device interface {
	// Alloc returns size bytes with undefined contents, or [ErrOutOfMemory]. The caller owns the memory until Free.
	Alloc(size int64, opts AllocOptions) (Memory, error)
	// Free releases memory, whichever method returned the handle.
	Free(m Memory) error
	// Write copies src to dst, in order with the other work on s. It may block, and it is done with src when it returns.
	Write(ctx context.Context, s Stream, dst Region, src []byte) error
	// Read copies src to dst after the work queued on s, and blocks until dst is filled. Nothing touches dst after Read
	// has returned.
	Read(ctx context.Context, s Stream, dst []byte, src Region) error
	// Copy queues on s a copy from src to dst, which have the same size.
	Copy(s Stream, dst, src Region) error
	// Fill queues on s the filling of dst with a repeated value. The value is the low width bytes of pattern,
	// little-endian. width is 1, 2 or 4, and divides the offset and the size of dst.
	Fill(s Stream, dst Region, pattern uint32, width int) error

	// NewStream makes a stream that waits for no other stream, not even for a vendor's default stream. The caller owns
	// the stream until DestroyStream.
	NewStream(opts StreamOptions) (Stream, error)
	// DestroyStream ends the handle, and returns at once. Work that is already queued on s still runs.
	DestroyStream(s Stream) error
	// QueryStream reports, without waiting, whether all work queued on s has finished. Work that failed has finished
	// too, so done is true where err is a failure of that work.
	QueryStream(s Stream) (done bool, err error)
	// SyncStream blocks until the work queued on s so far has finished. If ctx ends first, it returns the context's
	// error.
	SyncStream(ctx context.Context, s Stream) error

	// NewEvent makes an event, which counts as complete until it is recorded. The caller owns the event until
	// DestroyEvent.
	NewEvent(opts EventOptions) (Event, error)
	// DestroyEvent ends the handle, and returns at once. Waits for e that are already queued keep their meaning.
	DestroyEvent(e Event) error
	// RecordEvent makes e stand for the work queued on s so far. Each such call makes a record of e, which is complete
	// when that work has finished.
	RecordEvent(e Event, s Stream) error
	// WaitEvent makes later work on s wait for the latest record of e. The caller does not wait. Recording e again does
	// not change this wait.
	WaitEvent(s Stream, e Event) error
	// QueryEvent reports, without waiting, whether the latest record of e is complete, with a failure or without.
	QueryEvent(e Event) (done bool, err error)
	// SyncEvent blocks until the latest record of e is complete. If ctx ends first, it returns the context's error.
	SyncEvent(ctx context.Context, e Event) error

	// Close releases the device.
	Close() error
}

package memory

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/sdk"
)

// Span is a range of a storage. It holds no reference, so whoever uses a span holds one to its storage.
type Span struct {
	Storage      *Storage
	Offset, Size int64
}

// Slice returns size bytes at offset in s.
func (s Span) Slice(offset, size int64) Span { return Span{s.Storage, s.Offset + offset, size} }

// Region returns s as the backend knows it.
func (s Span) Region() sdk.Region {
	if s.Size == 0 {
		return sdk.Region{}
	}
	return sdk.Region{Memory: s.Storage.Segment.Memory, Offset: s.Storage.Offset + s.Offset, Size: s.Size}
}

// Access returns s as package order knows it, for an operation that uses the bytes in the given mode.
func (s Span) Access(mode damage.Mode) order.Access {
	return order.Access{Resource: &s.Storage.Resource, Owner: s.Storage, Offset: s.Offset, Size: s.Size, Mode: mode}
}

// Bytes returns the memory of a span of pinned memory.
func (s Span) Bytes() []byte {
	if s.Size == 0 {
		return nil
	}
	r := s.Region()
	return s.Storage.Segment.Pages[r.Offset : r.Offset+r.Size : r.Offset+r.Size]
}

// Overlaps reports whether two spans of one device share a byte. Spans of different segments can share bytes too, if
// the same memory was imported twice, or was exported and then imported.
func (s Span) Overlaps(other Span) bool {
	a, b := s.Region(), other.Region()
	if a.Size == 0 || b.Size == 0 {
		return false
	}
	if a.Memory != b.Memory {
		ours, theirs := s.Storage.Segment.knownAddress(), other.Storage.Segment.knownAddress()
		if ours == 0 || theirs == 0 {
			return false
		}
		b.Offset += int64(theirs - ours)
	}
	return a.Offset < b.Offset+b.Size && b.Offset < a.Offset+a.Size
}

// Check returns an error if any byte of s is known to be damaged. It calls no driver.
func (s Span) Check() error { return s.Storage.Ledger.Check(s.Offset, s.Offset+s.Size) }

// Verify is Check for a caller that has waited for the work on s, and is about to hand the bytes to the program. It
// also finds a failure that no wait has reported yet, and may block briefly for that. The caller has entered the device.
func (s Span) Verify(ctx context.Context) error {
	return s.Storage.Device().Verify(ctx, s.Access(damage.Reads))
}

// BeginWrite is [order.Device.BeginWrite] for the bytes of s.
func (s Span) BeginWrite(mode damage.Mode) (order.Write, error) {
	return s.Storage.Device().BeginWrite(s.Access(mode))
}

// PrepareMove is [damage.Ledger.PrepareMove] for the bytes of s.
func (s Span) PrepareMove() (moved func(), _ error) {
	return s.Storage.Ledger.PrepareMove(s.Offset, s.Offset+s.Size)
}

package order

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
)

// Access is the use of a resource by one operation.
type Access struct {
	// Span is the bytes that the operation uses. It is empty for a module or a graph, and for memory that a graph keeps.
	Span
	resource *resource
	// owner is the storage, module or graph that the resource is part of.
	owner interface{ Release() }
	mode  damage.Mode
	// assumed is set if the work is out of the host's sight, and may well only read. Read-only memory lets it pass.
	assumed bool
}

// Access returns the span as something that an operation uses in that way.
func (s Span) Access(mode damage.Mode) Access {
	return Access{Span: s, resource: &s.Storage.resource, owner: s.Storage, mode: mode}
}

func (a *Access) writes() bool { return a.mode&damage.Writes != 0 }

func (a *Access) knownWrite() bool { return a.writes() && !a.assumed }

// with returns the access that a graph keeps for both a and an earlier one to the same resource. It has no
// bytes, since the graph's script knows those.
func (a Access) with(earlier Access) Access {
	a.assumed = !a.knownWrite() && !earlier.knownWrite()
	a.mode |= earlier.mode
	a.Size = 0
	return a
}

func releaseAll(accesses []Access) {
	for _, a := range accesses {
		a.owner.Release()
	}
}

// appendUses appends the bytes that the accesses use, as the journal knows them.
func appendUses(uses []damage.Use, accesses []Access) []damage.Use {
	for i := range accesses {
		if a := &accesses[i]; a.Size > 0 {
			uses = a.Storage.ledger.AppendUses(uses, a.Offset, a.Offset+a.Size, a.mode)
		}
	}
	return uses
}

func (s Span) uses(mode damage.Mode) []damage.Use {
	return s.Storage.ledger.AppendUses(nil, s.Offset, s.Offset+s.Size, mode)
}

// Check returns an error if any byte of the span is known to be damaged. It calls no driver.
func (s Span) Check() error { return s.Storage.ledger.Check(s.Offset, s.Offset+s.Size) }

// Verify is Check for a caller that has waited for the span, and is about to hand its bytes to the program. It
// also finds a failure that no wait has reported yet. It may block briefly. The caller has entered the device.
func (s Span) Verify(ctx context.Context) error {
	if err := s.Storage.Device().awaitClaims(ctx, nil); err != nil {
		return err
	}
	// The program may know by its own means, such as a callback, that another stream has written the bytes.
	var room [4]position
	for _, p := range s.Storage.pendingWrites(room[:0]) {
		p.poll()
	}
	s.Storage.hearOfSignals()
	return s.Check()
}

// PrepareMove is [damage.Ledger.PrepareMove] for the span.
func (s Span) PrepareMove() (moved func(), _ error) {
	return s.Storage.ledger.PrepareMove(s.Offset, s.Offset+s.Size)
}

// Write is a write that is not one queued operation, such as an upload in pieces.
type Write struct {
	storage *Storage
	ticket  ticket
}

// BeginWrite announces such a write, unless the memory is read-only. Until it ends, a seal waits for it, and a
// loss tears the whole span. mode is [damage.Writes] if the write is made of operations that the journal sees.
func (s Span) BeginWrite(mode damage.Mode) (Write, error) {
	st := s.Storage
	st.writing.Add(1) // A seal that comes after the check below must see this.
	ticket, err := ticket(0), st.refuseWrite(false)
	if err == nil {
		ticket, err = st.Device().addUnfinished(nil, s.uses(mode)...)
	}
	if err != nil {
		st.writing.Add(-1)
	}
	return Write{st, ticket}, err
}

// End ends the write.
func (w Write) End() {
	w.storage.Device().finish(w.ticket, 0, nil)
	w.storage.writing.Add(-1)
}

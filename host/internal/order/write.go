package order

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/sdk"
)

// WriteState says whether work may write a resource. Only durable memory is ever in another state than Writable.
type WriteState uint32

const (
	// Writable memory takes any write.
	Writable WriteState = iota
	// StandingBy memory belongs to a spare, and becomes writable when the spare takes over. Until then, only captured
	// work may write it, since captured work does not run yet.
	StandingBy
	// Sealing memory takes no new writes, while the writes that are under way finish.
	Sealing
	// Sealed memory is read-only for good.
	Sealed
)

// SetWriteState changes which writes to r are refused from now on.
func (r *Resource) SetWriteState(state WriteState) { r.writeState.Store(uint32(state)) }

// IsSealed reports whether r takes no more writes, now or later.
func (r *Resource) IsSealed() bool { return WriteState(r.writeState.Load()) >= Sealing }

// RefuseWrite returns an error if r must not be written now. captured says whether the write would only be captured.
func (r *Resource) RefuseWrite(captured bool) error {
	switch state := WriteState(r.writeState.Load()); {
	case state >= Sealing:
		return sdk.Errorf(sdk.ErrReadOnly, "the durable memory is sealed")
	case state == StandingBy && !captured:
		return sdk.Errorf(sdk.ErrReadOnly, "a spare cannot write durable memory until it takes over")
	}
	return nil
}

// refuseWrites is RefuseWrite for every access that is known to write.
func refuseWrites(accesses []Access, captured bool) error {
	for i := range accesses {
		if r := accesses[i].Resource; accesses[i].knownWrite() && r.writeState.Load() != uint32(Writable) {
			if err := r.RefuseWrite(captured); err != nil {
				return err
			}
		}
	}
	return nil
}

// Write is a write that is not one queued operation, such as an upload in several pieces.
type Write struct {
	device   *Device
	resource *Resource
	ticket   sdk.Ticket
}

// BeginWrite announces such a write to the bytes of a, unless those are read-only. Until the caller ends the write, a
// seal waits for it, and a loss tears all its bytes. If the write is made of operations that the journal sees one by
// one, the mode of a is [damage.Writes], so that only those operations repair damage.
func (d *Device) BeginWrite(a Access) (Write, error) {
	w := Write{device: d, resource: a.Resource}
	w.resource.writing.Add(1) // A seal that comes after the check below must see this.
	err := w.resource.RefuseWrite(false)
	if err == nil {
		w.ticket, err = d.addUnfinished(nil, a.uses(a.Mode)...)
	}
	if err != nil {
		w.resource.writing.Add(-1)
	}
	return w, err
}

// End ends the write.
func (w Write) End() {
	w.device.finish(w.ticket, 0, nil)
	w.resource.writing.Add(-1)
}

// WaitForWriters blocks until all work on r has finished, and with it every write that was allowed before the caller
// began to refuse writes. The caller has entered the device.
func (d *Device) WaitForWriters(ctx context.Context, r *Resource) error {
	return d.waitForAll(ctx, r, &r.writing)
}

// waitForAll blocks until the transfers that uncounted counts have ended, and all queued work on r has finished.
func (d *Device) waitForAll(ctx context.Context, r *Resource, uncounted *atomic.Int32) error {
	d.flushLaunches() // This takes each stream's lock, so an operation that passed the check is among the uses afterwards.
	// Polling saves every transfer a signal, for the sake of a seal, which is rare.
	for uncounted.Load() > 0 {
		select {
		case <-time.After(time.Millisecond):
		case <-d.Instance.Context().Done():
			return d.Instance.Err()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return r.Wait(ctx)
}

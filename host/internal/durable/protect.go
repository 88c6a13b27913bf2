package durable

import (
	"context"
	"errors"
	"slices"

	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/sdk"
)

// The host refuses the writes to read-only memory that it knows of. A stray pointer in a kernel is a write that the
// host does not know of, so the hardware protects the memory as well.

// protectionOf returns the hardware's protection for a storage in that state.
func protectionOf(state order.WriteState) sdk.Protection {
	if state == order.Writable || state == order.Sealing {
		return sdk.ReadWrite
	}
	return sdk.ReadOnly
}

func protectionCall(op sdk.BlockingOp[sdk.Protection, struct{}], p sdk.Protection, regions ...sdk.Region) *sdk.Call {
	return &sdk.Call{Op: &op.Operation, Regions: regions, Payload: plain.Bytes(&p)}
}

// Protect has the backend of d change the protection of an allocation that was placed, or opened from a descriptor.
func Protect(ctx context.Context, d *order.Device, allocation sdk.Memory, p sdk.Protection) error {
	if err := needPlacement(d); err != nil {
		return err
	}
	return d.Driver.Invoke(ctx, protectionCall(sdk.OpProtect, p, sdk.Region{Memory: allocation, Size: 1}))
}

// protect puts st into that state, with the matching protection in the backend and wherever this process has mapped st.
func protect(st *memory.Storage, state order.WriteState) error {
	d, seg := st.Device(), st.Segment
	seg.Mapping.Lock()
	defer seg.Mapping.Unlock()
	if p := protectionOf(state); p != seg.Mapping.Protection {
		if placedIn(seg) != nil {
			if err := Protect(d.Instance.Context(), d, seg.Memory, p); err != nil {
				return err
			}
		}
		if seg.Mapping.Protect != nil {
			if err := seg.Mapping.Protect(p); err != nil {
				return err
			}
		}
		seg.Mapping.Protection = p
	}
	st.SetWriteState(state)
	return nil
}

// leftMapping is durable memory as a lost device had it. Such a segment stays mapped in this process for as long as
// the program has a tensor or an address of it, so a seal has to protect that segment too.
type leftMapping struct {
	device  *order.Device
	segment *memory.Segment
}

// leaveBehindLocked lists the mapping of the owner that is being replaced, and forgets the mappings that are gone.
func (m *Memory) leaveBehindLocked() {
	if m.sealed {
		return
	}
	m.leftBehind = append(m.leftBehind, leftMapping{m.owner.Device(), m.owner.Segment})
	m.leftBehind = slices.DeleteFunc(m.leftBehind, func(l leftMapping) bool { return l.segment.Object.Gone() })
}

// seal makes the mapping read-only, if it is still there.
func (l leftMapping) seal(ctx context.Context) error {
	seg := l.segment
	if !seg.Object.TryJoin() {
		return nil
	}
	defer seg.Object.Release()
	seg.Mapping.Lock()
	defer seg.Mapping.Unlock()
	seg.Mapping.Protection = sdk.ReadOnly
	if seg.Mapping.Protect != nil {
		return seg.Mapping.Protect(sdk.ReadOnly)
	}
	if l.device.Instance.Isolated() || placedIn(seg) == nil {
		return nil
	}
	// The lost device was linked, so its backend's own mapping is in this process.
	err := Protect(ctx, l.device, seg.Memory, sdk.ReadOnly)
	if errors.Is(err, sdk.ErrDeviceLost) {
		return nil // A driver that refuses this call runs no more work either.
	}
	return err
}

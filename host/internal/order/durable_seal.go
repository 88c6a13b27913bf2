package order

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/sdk"
)

// access says whether work may write a storage. Only durable memory has any but the first.
type access uint32

const (
	writable access = iota
	// standingBy memory becomes writable when its spare takes over, so a capture may write it.
	standingBy
	// sealing memory takes no new writes, and is still writable for those that are under way.
	sealing
	sealed
)

func (a access) protection() sdk.Protection {
	if a == writable || a == sealing {
		return sdk.ReadWrite
	}
	return sdk.ReadOnly
}

// accessLocked returns the access that the memory's owner has.
func (m *Durable) accessLocked() access {
	switch {
	case m.sealed:
		return sealed
	case m.sealing:
		return sealing
	}
	return writable
}

// Sealed reports whether r takes no more writes.
func (r *resource) Sealed() bool { return access(r.access.Load()) >= sealing }

// refuseWrite says why r must not be written, if so.
func (r *resource) refuseWrite(captured bool) error {
	switch a := access(r.access.Load()); {
	case a >= sealing:
		return sdk.Errorf(sdk.ErrReadOnly, "the durable memory is sealed")
	case a == standingBy && !captured:
		return sdk.Errorf(sdk.ErrReadOnly, "a spare cannot write durable memory until it takes over")
	}
	return nil
}

func refuseWrites(accesses []Access, captured bool) error {
	for i := range accesses {
		if r := accesses[i].resource; accesses[i].knownWrite() && r.access.Load() != uint32(writable) {
			if err := r.refuseWrite(captured); err != nil {
				return err
			}
		}
	}
	return nil
}

func protectionCall(op sdk.BlockingOp[sdk.Protection, struct{}], p sdk.Protection, regions ...sdk.Region) *sdk.Call {
	return &sdk.Call{Op: &op.Operation, Regions: regions, Payload: plain.Bytes(&p)}
}

// Protect changes the protection of an allocation that was placed, or opened from a file.
func (d *Device) Protect(m sdk.Memory, p sdk.Protection) error {
	if err := d.placesMemory(); err != nil {
		return err
	}
	return d.Driver.Invoke(d.Instance.Context(), protectionCall(sdk.OpProtect, p, sdk.Region{Memory: m, Size: 1}))
}

// protect gives st that access, in the backend and wherever this process has it mapped.
func (st *Storage) protect(a access) error {
	seg := st.Segment
	seg.Mapping.Lock()
	defer seg.Mapping.Unlock()
	if p := a.protection(); p != seg.Mapping.Protection {
		if seg.placed != nil {
			if err := st.Device().Protect(seg.Memory, p); err != nil {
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
	st.access.Store(uint32(a))
	return nil
}

// leftMapping is durable memory on a device that is lost. It stays mapped in this process for as long
// as a tensor or an address of it is in use.
type leftMapping struct {
	dev *Device
	seg *Segment
}

// leaveBehindLocked lists the owner's mapping, and forgets those that are gone.
func (m *Durable) leaveBehindLocked() {
	if m.sealed {
		return
	}
	m.leftBehind = append(m.leftBehind, leftMapping{m.owner.Device(), m.owner.Segment})
	m.leftBehind = slices.DeleteFunc(m.leftBehind, func(l leftMapping) bool { return l.seg.object.Gone() })
}

// seal makes the mapping read-only, if it is still there. A linked backend's own mapping is in this process too.
func (l leftMapping) seal(ctx context.Context) error {
	if !l.seg.object.TryJoin() {
		return nil
	}
	defer l.seg.object.Release()
	l.seg.Mapping.Lock()
	defer l.seg.Mapping.Unlock()
	l.seg.Mapping.Protection = sdk.ReadOnly
	if l.seg.Mapping.Protect != nil {
		return l.seg.Mapping.Protect(sdk.ReadOnly)
	}
	if l.dev.Instance.Isolated() || l.seg.placed == nil {
		return nil
	}
	err := l.dev.Driver.Invoke(ctx, protectionCall(sdk.OpProtect, sdk.ReadOnly, sdk.Region{Memory: l.seg.Memory, Size: 1}))
	if errors.Is(err, sdk.ErrDeviceLost) {
		return nil // Its driver takes no work either.
	}
	return err
}

// waitForWriters blocks until every write that BeginWrite announced has ended. It polls, which spares
// each upload a signal for the sake of a rare seal.
func (st *Storage) waitForWriters(ctx context.Context) error {
	for inst := st.Device().Instance; st.writing.Load() > 0; {
		select {
		case <-time.After(time.Millisecond):
		case <-inst.Context().Done():
			return inst.Err()
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// Seal refuses writes from now on, blocks until the earlier ones have finished, and makes the memory
// read-only for good. If it fails, writes stay refused, unless the memory is damaged and so needs them.
func (m *Durable) Seal(ctx context.Context) error {
	st, err := m.beginSeal()
	if st == nil {
		return err
	}
	defer st.Release()
	if err = m.seal(ctx, st); err != nil {
		err = cmp.Or(m.giveUpSeal(), err)
	}
	return st.Device().Fail("seal", err)
}

// beginSeal refuses writes, and returns the owner, which the caller releases. That is nil if there is nothing to do.
func (m *Durable) beginSeal() (*Storage, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.owner == nil:
		return nil, errDurableClosed
	case m.sealed:
		return nil, nil
	}
	if d := m.owner.Device(); d.placesMemory() != nil {
		return nil, d.Fail("seal", d.placesMemory())
	}
	m.sealing = true
	m.owner.access.Store(uint32(sealing))
	m.owner.Retain()
	return m.owner, nil
}

// giveUpSeal allows writes again if the memory is damaged, and then returns why it is.
func (m *Durable) giveUpSeal() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.owner == nil || m.sealed {
		return nil
	}
	m.noticeLossLocked()
	err := m.record.Check(0, m.Size())
	if err != nil {
		m.sealing = false
		m.owner.access.Store(uint32(writable))
	}
	return err
}

func (m *Durable) seal(ctx context.Context, st *Storage) error {
	d := st.Device()
	if err := d.Enter(); err != nil {
		return err
	}
	defer d.Exit()
	d.noteLaunches() // It takes each stream's lock, so a write that got past the check is among the uses.
	if err := st.waitForWriters(ctx); err != nil {
		return err
	}
	if err := st.Wait(ctx); err != nil {
		return err
	}
	if err := (Span{Storage: st, Size: m.Size()}).Verify(ctx); err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.owner != st {
		return cmp.Or(d.Instance.Err(), errDurableClosed)
	}
	if !m.sealing {
		return sdk.Errorf(sdk.ErrWorkFailed, "another Seal has found the memory damaged, and has allowed writes again")
	}
	for _, l := range m.leftBehind {
		if err := l.seal(ctx); err != nil {
			return err
		}
	}
	if err := st.protect(sealed); err != nil {
		return err
	}
	m.leftBehind = nil
	m.sealed = true
	m.record.Seal()
	if m.spare != nil {
		m.spare.access.Store(uint32(sealed))
	}
	return nil
}

package durable

import (
	"cmp"
	"context"

	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/sdk"
)

// writeStateLocked returns the state that the owner's storage must have.
func (m *Memory) writeStateLocked() order.WriteState {
	switch {
	case m.sealed:
		return order.Sealed
	case m.sealing:
		return order.Sealing
	}
	return order.Writable
}

// Seal refuses writes from now on, blocks until the earlier writes have finished, and then makes the memory read-only
// for good. If Seal fails, writes stay refused, unless the memory is damaged and needs writes to repair it.
func (m *Memory) Seal(ctx context.Context) error {
	st, err := m.beginSeal()
	if st == nil {
		return err
	}
	defer st.Release()
	if err = m.finishSeal(ctx, st); err != nil {
		err = cmp.Or(m.reopenIfDamaged(), err)
	}
	return st.Device().Fail("seal", err)
}

// beginSeal refuses new writes, and returns the owner's storage, which the caller releases. The storage is nil if
// there is nothing more to do.
func (m *Memory) beginSeal() (*memory.Storage, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.owner == nil:
		return nil, errClosed
	case m.sealed:
		return nil, nil
	}
	d := m.owner.Device()
	if err := needPlacement(d); err != nil {
		return nil, d.Fail("seal", err)
	}
	m.sealing = true
	m.owner.SetWriteState(order.Sealing)
	m.owner.Retain()
	return m.owner, nil
}

// finishSeal waits for the writes that began before beginSeal, checks that they succeeded, and protects every mapping.
func (m *Memory) finishSeal(ctx context.Context, st *memory.Storage) error {
	d := st.Device()
	if err := d.Enter(); err != nil {
		return err
	}
	defer d.Exit()
	if err := d.WaitForWriters(ctx, &st.Resource); err != nil {
		return err
	}
	if err := (memory.Span{Storage: st, Size: m.Size()}).Verify(ctx); err != nil {
		return err
	}
	return d.WhileUnused(ctx, &st.Resource, func() error { return m.protectForGood(ctx, st) })
}

// protectForGood makes every mapping read-only, if st still owns the memory. No work is using st.
func (m *Memory) protectForGood(ctx context.Context, st *memory.Storage) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.owner != st {
		return cmp.Or(st.Device().Instance.Err(), errClosed)
	}
	if !m.sealing {
		return sdk.Errorf(sdk.ErrWorkFailed, "another Seal has found the memory damaged, and has allowed writes again")
	}
	for _, left := range m.leftBehind {
		if err := left.seal(ctx); err != nil {
			return err
		}
	}
	if err := protect(st, order.Sealed); err != nil {
		return err
	}
	m.leftBehind = nil
	m.sealed = true
	m.record.Seal()
	if m.spare != nil {
		m.spare.SetWriteState(order.Sealed) // The hardware protects a spare's mapping already.
	}
	return nil
}

// reopenIfDamaged is for a seal that has failed. If the memory is damaged, it allows writes again and returns the damage.
func (m *Memory) reopenIfDamaged() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.owner == nil || m.sealed {
		return nil
	}
	m.noticeEndLocked()
	err := m.record.Check(0, m.Size())
	if err != nil {
		m.sealing = false
		m.owner.SetWriteState(order.Writable)
	}
	return err
}

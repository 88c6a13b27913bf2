package host

import (
	"context"
	"sync/atomic"

	"github.com/backplane/backplane/sdk"
)

const maxSpareEvents = 256

// mark is one record of a native event. It is recorded again only while it has a
// single holder, so a waiter's mark keeps its meaning.
type mark struct {
	dev    *Device
	handle sdk.Event
	plain  bool
	entry  *entry
	refs   atomic.Int32

	position
	// capture is set if the record was captured, and so marks no real work.
	capture *capture
	doubt   *doubt
	passed  atomic.Bool
}

func (d *Device) newMark(opts sdk.EventOptions) (*mark, error) {
	plain := opts == sdk.EventOptions{}
	var m *mark
	if plain {
		d.mu.Lock()
		if n := len(d.spareEvents); n > 0 {
			m, d.spareEvents = d.spareEvents[n-1], d.spareEvents[:n-1]
		}
		d.mu.Unlock()
	}
	if m == nil {
		h, err := d.drv.NewEvent(opts)
		if err != nil {
			return nil, err
		}
		m = d.adoptMark(h)
		m.plain = plain
	}
	m.refs.Store(1)
	return m, nil
}

func (d *Device) adoptMark(h sdk.Event) *mark {
	m := &mark{dev: d, handle: h, entry: d.ledger.add(func() error { return d.drv.DestroyEvent(h) })}
	m.refs.Store(1)
	return m
}

func (m *mark) retain() *mark {
	if m != nil {
		m.refs.Add(1)
	}
	return m
}

func (m *mark) release() {
	if m == nil || m.refs.Add(-1) != 0 {
		return
	}
	d := m.dev
	d.mu.Lock()
	spare := m.plain && len(d.spareEvents) < maxSpareEvents
	if spare {
		m.position, m.capture, m.doubt = position{}, nil, nil
		d.spareEvents = append(d.spareEvents, m)
	}
	d.mu.Unlock()
	if !spare {
		m.entry.close()
	}
}

// record needs q's lock.
func (m *mark) record(q *queue, c *capture) error {
	if err := m.dev.drv.RecordEvent(m.handle, q.handle); err != nil {
		return err
	}
	m.position, m.capture, m.doubt = position{q, q.issued.Load()}, c, q.doubt.Load()
	if m.passed.Load() {
		m.passed.Store(false)
	}
	return nil
}

var errCapturedEvent = sdk.Errorf(sdk.ErrCapture, "the event was recorded in a capture, so it marks no real work")

func (m *mark) query() (bool, error) {
	if m.capture != nil {
		return false, errCapturedEvent
	}
	if m.passed.Load() {
		return true, nil
	}
	done, err := m.dev.drv.QueryEvent(m.handle)
	if done && err == nil {
		err = m.pass()
	}
	return done, err
}

func (m *mark) wait(ctx context.Context) error {
	if m.capture != nil {
		return errCapturedEvent
	}
	if m.passed.Load() {
		return nil
	}
	if err := m.dev.drv.SyncEvent(ctx, m.handle); err != nil {
		return err
	}
	return m.pass()
}

func (m *mark) pass() error {
	if err := m.doubt.outcome(); err != nil {
		return err
	}
	if err := m.q.confirm(m.seq); err != nil {
		return err
	}
	m.passed.Store(true)
	return nil
}

package host

import (
	"context"

	"github.com/backplane/backplane/sdk"
)

// waitFor makes later work on q wait for m, by the fastest way there is. The
// caller has entered both devices.
func (q *queue) waitFor(through *Stream, m *mark) error {
	d := q.dev
	direct := m.dev == d || (m.dev.inst == d.inst && d.declared.Has(sdk.CapPeer))
	if !direct && !d.declared.Has(sdk.CapGates) {
		if err := m.wait(d.inst.ctx); err != nil {
			return m.dev.fail("wait", err)
		}
	}
	return q.issue(through, nil, func(c *capture) (err error) {
		switch {
		case m.capture != nil:
			return q.join(c, m)
		case m.passed.Load():
			return nil
		case c != nil:
			return m.mustHavePassed()
		case m.dev == d:
			err = d.drv.WaitEvent(q.handle, m.handle)
		case direct:
			err = d.drv.WaitPeerEvent(q.handle, m.dev.info.Ordinal, m.handle)
		default:
			if err = q.relay(m); d.checker.Shares(m.dev.checker) {
				err = d.checker.Follow(err, q.handle, m.dev.checker, m.handle)
			}
		}
		if err != nil {
			return err
		}
		if direct && !m.doubt.harmless() {
			q.addDoubt(m.doubt)
		}
		if slot := &q.followed[m.q.id%uint64(len(q.followed))]; !slot.covers(m.q, m.seq) {
			*slot = m.position
		}
		return nil
	})
}

// mustHavePassed is for a capturing stream, which cannot wait for real work.
func (m *mark) mustHavePassed() error {
	var done bool
	var err error
	m.dev.drv.Unobtrusively(func() { done, err = m.query() })
	if !done && err == nil {
		return sdk.Errorf(sdk.ErrCapture, "a capturing stream cannot wait for unfinished work outside its capture")
	}
	return m.dev.fail("wait", err)
}

// relay holds q behind a gate until the host has seen m pass. It needs q's lock.
func (q *queue) relay(m *mark) error {
	if err := m.dev.enter(); err != nil {
		return m.dev.fail("wait", err)
	}
	gate, err := q.hold()
	if err != nil {
		m.dev.exit()
		return err
	}
	doubt := q.addDoubt(nil)
	m.retain()
	go func() {
		defer m.dev.exit()
		defer m.release()
		var err error
		m.dev.drv.Unobtrusively(func() { err = m.wait(q.dev.inst.ctx) })
		if err != nil {
			doubt.fail(sdk.Errorf(sdk.ErrWorkFailed, "the stream waited for work that failed: %w", m.dev.fail("wait", err)))
		}
		q.dev.note("wait", q.dev.openGate(gate))
	}()
	return nil
}

// Wait makes later work on s wait for the latest record of e, which may belong
// to any device. It blocks only if e belongs to another backend and s has no
// [sdk.CapGates]. Waiting for an event that was recorded in a capture makes s
// join that capture.
func (s *Stream) Wait(e *Event) error {
	const op = "wait for event"
	d := s.q.dev
	if e == nil || e.dev == nil {
		return d.fail(op, errNil("event"))
	}
	if err := s.enter(); err != nil {
		return d.fail(op, err)
	}
	defer s.exit()
	m, err := e.enter()
	if err != nil {
		return e.dev.fail(op, err)
	}
	defer e.exit(m)
	if m == nil {
		return nil
	}
	return d.fail(op, s.q.waitFor(s, m))
}

// WaitStream makes later work on s wait for the work queued on other so far. It
// is [Stream.Wait] with an event of its own.
func (s *Stream) WaitStream(other *Stream) error {
	if other == nil || other.q == nil {
		return s.q.dev.fail("wait for stream", errNil("stream"))
	}
	e := Event{dev: other.q.dev}
	defer e.Close() //nolint:errcheck // Only a second Close fails.
	if err := e.Record(other); err != nil {
		return err
	}
	return s.Wait(&e)
}

// finish blocks until no work that is known to use r is unfinished.
func (r *resource) finish(ctx context.Context) error {
	var buf [4]position
	for _, p := range r.unfinished(buf[:0]) {
		d := p.q.dev
		err := d.enter()
		if err == nil {
			err = p.q.await(ctx, p.seq)
			d.exit()
		}
		if err != nil {
			return d.fail("wait", err)
		}
	}
	return nil
}

// followAll makes later work on q wait for all known work on r.
func (q *queue) followAll(r *resource) error {
	if r.onlyOn(q) {
		return nil
	}
	var buf [4]position
	for _, p := range r.unfinished(buf[:0]) {
		if err := q.follow(p.q, p.seq); err != nil {
			return err
		}
	}
	return nil
}

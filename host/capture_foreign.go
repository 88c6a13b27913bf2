package host

import (
	"errors"
	"maps"
	"slices"

	"github.com/backplane/backplane/sdk"
)

// foreignCapture asks the driver whether other code is capturing q.
func (q *queue) foreignCapture() (*capture, error) {
	d := q.dev
	if !d.declared.Has(sdk.CapForeignCapture) {
		return nil, nil
	}
	id, err := d.drv.CaptureID(q.handle)
	if err != nil {
		return nil, err
	}
	known := q.capture.Load()
	if known != nil && (known.foreign == id || known.foreign == 0) {
		return known, nil
	}
	if known != nil {
		d.foreignEnded(known)
	}
	if id == 0 {
		return nil, nil
	}

	d.mu.Lock()
	defer d.mu.Unlock()
	c := d.foreign[id]
	if c == nil {
		c = &capture{dev: d, foreign: id, kept: map[*resource]access{}}
		release := func() { d.reclaimer.post(func() { d.releaseForeign(c) }) }
		if err := d.drv.OnGraphRelease(q.handle, release); err != nil && !errors.Is(err, sdk.ErrUnsupported) {
			return nil, err
		}
		d.foreign[id], d.unreleased = c, append(d.unreleased, c)
		d.captures.Add(1)
	}
	c.members = append(c.members, q)
	q.capture.CompareAndSwap(nil, c)
	return c, nil
}

func (d *Device) foreignEnded(c *capture) {
	d.mu.Lock()
	first := d.foreign[c.foreign] == c
	if first {
		delete(d.foreign, c.foreign)
		d.captures.Add(-1)
		for _, q := range c.members {
			q.capture.CompareAndSwap(c, nil)
		}
	}
	d.mu.Unlock()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ended = true
}

// anyCapture reports whether a capture is in progress. Nobody says when a foreign
// one ends, so it asks.
func (d *Device) anyCapture() bool {
	if d.captures.Load() == 0 {
		return false
	}
	d.mu.Lock()
	witnesses := map[*capture]*queue{}
	for c := range maps.Values(d.foreign) {
		witnesses[c] = c.members[0]
	}
	d.mu.Unlock()
	for c, q := range witnesses {
		if id, err := d.drv.CaptureID(q.handle); err != nil || id != c.foreign {
			d.foreignEnded(c)
		}
	}
	return d.captures.Load() > 0
}

func (d *Device) releaseForeign(c *capture) {
	d.mu.Lock()
	d.unreleased = slices.DeleteFunc(d.unreleased, func(other *capture) bool { return other == c })
	d.mu.Unlock()
	releaseAll(c.take())
}

// ReleaseForeignGraphs lets go of what Backplane keeps for graphs that other
// libraries captured. Call it only when all those graphs are gone and their work
// has finished. It is needed only where the vendor cannot say when a graph is
// destroyed; CUDA and ROCm 5.3 and later can.
func (d *Device) ReleaseForeignGraphs() error {
	const op = "release foreign graphs"
	if err := d.enter(); err != nil {
		return d.fail(op, err)
	}
	defer d.exit()
	if d.anyCapture() {
		return d.fail(op, sdk.Errorf(sdk.ErrCapture, "a capture is in progress"))
	}
	d.releaseForeignGraphs()
	return nil
}

func (d *Device) releaseForeignGraphs() {
	for _, c := range take(&d.mu, &d.unreleased) {
		releaseAll(c.take())
	}
}

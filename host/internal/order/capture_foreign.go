package order

import (
	"errors"
	"slices"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/sdk"
)

// foreignCapture asks the driver whether other code is capturing s, and returns that capture or nil. The first time
// that the host sees a foreign capture, it asks to be told when the capture's graph is destroyed, so that it can
// release what the graph uses.
func (s *Stream) foreignCapture() (*Capture, error) {
	d := s.Device
	if !d.Has(sdk.CapForeignCapture) {
		return nil, nil
	}
	id, err := d.Driver.CaptureID(s.Handle)
	if err != nil {
		return nil, err
	}
	known := s.capture.Load()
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
		c = &Capture{dev: d, foreign: id, kept: map[*Resource]Access{}, Script: new(damage.Script)}
		release := func() { d.disposer.add(func() { d.releaseForeign(c) }) }
		if err := d.Driver.OnGraphRelease(s.Handle, release); err != nil && !errors.Is(err, sdk.ErrUnsupported) {
			return nil, err
		}
		d.foreign[id], d.unreleased = c, append(d.unreleased, c)
		d.captures.Add(1)
	}
	c.members = append(c.members, s)
	s.capture.CompareAndSwap(nil, c)
	return c, nil
}

// NoticeForeignCapture is for a stream that another library has just made wait for a stream of its own. If that
// library's stream is capturing, the wait has pulled s into the capture, and the host has to know.
func (s *Stream) NoticeForeignCapture() {
	if s.capture.Load() != nil {
		return
	}
	if c, _ := s.foreignCapture(); c != nil { // A failure shows in the next call on the stream.
		s.exposed.Store(true)
	}
}

// foreignEnded takes a foreign capture that is over off the device's and the streams' books. What it keeps stays until
// its graph is released.
func (d *Device) foreignEnded(c *Capture) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if c.ended.Swap(true) {
		return
	}
	delete(d.foreign, c.foreign)
	d.captures.Add(-1)
	for _, s := range c.members {
		s.capture.CompareAndSwap(c, nil)
	}
}

// MayBeCapturing is false if no capture is in progress on the device. Unlike AnyCapture, it calls no driver.
func (d *Device) MayBeCapturing() bool { return d.captures.Load() > 0 }

// AnyCapture reports whether a capture is in progress on the device. Nobody tells the host when a foreign capture ends,
// so AnyCapture asks the driver about each. The caller has entered the device.
func (d *Device) AnyCapture() bool {
	if d.captures.Load() == 0 {
		return false
	}
	d.mu.Lock()
	witnesses := map[*Capture]*Stream{}
	for _, c := range d.foreign {
		witnesses[c] = c.members[0]
	}
	d.mu.Unlock()
	for c, s := range witnesses {
		if id, err := d.Driver.CaptureID(s.Handle); err != nil || id != c.foreign {
			d.foreignEnded(c)
		}
	}
	return d.captures.Load() > 0
}

// releaseForeign releases what a foreign capture keeps, once the driver has said that the capture's graph is gone.
func (d *Device) releaseForeign(c *Capture) {
	d.mu.Lock()
	d.unreleased = slices.DeleteFunc(d.unreleased, func(other *Capture) bool { return other == c })
	d.mu.Unlock()
	c.discard()
}

// ReleaseForeignGraphs releases what the host keeps for all the graphs that other libraries have captured. The caller
// has entered the device.
func (d *Device) ReleaseForeignGraphs() error {
	if d.AnyCapture() {
		return sdk.Errorf(sdk.ErrCapture, "a capture is in progress")
	}
	d.releaseForeignGraphs()
	return nil
}

func (d *Device) releaseForeignGraphs() {
	d.mu.Lock()
	captures := d.unreleased
	d.unreleased = nil
	d.mu.Unlock()
	for _, c := range captures {
		c.discard()
	}
}

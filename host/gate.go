package host

import (
	"errors"
	"sync/atomic"

	"github.com/backplane/backplane/sdk"
)

// Gate holds a stream still until the host releases it.
type Gate struct {
	dev      *Device
	handle   sdk.Gate
	released atomic.Bool
}

// Hold makes later work on s wait until the gate is released, which the caller
// must see to. It needs [sdk.CapGates] and cannot be captured. On a GPU, loading
// or unloading a module and emptying the cache may wait for a held stream.
func (s *Stream) Hold() (*Gate, error) {
	const op = "hold"
	d := s.q.dev
	if err := d.need(sdk.CapGates); err != nil {
		return nil, d.fail(op, err)
	}
	g := &Gate{dev: d}
	err := s.q.issue(s, nil, func(c *capture) (err error) {
		if c != nil {
			return errCapturing("a gate")
		}
		g.handle, err = s.q.hold()
		return err
	})
	if err != nil {
		return nil, d.fail(op, err)
	}
	return g, nil
}

// Release lets the stream go on. It does not block.
func (g *Gate) Release() error {
	const op = "release gate"
	if g.released.Swap(true) {
		return g.dev.fail(op, errClosed("gate"))
	}
	return g.dev.fail(op, g.dev.openGate(g.handle))
}

func (q *queue) hold() (sdk.Gate, error) {
	g, err := q.dev.drv.Hold(q.handle)
	if err == nil {
		q.dev.gates.Put(g, struct{}{})
	}
	return g, err
}

func (d *Device) openGate(g sdk.Gate) error {
	if err := d.enter(); err != nil {
		return err // Closing the device opens its gates.
	}
	defer d.exit()
	if _, closed := d.gates.Remove(g); !closed {
		return nil
	}
	return d.drv.Release(g)
}

func (d *Device) openGates() (err error) {
	for g := range d.gates.Drain() {
		err = errors.Join(err, d.drv.Release(g))
	}
	return err
}

package host

import (
	"cmp"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/order"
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
// or unloading a module, a library call that loads its kernel, allocating or resizing
// a growing buffer, and emptying the cache may wait for a held stream, and
// queuing about [sdk.PropQueueDepth] operations behind the gate waits for its release.
func (s *Stream) Hold() (*Gate, error) {
	g := &Gate{dev: s.dev}
	err := cmp.Or(s.dev.need(sdk.CapGates), s.checkOpen())
	if err == nil {
		g.handle, err = s.core.Hold(s.dev.lifetime)
	}
	if err != nil {
		return nil, s.dev.fail("hold", err)
	}
	return g, nil
}

// Release lets the stream go on. It does not block.
func (g *Gate) Release() error {
	const op = "release gate"
	if g.released.Swap(true) {
		return g.dev.fail(op, order.ErrClosed("gate"))
	}
	return g.dev.fail(op, g.dev.core.OpenGate(g.handle))
}

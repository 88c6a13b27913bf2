package host

import (
	"cmp"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/sdk"
)

// Gate is a point in a stream that the stream cannot pass until the program releases the gate.
type Gate struct {
	dev      *Device
	handle   sdk.Gate
	released atomic.Bool
}

// Hold puts a gate into s, so that later work on s waits. The caller must release the gate. Hold needs [sdk.CapGates],
// and cannot be captured.
//
// A goroutine that has yet to release a gate must avoid calls that wait for the held stream. On a GPU, those may
// include loading or unloading a module, a library call that loads its kernel, allocating or resizing a growing buffer,
// and emptying the cache. Queuing about [sdk.PropQueueDepth] operations behind the gate blocks too.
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

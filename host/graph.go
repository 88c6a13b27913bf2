package host

import (
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/order"
)

// Graph is captured work that can be replayed any number of times. It keeps the buffers and the modules that its work
// uses, so the program may close their handles.
type Graph struct {
	dev  *Device
	core *graph.Graph
}

// retainOn checks that g can be used on d, and takes a reference to it. The caller releases g.core.
func (g *Graph) retainOn(d *Device) error {
	switch {
	case g == nil || g.core == nil:
		return errNil("graph")
	case g.dev != d:
		return d.errForeign("graph", g.dev)
	case !g.core.TryRetain():
		return order.ErrClosed("graph")
	}
	return nil
}

// Replay queues one run of g, which must have been captured on the stream's device. The run comes after all earlier
// replays of g, even those on other streams, because they share g's temporaries. Replay is refused if [Buffer.Resize]
// has moved a buffer that g uses.
func (s *Stream) Replay(g *Graph) error { return s.dev.fail("replay", s.replay(g)) }

func (s *Stream) replay(g *Graph) error {
	if err := g.retainOn(s.dev); err != nil {
		return err
	}
	defer g.core.Release()
	if err := s.checkOpen(); err != nil {
		return err
	}
	return g.core.Replay(s.dev.lifetime, s.core)
}

// Close releases the graph and everything that it keeps, once its replays have finished. It does not block.
func (g *Graph) Close() error {
	if g == nil || g.core == nil {
		return errNil("graph")
	}
	if !g.core.Close() {
		return g.dev.fail("close graph", order.ErrClosed("graph"))
	}
	return nil
}

package host

import (
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/order"
)

// GraphPool is memory that several graphs share for their temporaries, as when a server has a graph for each
// batch size. Their replays take turns, on whichever streams.
//
// A temporary is a buffer that is allocated in a capture and closed in it. A buffer that is still open when its
// capture ends gets memory of its own, so an input or a result is safe from the pool's other graphs.
type GraphPool struct {
	dev  *Device
	core *graph.Pool
}

// NewGraphPool returns an empty pool, which the caller closes. It does not block.
func (d *Device) NewGraphPool() *GraphPool { return &GraphPool{d, graph.NewPool()} }

// Close gives up the memory that no graph uses. Its graphs stay valid. It does not block.
func (p *GraphPool) Close() error {
	if p == nil || p.core == nil {
		return errNil("graph pool")
	}
	if !p.core.Close() {
		return p.dev.fail("close graph pool", order.ErrClosed("graph pool"))
	}
	return nil
}

// BeginCaptureIn is [Stream.BeginCapture] with the allocations on s coming from p. One capture at a
// time can use a pool.
func (s *Stream) BeginCaptureIn(p *GraphPool) error {
	switch {
	case p == nil || p.core == nil:
		return s.dev.fail("begin capture", errNil("graph pool"))
	case p.dev != s.dev:
		return s.dev.fail("begin capture", s.dev.errForeign("graph pool", p.dev))
	}
	return s.beginCapture(p.core)
}

// CaptureIn is [Stream.Capture] with the allocations on s coming from p.
func (s *Stream) CaptureIn(p *GraphPool, fn func() error) (*Graph, error) {
	return s.capture(func() error { return s.BeginCaptureIn(p) }, fn)
}

package host

import (
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/order"
)

// GraphPool is memory that several graphs share for their temporaries, as when a server has one graph for each batch
// size. The replays of all those graphs take turns, even on different streams.
//
// A temporary is a buffer that is allocated in a capture and closed again in that capture. A buffer that is still open
// when its capture ends gets memory of its own, so the pool's other graphs cannot change an input or a result.
type GraphPool struct {
	dev  *Device
	core *graph.Pool
}

// NewGraphPool returns an empty pool, which the caller closes. It does not block.
func (d *Device) NewGraphPool() *GraphPool { return &GraphPool{d, graph.NewPool()} }

// Close gives up the pool's memory that no graph uses. The pool's graphs stay valid. Close does not block.
func (p *GraphPool) Close() error {
	if p == nil || p.core == nil {
		return errNil("graph pool")
	}
	if !p.core.Close() {
		return p.dev.fail("close graph pool", order.ErrClosed("graph pool"))
	}
	return nil
}

// BeginCaptureIn is [Stream.BeginCapture] for a capture whose temporaries come from p. Only one capture at a time can
// use a pool.
func (s *Stream) BeginCaptureIn(p *GraphPool) error {
	switch {
	case p == nil || p.core == nil:
		return s.dev.fail("begin capture", errNil("graph pool"))
	case p.dev != s.dev:
		return s.dev.fail("begin capture", s.dev.errForeign("graph pool", p.dev))
	}
	return s.beginCapture(p.core)
}

// CaptureIn is [Stream.Capture] for a capture whose temporaries come from p.
func (s *Stream) CaptureIn(p *GraphPool, fn func() error) (*Graph, error) {
	return s.capture(func() error { return s.BeginCaptureIn(p) }, fn)
}

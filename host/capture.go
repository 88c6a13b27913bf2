package host

import (
	"cmp"

	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/sdk"
)

// IsCapturing reports whether work queued on s is being captured, by Backplane
// or by the stream's owner.
func (s *Stream) IsCapturing() (capturing bool, err error) {
	err = s.with("is capturing", func() (err error) {
		capturing, err = s.core.IsCapturing()
		return err
	})
	return capturing, err
}

// BeginCapture makes s record copies, fills and launches instead of
// running them, until [Stream.EndCapture]. Other streams join by waiting for an
// event recorded in the capture, and s must wait for them before it ends. A call
// that cannot be captured is refused and leaves the capture valid. It needs
// [sdk.CapCapture].
//
// A buffer that is allocated on s and closed in the capture gives its memory to a
// later one whose first use only writes it: a fill, a copy, or an [sdk.Out] argument.
// A buffer that is still open when the capture ends shares its memory with nothing that
// could change it. See also [Stream.BeginCaptureIn].
func (s *Stream) BeginCapture() error { return s.beginCapture(nil) }

func (s *Stream) beginCapture(pool *graph.Pool) error {
	err := cmp.Or(s.dev.need(sdk.CapCapture), s.checkOpen())
	if err == nil {
		err = graph.BeginCapture(s.core, &s.dev.core.Memory, pool)
	}
	return s.dev.fail("begin capture", err)
}

// EndCapture ends the capture that began on s and returns its graph, which the
// caller closes. If it fails, the capture is over all the same, and every stream
// and buffer is usable.
//
// If a buffer has to leave the memory of a temporary, EndCapture hands the captured work to the
// backend a second time, with the new address. Library calls are then made again too.
func (s *Stream) EndCapture() (g *Graph, err error) {
	err = s.with("end capture", func() error {
		captured, err := graph.EndCapture(s.core)
		if err == nil {
			g = &Graph{dev: s.dev, core: captured}
		}
		return err
	})
	return g, err
}

// Capture returns the graph of the work that fn queues, which the caller closes.
// The capture is ended and discarded if fn fails or panics.
func (s *Stream) Capture(fn func() error) (*Graph, error) { return s.capture(s.BeginCapture, fn) }

func (s *Stream) capture(begin, fn func() error) (*Graph, error) {
	if fn == nil {
		return nil, s.dev.fail("capture", errNil("function"))
	}
	if err := begin(); err != nil {
		return nil, err
	}
	finished := false
	defer func() {
		if !finished && s.enter() == nil {
			s.core.AbandonCapture()
			s.exit()
		}
	}()
	if err := fn(); err != nil {
		return nil, err
	}
	finished = true
	return s.EndCapture()
}

// ReleaseForeignGraphs lets go of what Backplane keeps for graphs that other
// libraries captured. Call it only when all those graphs are gone and their work
// has finished. It is needed only where the vendor cannot say when a graph is
// destroyed; CUDA and ROCm 5.3 and later can.
func (d *Device) ReleaseForeignGraphs() error {
	return d.with("release foreign graphs", 0, d.core.ReleaseForeignGraphs)
}

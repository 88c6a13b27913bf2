package host

import (
	"cmp"

	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/sdk"
)

// IsCapturing reports whether work that is queued on s would be captured, either by Backplane or by the library that
// owns the stream. It does not block.
func (s *Stream) IsCapturing() (capturing bool, err error) {
	err = s.with("is capturing", func() (err error) {
		capturing, err = s.core.IsCapturing()
		return err
	})
	return capturing, err
}

// BeginCapture makes s record its copies, fills and launches instead of running them, until [Stream.EndCapture].
// Another stream joins the capture by waiting for an event that was recorded in the capture. s must wait for every such
// stream before the capture ends. A call that cannot be captured is refused, and leaves the capture valid. BeginCapture
// needs [sdk.CapCapture].
//
// A buffer that is allocated on s and closed again during the capture is a temporary. A later buffer gets a temporary's
// memory if the first use of that later buffer only writes it: a fill, a copy, or an [sdk.Out] argument. A buffer that
// is still open when the capture ends shares its memory with nothing that could change it. To share temporaries among
// several graphs, see [Stream.BeginCaptureIn].
func (s *Stream) BeginCapture() error { return s.beginCapture(nil) }

func (s *Stream) beginCapture(pool *graph.Pool) error {
	err := cmp.Or(s.dev.need(sdk.CapCapture), s.checkOpen())
	if err == nil {
		err = graph.BeginCapture(s.core, &s.dev.core.Memory, pool)
	}
	return s.dev.fail("begin capture", err)
}

// EndCapture ends the capture that began on s, and returns its graph, which the caller closes. If EndCapture fails, the
// capture is over all the same, and every stream and buffer is usable again.
//
// A buffer that is still open may have been given a temporary's memory, and then has to move. In that case EndCapture
// hands the captured work to the backend a second time, with the new address, and library calls are made again too.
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

// Capture captures the work that fn queues on s, and returns its graph, which the caller closes. If fn fails or panics,
// the capture is ended and discarded.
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

// ReleaseForeignGraphs releases the memory and the modules that Backplane keeps for graphs which other libraries have
// captured. Call it only when all those graphs are destroyed and their work has finished. It is needed only if the
// vendor's runtime cannot say when a graph is destroyed. CUDA can, and so can ROCm from 5.3 on.
func (d *Device) ReleaseForeignGraphs() error {
	return d.with("release foreign graphs", 0, d.core.ReleaseForeignGraphs)
}

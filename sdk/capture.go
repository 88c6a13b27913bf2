package sdk

// Graph is the handle of captured work. Each run of a graph is called a replay.
type Graph uint64

// Capturer is a device that can record queued work into a graph, so that a program can later queue all of that work
// with one call.
//
// Between BeginCapture and EndCapture, copies, fills and launches on the stream are recorded and do not run. Another
// stream joins the capture by waiting for an event that was recorded in the capture. The stream on which the capture
// began must wait for each stream that joined, before the capture ends. BeginCapture and EndCapture may come from
// different threads. A capture has room for at least 16 streams that join, and a wait beyond its room gives [ErrCapture].
type Capturer interface {
	// BeginCapture starts recording on s.
	BeginCapture(s Stream) error
	// EndCapture ends the capture that began on s. The capture ends for every stream in it, also when EndCapture fails.
	// If s has not waited for a stream that joined, the error is [ErrCapture]. The caller owns the graph until
	// DestroyGraph.
	EndCapture(s Stream) (Graph, error)
	// LaunchGraph queues one run of g on s.
	LaunchGraph(s Stream, g Graph) error
	// DestroyGraph releases g.
	DestroyGraph(g Graph) error
}

// ForeignCapturer is a device that gets along with captures which other libraries in the process, such as PyTorch,
// began.
type ForeignCapturer interface {
	// CaptureID returns a number for the capture that s is in, or zero if s is not capturing.
	CaptureID(s Stream) (uint64, error)
	// OnGraphRelease keeps fn, and calls it when the graph that s is capturing and all instances of that graph are gone.
	// fn does not block or call the backend. If the vendor's library cannot tell when that is, the error is
	// [ErrUnsupported].
	OnGraphRelease(s Stream, fn func()) error
	// Unobtrusively runs fn in such a way that the calls which fn makes to the device, on this goroutine, cannot ruin a
	// capture of other streams.
	Unobtrusively(fn func())
}

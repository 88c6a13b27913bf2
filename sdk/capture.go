package sdk

// Graph is the handle of captured work that can run again and again.
type Graph uint64

// Capturer records queued work into graphs.
//
// Between BeginCapture and EndCapture, copies, fills and launches on the stream
// are recorded and do not run. A stream that waits for an event recorded in the
// capture joins it, and the first stream must wait for it before the end. The
// two calls may come from different threads.
type Capturer interface {
	// BeginCapture starts recording on s.
	BeginCapture(s Stream) error
	// EndCapture ends the capture that began on s, for every stream in it, also
	// when it fails. A stream that was not waited for gives [ErrCapture].
	EndCapture(s Stream) (Graph, error)
	// LaunchGraph queues one run of g on s.
	LaunchGraph(s Stream, g Graph) error
	// DestroyGraph releases g.
	DestroyGraph(g Graph) error
}

// ForeignCapturer gets along with captures that other libraries began.
type ForeignCapturer interface {
	// CaptureID returns a number for the capture that s is in, or zero.
	CaptureID(s Stream) (uint64, error)
	// OnGraphRelease keeps fn, and calls it when the graph that s is capturing
	// and all its instances are gone. fn does not block or call the backend. A
	// library that cannot tell returns [ErrUnsupported].
	OnGraphRelease(s Stream, fn func()) error
	// Unobtrusively runs fn so that the calls it makes to the device, on this
	// goroutine, cannot ruin a capture of other streams.
	Unobtrusively(fn func())
}

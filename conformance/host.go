package conformance

import (
	"context"
	"errors"
	"io"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// hostTrial is one run of a case on the public API. Closing its runtime releases
// whatever the case made, which the check for leaks then confirms.
type hostTrial struct {
	*host.Device
	backend *trial
	ctx     context.Context // A trial is one call.
	runtime *host.Runtime
}

func (t *trial) onHost() *hostTrial {
	runtime := get(t.subject.newRuntime())
	t.atEnd(release, func() { ok(runtime.Close()) })
	return &hostTrial{Device: get(runtime.Device(t.ctx, t.subject.name+":0")), backend: t, ctx: t.ctx, runtime: runtime}
}

func (h *hostTrial) peer() *hostTrial {
	return &hostTrial{Device: get(h.runtime.Device(h.ctx, h.Info().Backend+":1")), backend: h.backend, ctx: h.ctx, runtime: h.runtime}
}

// stranger is the same device in another runtime, which to the host is another backend.
func (h *hostTrial) stranger() *hostTrial { return h.backend.onHost() }

// closing closes c at the end of the case, unless the case has.
func closing[C io.Closer](h *hostTrial, c C) C {
	h.backend.atEnd(settle, func() {
		if err := c.Close(); !errors.Is(err, sdk.ErrClosed) {
			ok(err)
		}
	})
	return c
}

func (h *hostTrial) stream() *host.Stream { return get(h.NewStream(nil)) }

func (h *hostTrial) event() *host.Event { return get(h.NewEvent(nil)) }

func (h *hostTrial) recorded(s *host.Stream) *host.Event {
	e := h.event()
	ok(e.Record(s))
	return e
}

func (h *hostTrial) alloc(s *host.Stream, size int64) *host.Buffer {
	return closing(h, get(s.Alloc(size)))
}

func (h *hostTrial) holding(s *host.Stream, data []byte) *host.Buffer {
	b := h.alloc(s, int64(len(data)))
	ok(s.Upload(h.ctx, b, data))
	h.sync(s)
	return b
}

func (h *hostTrial) zeroed(s *host.Stream) *host.Buffer { return h.holding(s, make([]byte, small)) }

func (h *hostTrial) sync(s *host.Stream) { ok(s.Synchronize(h.ctx)) }

func (h *hostTrial) holds(s *host.Stream, what string, m host.Memory, want []byte) {
	got := unlike(want)
	ok(s.Download(h.ctx, got, m))
	same(what, got, want)
}

// usable checks that s still works.
func (h *hostTrial) usable(s *host.Stream) {
	h.holds(s, "a later buffer", h.holding(s, noise(small, 9)), noise(small, 9))
}

func (h *hostTrial) hold(s *host.Stream) (open func()) {
	g := get(s.Hold())
	return h.backend.atEnd(unblock, func() { ok(g.Release()) })
}

func (h *hostTrial) blocked(s *host.Stream, why string) {
	err := briefly(h.ctx, s.Synchronize)
	expect(err != nil, "the stream finished although %s", why)
	refused("a wait that ran out of time", err, context.DeadlineExceeded)
}

func (h *hostTrial) kernel(name string) (*host.Kernel, *host.Module) {
	m := get(h.LoadModule(h.ctx, sdk.Source{Format: "none-such", Code: []byte{1}}, get(h.backend.Probes())))
	return get(m.Kernel(name, signatures[name]...)), m
}

var overArray = host.Threads(probeElements)

// hostRule is rule for a case that runs on the public API.
func hostRule(id string, needs sdk.Capabilities, text string, run func(*hostTrial)) Case {
	return rule("host."+id, needs, text, func(t *trial) { run(t.onHost()) })
}

func (h *hostTrial) capture(s *host.Stream, queue func()) *host.Graph {
	return closing(h, get(s.Capture(func() error { queue(); return nil })))
}

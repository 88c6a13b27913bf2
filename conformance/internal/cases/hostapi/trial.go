package hostapi

import (
	"context"
	"errors"
	"io"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// hostTrial is one run of a case on the public API. closing its runtime releases
// whatever the case made, which the check for leaks then confirms.
type hostTrial struct {
	*host.Device
	backend *harness.Trial
	ctx     context.Context // A trial is one call.
	runtime *host.Runtime
}

func onHost(t *harness.Trial) *hostTrial {
	runtime := check.Get(t.Subject.NewRuntime())
	t.AtEnd(harness.Release, func() { check.OK(runtime.Close()) })
	return &hostTrial{Device: check.Get(runtime.Device(t.Ctx, t.Subject.Name+":0")), backend: t, ctx: t.Ctx, runtime: runtime}
}

func (h *hostTrial) peer() *hostTrial {
	return &hostTrial{Device: check.Get(h.runtime.Device(h.ctx, h.Info().Backend+":1")), backend: h.backend, ctx: h.ctx, runtime: h.runtime}
}

// stranger is the same device in another runtime, which to the host is another backend.
func (h *hostTrial) stranger() *hostTrial { return onHost(h.backend) }

// closing closes c at the end of the case, unless the case has.
func closing[C io.Closer](h *hostTrial, c C) C {
	h.backend.AtEnd(harness.Settle, func() {
		if err := c.Close(); !errors.Is(err, sdk.ErrClosed) {
			check.OK(err)
		}
	})
	return c
}

func (h *hostTrial) stream() *host.Stream { return check.Get(h.NewStream(nil)) }

func (h *hostTrial) event() *host.Event { return check.Get(h.NewEvent(nil)) }

func (h *hostTrial) recorded(s *host.Stream) *host.Event {
	e := h.event()
	check.OK(e.Record(s))
	return e
}

func (h *hostTrial) buffer(s *host.Stream, size int64) *host.Buffer {
	return closing(h, check.Get(s.Alloc(size)))
}

func (h *hostTrial) bufferWith(s *host.Stream, data []byte) *host.Buffer {
	b := h.buffer(s, int64(len(data)))
	check.OK(s.Upload(h.ctx, b, data))
	h.sync(s)
	return b
}

func (h *hostTrial) zeroed(s *host.Stream) *host.Buffer { return h.bufferWith(s, make([]byte, small)) }

func (h *hostTrial) sync(s *host.Stream) { check.OK(s.Synchronize(h.ctx)) }

func (h *hostTrial) expect(s *host.Stream, what string, m host.Memory, want []byte) {
	got := sample.Unlike(want)
	check.OK(s.Download(h.ctx, got, m))
	check.Same(what, got, want)
}

// expectUsable checks that s still works.
func (h *hostTrial) expectUsable(s *host.Stream) {
	h.expect(s, "a later buffer", h.bufferWith(s, sample.Noise(small, 9)), sample.Noise(small, 9))
}

func (h *hostTrial) gate(s *host.Stream) (open func()) {
	g := check.Get(s.Hold())
	return h.backend.AtEnd(harness.Unblock, func() { check.OK(g.Release()) })
}

func (h *hostTrial) expectBlocked(s *host.Stream, why string) {
	check.Blocks(h.ctx, s.Synchronize, "the stream finished although "+why)
}

func (h *hostTrial) probe(name string) (*host.Kernel, *host.Module) {
	m := check.Get(h.LoadModule(h.ctx, sdk.Source{Format: "none-such", Code: []byte{1}}, check.Get(h.backend.Probes())))
	return check.Get(m.Kernel(name, probes.Signatures[name]...)), m
}

var overArray = host.Threads(probes.Elements)

// rule is rule for a case that runs on the public API.
func rule(id string, needs sdk.Capabilities, text string, run func(*hostTrial)) harness.Case {
	return harness.Rule("host."+id, needs, text, func(t *harness.Trial) { run(onHost(t)) })
}

func (h *hostTrial) capture(s *host.Stream, queue func()) *host.Graph {
	return closing(h, check.Get(s.Capture(func() error { queue(); return nil })))
}

// awaitRelease waits until the device has no memory allocated, since the host releases some in the background.
func (h *hostTrial) awaitRelease() {
	check.Eventually(h.ctx, "the release", func() bool { return h.MemoryStats().Allocated == 0 })
}

package hostapi

import (
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// The size of each temporary, and how many of them a chain has.
const (
	temporarySize = 2 << 20
	chainLength   = 16
)

// chain returns the work of a graph that copies in to out through one temporary after another. Only two temporaries are
// open at a time, so a capture that reuses closed ones needs little memory.
func (h *hostTrial) chain(s *host.Stream, out, in *host.Buffer) func() error {
	return func() error {
		last := check.Get(in.Slice(0, in.Size()))
		for range chainLength {
			next := check.Get(s.Alloc(in.Size()))
			check.OK(s.Copy(next, last))
			check.OK(last.Close())
			last = next
		}
		check.OK(s.Copy(out, last))
		return last.Close()
	}
}

// Temporaries checks the buffers that are allocated and closed inside a capture.
var Temporaries = []harness.Case{
	rule("capture.reuses-temporaries", sdk.CapCapture|sdk.CapStableAddresses,
		"A capture reuses the memory of its closed temporaries, and nothing else gets it while the graph lives.", func(h *hostTrial) {
			s := h.stream()
			in, out := h.bufferWith(s, sample.Noise(temporarySize, 1)), h.buffer(s, temporarySize)
			before := h.MemoryStats().Allocated
			g := closing(h, check.Get(s.Capture(h.chain(s, out, in))))
			held := h.MemoryStats().Allocated - before
			check.That(held <= 3*temporarySize, "a graph that needs two temporaries at a time holds %d bytes, and each has %d", held, temporarySize)
			later := h.bufferWith(s, sample.Noise(temporarySize, 2))
			check.OK(s.Replay(g))
			h.expect(s, "the graph's output", out, sample.Noise(temporarySize, 1))
			h.expect(s, "a buffer from after the capture", later, sample.Noise(temporarySize, 2))
		}),
	rule("capture.keeps-inputs", sdk.CapCapture|sdk.CapStableAddresses,
		"A buffer that is allocated in a capture and first read there never has a temporary's memory.", func(h *hostTrial) {
			s := h.stream()
			out := h.zeroed(s)
			var in *host.Buffer
			g := closing(h, check.Get(s.Capture(func() error {
				scratch := check.Get(s.Alloc(small))
				check.OK(s.Fill(scratch, 9))
				check.OK(scratch.Close())
				in = h.buffer(s, small)
				return s.Copy(out, in)
			})))
			check.OK(s.Upload(h.ctx, in, sample.Noise(small, 1)))
			check.OK(s.Replay(g))
			h.expect(s, "the graph's output", out, sample.Noise(small, 1))
		}),
	rule("capture.pool", sdk.CapCapture|sdk.CapStableAddresses,
		"Graphs of one pool share their temporaries, and their replays take turns on any streams.", func(h *hostTrial) {
			s, other, pool := h.stream(), h.stream(), closing(h, h.NewGraphPool())
			ins := []*host.Buffer{h.bufferWith(s, sample.Noise(temporarySize, 0)), h.bufferWith(s, sample.Noise(temporarySize, 1))}
			outs := []*host.Buffer{h.buffer(s, temporarySize), h.buffer(s, temporarySize)}
			first := closing(h, check.Get(s.CaptureIn(pool, h.chain(s, outs[0], ins[0]))))
			before := h.MemoryStats().Allocated
			second := closing(h, check.Get(s.CaptureIn(pool, h.chain(s, outs[1], ins[1]))))
			check.That(h.MemoryStats().Allocated == before, "the second graph took %d bytes more", h.MemoryStats().Allocated-before)
			check.OK(pool.Close())
			open := h.gate(s)
			check.OK(s.Replay(first))
			check.OK(other.Replay(second))
			h.expectBlocked(other, "another graph of the pool has not run")
			open()
			for i, out := range outs {
				h.expect(other, "a graph's output", out, sample.Noise(temporarySize, byte(i)))
			}
		}),
}

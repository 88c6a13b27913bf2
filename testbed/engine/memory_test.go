package engine_test

import (
	"testing"
	"time"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

func TestThreeGraphsOfManyTemporariesHoldLittle(t *testing.T) {
	const size = 16 << 20
	on(t, cpuAndGPUs, func(t *testing.T, s *host.Stream) {
		d, out := s.Device(), Must(s.Alloc(32))
		for name, pool := range map[string]*host.GraphPool{"a pool each": nil, "a shared pool": d.NewGraphPool()} {
			OK(t, d.EmptyCache(t.Context()))
			var graphs []*host.Graph
			for g := range byte(3) {
				work := func() error {
					for i := range byte(32) {
						temporary := Must(s.Alloc(size))
						OK(t, s.Fill(temporary, 32*g+i), s.Copy(out.Span(int64(i), 1), temporary.Span(size-1, 1)), temporary.Close())
					}
					return nil
				}
				if pool == nil {
					graphs = append(graphs, Must(s.Capture(work)))
				} else {
					graphs = append(graphs, Must(s.CaptureIn(pool, work)))
				}
			}
			held := d.MemoryStats().Reserved
			if t.Logf("with %s they hold %d MiB", name, held>>20); held > 64<<20 || (pool != nil && held > 24<<20) {
				t.Error("that is too much")
			}
			for g, graph := range graphs {
				OK(t, s.Replay(graph), graph.Close())
				holds(t, s, out.Span(30, 2), byte(32*g+30), byte(32*g+31))
			}
			if pool != nil {
				OK(t, pool.Close())
			}
			Eventually(t, time.Minute, "the release of the temporaries", func() bool { return d.MemoryStats().Allocated < size })
		}
	})
}

// Each of these leaves data in a temporary, or a use of it, that the capture's own order does not cover. A later
// temporary would have its memory if the pool had it back, and would then add nothing to the allocated bytes.
func TestATemporaryIsNotReusedWhileItMatters(t *testing.T) {
	const size = 12 << 20
	on(t, []string{"cpu", "cuda"}, func(t *testing.T, s *host.Stream) {
		d := s.Device()
		other, out := Must(d.NewStream(nil)), Must(s.Alloc(size))
		for name, use := range map[string]func(first *host.Buffer){
			"only captured":           func(*host.Buffer) {},
			"uploaded from outside":   func(first *host.Buffer) { OK(t, other.Upload(t.Context(), first.Span(0, 8), make([]byte, 8))) },
			"read by a forked stream": func(first *host.Buffer) { OK(t, other.WaitStream(s), other.Copy(out, first)) },
			"known by its address":    func(first *host.Buffer) { Must(first.DeviceAddress(t.Context())) },
			"exported": func(first *host.Buffer) {
				view := Must(first.View(0, dlpack.Layout{DType: dlpack.Uint8, Shape: []int64{8}}))
				Must(view.DLPack(t.Context(), dlpack.Request{})).Release()
				OK(t, view.Close())
			},
		} {
			pool := d.NewGraphPool()
			g := Must(s.CaptureIn(pool, func() error {
				first := Must(s.Alloc(size))
				OK(t, s.Fill(first, 1))
				use(first)
				OK(t, first.Close())
				before, second := d.MemoryStats().Allocated, Must(s.Alloc(size))
				OK(t, s.Fill(second, 2), second.Close())
				if reused := d.MemoryStats().Allocated == before; reused != (name == "only captured") {
					t.Errorf("a temporary was %s, and that the next has its memory is %t", name, reused)
				}
				if Must(other.IsCapturing()) {
					OK(t, s.WaitStream(other))
				}
				return nil
			}))
			OK(t, g.Close(), pool.Close(), d.Synchronize(t.Context())) // Memory that came back later would upset the next count.
		}
	})
}

func TestAPoolRefusesMisuse(t *testing.T) {
	s, stranger := open(t, "cpu"), open(t, "cpu")
	other, pool := Must(s.Device().NewStream(nil)), s.Device().NewGraphPool()
	Fails(t, s.BeginCaptureIn(nil), sdk.ErrInvalidArgument)
	Fails(t, stranger.BeginCaptureIn(pool), sdk.ErrWrongDevice)
	OK(t, s.BeginCaptureIn(pool))
	Fails(t, other.BeginCaptureIn(pool), sdk.ErrCapture, "another capture")
	OK(t, pool.Close()) // The capture keeps it.
	b := Must(s.Alloc(1))
	OK(t, s.Fill(b, 4), s.Replay(Must(s.EndCapture())))
	holds(t, s, b, uint8(4))
	Fails(t, s.BeginCaptureIn(pool), sdk.ErrClosed)
	Fails(t, pool.Close(), sdk.ErrClosed)
}

func TestAGraphReachesWhatABufferGrowsBy(t *testing.T) {
	on(t, gpus, func(t *testing.T, s *host.Stream) {
		const step = 3 << 18
		k := kernel(t, s, source(`extern "C" __global__ void append(int *log, int *n) { log[*n * (3 << 18)] = *n + 1; ++*n; }`),
			"append", sdk.InOut(dlpack.Int32), sdk.InOut(dlpack.Int32))
		log, n := Must(s.Device().AllocGrowing(4, 1<<36)), Must(s.Alloc(4))
		OK(t, s.Fill(n, 0))
		g := Must(s.Capture(func() error { return s.Launch(k, grid(1, 1), log.Arg(), n.Arg()) }))
		for i := range int64(4) {
			log = Must(log.Resize(4*i*step + 4))
			OK(t, s.Replay(g))
		}
		s.Device().SetMemoryLimit(64 << 20)
		Fails(t, ErrOf(log.Resize(128<<20)), sdk.ErrOutOfMemory)
		for i := range int64(4) {
			holds(t, s, log.Span(4*i*step, 4), int32(i+1))
		}
	})
}

package cuda_test

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/cuda"
	"github.com/backplane/backplane/sdk"
)

// soon ends before a held stream can, and otherwise gives a busy machine no trouble.
func soon(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	t.Cleanup(cancel)
	return ctx
}

// flood has a goroutine queue work on a held stream, and returns once that has had to stop.
func flood(t *testing.T, s *host.Stream, b *host.Buffer, least int64) <-chan error {
	var accepted atomic.Int64
	done := make(chan error, 1)
	go func() {
		var err error
		for err == nil && accepted.Add(1) < 3000 {
			err = s.Fill(b, 1)
		}
		done <- err
	}()
	// An upload is queued at once if there is room.
	Eventually(t, time.Minute, "a full queue", func() bool { return accepted.Load() > least && s.Upload(soon(t), b, []byte{1}) != nil })
	return done
}

func TestOnlyTheProducerOfAFullStreamWaits(t *testing.T) {
	for _, how := range []string{"plain", "exposed", "traced"} {
		t.Run(how, func(t *testing.T) {
			least := int64(900)
			if how == "traced" {
				least = 250
				t.Setenv("BACKPLANE_TRACE", t.TempDir()+"/trace.json")
			}
			sim := simulate(t, "")
			d := sim.device("cuda")
			s, other, e := Must(d.NewStream(nil)), Must(d.NewStream(nil)), Must(d.NewEvent(nil))
			b, c := Must(s.Alloc(1)), Must(other.Alloc(1))
			OK(t, s.Download(t.Context(), []byte{0}, b))
			if how == "exposed" {
				Must(s.Native())
			}
			gate := Must(s.Hold())
			OK(t, e.Record(s))
			flooded := flood(t, s, b, least)

			for range 50 { // More than the room that is left, were each to record an event.
				Fails(t, s.Synchronize(soon(t)), sdk.ErrCanceled)
			}
			Fails(t, d.Synchronize(soon(t)), sdk.ErrCanceled)
			Fails(t, e.Synchronize(soon(t)), sdk.ErrCanceled)
			Fails(t, s.Download(soon(t), []byte{0}, b), sdk.ErrCanceled)
			if done := Must(s.Query()); done || sim.count("blocked_threads", 0) != 0 {
				t.Error("the stream is done, or a thread is blocked in the driver")
			}
			OK(t, other.Fill(c, 1), other.Download(t.Context(), []byte{0}, c), Must(d.NewStream(nil)).Close())
			if how != "exposed" {
				OK(t, other.WaitStream(s))
			}
			OK(t, gate.Release(), <-flooded, s.Synchronize(t.Context()))
		})
	}
}

func TestRecordsAndReleasesDoNotFillTheQueueEither(t *testing.T) {
	d := simulate(t, "").device("cuda")
	s, e := Must(d.NewStream(nil)), Must(d.NewEvent(nil))
	var buffers []*host.Buffer
	for i := range 2000 {
		buffers = append(buffers, Must(d.Alloc(1)))
		OK(t, s.Fill(buffers[i], 1), e.Record(s))
	}
	gate := Must(s.Hold())
	for _, b := range buffers {
		OK(t, b.Close())
	}
	OK(t, s.Fill(Must(s.Alloc(1)), 1), gate.Release(), d.Synchronize(t.Context()))
}

func TestClosingTheRuntimeEndsAProducersWait(t *testing.T) {
	r := Must(host.New(host.WithLinked(cuda.Provider(cuda.WithLibrary(Simulator(t, "libcuda.so.1"))))))
	s := Must(r.Device(t.Context(), "cuda")).DefaultStream()
	b := Must(s.Alloc(1))
	OK(t, s.Upload(t.Context(), b, []byte{0}), ErrOf(s.Hold()))
	flooded := flood(t, s, b, 900)
	OK(t, r.Close())
	Fails(t, <-flooded, sdk.ErrClosed)
}

func TestAModuleIsNotUnloadedWhileTheDriverWouldWait(t *testing.T) {
	sim := simulate(t, "")
	d := sim.device("cuda")
	m := Must(d.LoadModule(t.Context(), sdk.Source{Format: sdk.FormatCUDA, Code: []byte(`extern "C" __global__ void k() {}`)}))
	// These leave unused events, so that no later wait adds a handle.
	events := []*host.Event{Must(d.NewEvent(nil)), Must(d.NewEvent(nil))}
	OK(t, events[0].Record(d.DefaultStream()), events[1].Record(d.DefaultStream()), events[0].Close(), events[1].Close())
	gate := Must(d.DefaultStream().Hold())
	OK(t, m.Close())
	// This is released on the goroutine that would be stuck in the unload.
	OK(t, Must(d.AllocDurable(1)).Close())
	Eventually(t, time.Minute, "the free", func() bool { return d.MemoryStats().Reserved == 0 })
	handles := sim.count("live_handles")
	OK(t, gate.Release(), d.Synchronize(t.Context()))
	if sim.count("live_handles") >= handles {
		t.Error("the module is still loaded")
	}
}

func TestMoreGatesThanWerePinnedAtFirst(t *testing.T) {
	d := simulate(t, "").device("cuda")
	var gates []*host.Gate
	for range 4 {
		s := Must(d.NewStream(nil))
		for range 300 {
			gates = append(gates, Must(s.Hold()))
		}
	}
	for _, gate := range gates {
		OK(t, gate.Release())
	}
	OK(t, d.Synchronize(t.Context()))
}

func TestProperties(t *testing.T) {
	sim := simulate(t, "")
	devices, _ := sim.Devices(t.Context())
	p := devices[1].Properties
	if p[sdk.PropArchitecture] != "sm_90" || p[sdk.PropWarpSize] != int64(32) ||
		p[sdk.PropPCIAddress] != "0000:42:00.0" || p["cuda.l2-cache-bytes"] != nil {
		t.Errorf("got %v", p)
	}
}

func TestOptionsNameTheLibraries(t *testing.T) {
	path := Simulator(t, "libcuda-bare.so")
	t.Setenv("BACKPLANE_CUDA_LIBRARY", "/nonexistent")
	r := Must(host.New(host.WithLinked(cuda.Provider()),
		host.WithOptions("cuda", map[string]string{"library": path, "compiler": "/no/nvrtc"})))
	defer r.Close()
	d := Must(r.Device(t.Context(), "cuda"))
	Fails(t, ErrOf(d.LoadModule(t.Context(), sdk.Source{Format: sdk.FormatCUDA, Code: []byte("\n")})), sdk.ErrUnavailable, "/no/nvrtc")
}

func TestSynchronizingADeviceLeavesDestroyedStreamsAlone(t *testing.T) {
	sim := simulate(t, "13000")
	d := sim.device("cuda")
	s := Must(d.NewStream(nil))
	gate := Must(s.Hold())
	OK(t, ErrOf(s.Native()), s.Close())
	Fails(t, d.Synchronize(soon(t)), sdk.ErrCanceled)
	OK(t, gate.Release(), d.Synchronize(t.Context()))
}

func TestEachWaitCoversWhatAnotherLibraryHasQueuedSince(t *testing.T) {
	s := Must(simulate(t, "").device("cuda").NewStream(nil))
	library := Must(host.New(host.WithLinked(cuda.Provider())))
	defer library.Close()
	theirs := Must(Must(library.Device(t.Context(), "cuda")).WrapStream(Must(s.Native())))
	OK(t, s.Synchronize(t.Context()))
	gate := Must(theirs.Hold())
	Fails(t, s.Synchronize(soon(t)), sdk.ErrCanceled)
	OK(t, gate.Release())
}

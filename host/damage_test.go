//go:build linux

package host_test

import (
	"cmp"
	"context"
	"errors"
	"testing"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

func inBothModes(t *testing.T, test func(t *testing.T, d *host.Device)) {
	for mode, backend := range map[string]host.Option{"linked": host.WithLinked(testCPU), "isolated": host.WithIsolated(testCPU)} {
		t.Run(mode, func(t *testing.T) { test(t, device(t, newRuntime(t, backend))) })
	}
}

// kernel returns a kernel of the test module that takes one buffer of bytes.
func kernel(t *testing.T, d *host.Device, name string, direction func(dlpack.DType) sdk.Param) *host.Kernel {
	m := Must(d.LoadModule(t.Context(), sdk.Source{Format: sdk.FormatBuiltin, Code: []byte("test")}))
	return Must(m.Kernel(name, direction(dlpack.Uint8)))
}

func filled(t *testing.T, s *host.Stream, size int64, value byte) *host.Buffer {
	b := Must(s.Alloc(size))
	OK(t, s.Fill(b, value))
	return b
}

// readers has every way to get at the first four bytes of a buffer. Each returns the first error that a program meets.
var readers = map[string]func(ctx context.Context, s *host.Stream, b *host.Buffer) error{
	"Download": func(ctx context.Context, s *host.Stream, b *host.Buffer) error {
		return s.Download(ctx, make([]byte, 4), b.Span(0, 4))
	},
	"Copy": func(ctx context.Context, s *host.Stream, b *host.Buffer) error {
		other := Must(s.Alloc(4))
		return cmp.Or(s.Copy(other, b.Span(0, 4)), s.Download(ctx, make([]byte, 4), other))
	},
	"Replay": func(ctx context.Context, s *host.Stream, b *host.Buffer) error {
		other := Must(s.Alloc(4))
		g := Must(s.Capture(func() error { return s.Copy(other, b.Span(0, 4)) }))
		return cmp.Or(s.Replay(g), s.Download(ctx, make([]byte, 4), other))
	},
	"ToBytes": func(ctx context.Context, _ *host.Stream, b *host.Buffer) error { return ErrOf(front(b).ToBytes(ctx)) },
	"CopyTo": func(ctx context.Context, s *host.Stream, b *host.Buffer) error {
		other, err := front(b).CopyTo(ctx, s)
		if err != nil {
			return err
		}
		return ErrOf(other.ToBytes(ctx))
	},
	"DLPack": func(ctx context.Context, _ *host.Stream, b *host.Buffer) error {
		m, err := front(b).DLPack(ctx, dlpack.Request{})
		if err == nil {
			m.Release()
		}
		return err
	},
	"Address": func(ctx context.Context, _ *host.Stream, b *host.Buffer) error {
		return ErrOf(Must(b.Slice(0, 4)).Address(ctx))
	},
}

func front(b *host.Buffer) *host.Tensor {
	return Must(b.View(0, dlpack.Layout{DType: dlpack.Uint8, Shape: []int64{4}}))
}

func TestAFailureStaysWithItsDataUntilThatIsOverwritten(t *testing.T) {
	inBothModes(t, func(t *testing.T, d *host.Device) {
		ctx, spoil := t.Context(), kernel(t, d, "fail", sdk.Out)
		for how, dispose := range map[string]func(*host.Stream) error{
			"the stream reports it": func(s *host.Stream) error { return s.Synchronize(ctx) },
			"the device reports it": func(*host.Stream) error { return d.Synchronize(ctx) },
			"the stream is closed":  func(s *host.Stream) error { return cmp.Or(s.Close(), d.Synchronize(ctx)) },
		} {
			for name, read := range readers {
				s, later := Must(d.NewStream(nil)), Must(d.NewStream(nil))
				b, derived, bystander := filled(t, s, 8, 1), filled(t, s, 4, 1), filled(t, s, 4, 7)
				gate := Must(s.Hold())
				OK(t, s.Launch(spoil, host.Threads(1), b.Span(0, 4).Arg()), s.Copy(derived, b.Span(0, 4)), gate.Release())
				Fails(t, dispose(s), sdk.ErrWorkFailed, "boom")
				for _, damaged := range []*host.Buffer{b, derived, b} {
					if err := read(ctx, later, damaged); !errors.Is(err, sdk.ErrWorkFailed) {
						t.Errorf("after %s, %s gives %v", how, name, err)
					}
				}
				for d.Synchronize(ctx) != nil { // A stream that has waited for the failed one reports it too.
					OK(t, d.Err())
				}
				wantContents(t, later, bystander, 7, 7, 7, 7)
				wantContents(t, later, Must(b.Slice(4, 4)), 1, 1, 1, 1)
				OK(t, later.Fill(b.Span(0, 3), 2))
				Fails(t, read(ctx, later, b), sdk.ErrWorkFailed)
				OK(t, later.Fill(b.Span(3, 1), 2), read(ctx, later, b))
			}
		}
	})
}

// tear loses d while the first half of m is being written, and returns the next device.
func tear(t *testing.T, d *host.Device, m *host.Durable) *host.Device {
	s, b := d.DefaultStream(), Must(m.Attach(d))
	OK(t, s.Fill(b, 1), s.Synchronize(t.Context()), launch(t, s, "hang"), s.Fill(b.Span(0, 4), 2), d.Reset())
	return device(t, d.Runtime())
}

func TestTornMemoryIsRefusedUntilItIsRepairedOrCleared(t *testing.T) {
	ctx, d := t.Context(), device(t, newRuntime(t, host.WithIsolated(testCPU)))
	m := Must(d.AllocDurable(8))
	defer m.Close()
	d = tear(t, d, m)
	s, b := d.DefaultStream(), Must(m.Attach(d))
	for name, read := range readers {
		if err := read(ctx, s, b); !errors.Is(err, sdk.ErrWorkFailed) {
			t.Errorf("%s gives %v", name, err)
		}
	}
	Fails(t, m.Seal(ctx), sdk.ErrWorkFailed)
	wantContents(t, s, Must(b.Slice(4, 4)), 1, 1, 1, 1)
	OK(t, s.Fill(b.Span(0, 4), 3))
	wantContents(t, s, b, 3, 3, 3, 3, 1)

	d = tear(t, d, m)
	m.ClearTorn()
	s, b = d.DefaultStream(), Must(m.Attach(d))
	wantContents(t, s, b, 1, 1, 1, 1, 1)
	if OK(t, s.MarkUsed(b), launch(t, s, "nap"), s.Synchronize(ctx), d.Reset()); m.Torn() {
		t.Error("memory is torn that was cleared, and whose later work was seen to finish")
	}
}

func TestOnlyIgnoreDamageAcceptsWhatFailedWorkWrote(t *testing.T) {
	ctx, d := t.Context(), device(t, newRuntime(t, host.WithIsolated(testCPU)))
	m, s := Must(d.AllocDurable(4)), d.DefaultStream()
	b := Must(m.Attach(d))
	OK(t, s.Launch(kernel(t, d, "fail", sdk.InOut), host.Threads(1), b.Arg()))
	Fails(t, s.Synchronize(ctx), sdk.ErrWorkFailed, "")
	m.ClearTorn()
	Fails(t, s.Download(ctx, make([]byte, 4), b), sdk.ErrWorkFailed, "")
	m.IgnoreDamage()
	OK(t, s.Download(ctx, make([]byte, 4), b))

	d = tear(t, d, m)
	OK(t, d.DefaultStream().Download(ctx, make([]byte, 4), Must(m.Attach(d))))
}

func TestALaunchAllocatesNothing(t *testing.T) {
	NotShort(t)
	d := device(t, newRuntime(t, host.WithIsolated(testCPU))) // A linked backend's own allocations would count too.
	s, k := d.DefaultStream(), kernel(t, d, "increment", sdk.InOut)
	arg := filled(t, s, 4, 0).Arg()
	const batch = 200
	launches := func() {
		for range batch {
			Must(0, s.Launch(k, host.Threads(1), arg))
		}
		OK(t, s.Synchronize(t.Context()))
	}
	if n := testing.AllocsPerRun(20, launches); n > batch/10 {
		t.Errorf("%d launches and a wait allocate %v times", batch, n)
	}
}

func TestAProgramThatOrdersItsWorkByACallbackStillHearsOfAFailure(t *testing.T) {
	inBothModes(t, func(t *testing.T, d *host.Device) {
		for name, read := range readers {
			s, other, pinned := Must(d.NewStream(nil)), Must(d.NewStream(nil)), Must(d.AllocPinned(4))
			b, called := filled(t, s, 4, 1), make(chan struct{})
			OK(t, s.Synchronize(t.Context()), s.Launch(kernel(t, d, "fail", sdk.Out), host.Threads(1), b.Arg()), s.Copy(pinned, b))
			OK(t, s.Callback(func() { close(called) }))
			gate := Must(s.Hold()) // No fence that is recorded from now on can pass.
			<-called
			if name == "Download" {
				Fails(t, ErrOf(pinned.Bytes()), sdk.ErrWorkFailed)
			}
			if name != "ToBytes" && name != "DLPack" && name != "CopyTo" { // Those wait for the stream.
				Fails(t, read(t.Context(), other, b), sdk.ErrWorkFailed)
			}
			OK(t, gate.Release())
			Fails(t, s.Synchronize(t.Context()), sdk.ErrWorkFailed)
		}
	})
}

func TestAFailureOfOneDeviceDamagesOnlyWhatAnotherCopiesFromIt(t *testing.T) {
	ctx, r := t.Context(), newRuntime(t, host.WithLinked(testCPU), host.WithOptions("cpu", map[string]string{"devices": "2"}))
	a, b := Must(r.Device(ctx, "cpu:0")).DefaultStream(), Must(r.Device(ctx, "cpu:1")).DefaultStream()
	x, y, bystander := filled(t, a, 4, 1), filled(t, b, 4, 1), filled(t, b, 4, 7)
	gate := Must(a.Hold())
	OK(t, a.Launch(kernel(t, a.Device(), "fail", sdk.Out), host.Threads(1), x.Arg()), b.WaitStream(a), gate.Release())
	Fails(t, b.Synchronize(ctx), sdk.ErrWorkFailed)
	Fails(t, cmp.Or(b.CopyPeer(ctx, y, x), b.Download(ctx, make([]byte, 4), y)), sdk.ErrWorkFailed)
	wantContents(t, b, bystander, 7)
}

func TestNoKernelRunsWhileMarkedMemoryIsDamaged(t *testing.T) {
	inBothModes(t, func(t *testing.T, d *host.Device) {
		s, first := d.DefaultStream(), kernel(t, d, "first", sdk.Out)
		marked, early, late := filled(t, s, 1, 0), filled(t, s, 1, 0), filled(t, s, 1, 0)
		gate := Must(s.Hold())
		OK(t, s.MarkUsed(marked), launch(t, s, "fail"), s.Launch(first, host.Threads(1), early.Arg()), gate.Release())
		Fails(t, s.Synchronize(t.Context()), sdk.ErrWorkFailed)
		Fails(t, s.Download(t.Context(), make([]byte, 1), early), sdk.ErrWorkFailed)
		Fails(t, s.Launch(first, host.Threads(1), late.Arg()), sdk.ErrWorkFailed, "MarkUsed")
		OK(t, s.Fill(marked, 0), s.Launch(first, host.Threads(1), late.Arg()))
		wantContents(t, s, late, 1)
	})
}

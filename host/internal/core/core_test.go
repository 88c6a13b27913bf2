package core_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host/internal/core"
	"github.com/backplane/backplane/host/internal/core/coretest"
	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/internal/driver"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/sdk"
)

const depth = 64

func open(t *testing.T) *core.Device {
	d, _ := coretest.Open(t, cpu.Provider(), func(info *sdk.DeviceInfo) { info.Properties[sdk.PropQueueDepth] = int64(depth) })
	return d
}

// fill submits until s is full, and returns how many operations it took.
func fill(t *testing.T, s *order.Stream) (n int) {
	over, cancel := context.WithCancel(t.Context())
	cancel()
	for ; n < 10*depth; n++ {
		if err := s.Submit(over, order.Operation{}, nil, func() error { return nil }); errors.Is(err, context.Canceled) {
			break
		}
	}
	return n
}

func TestAStreamTakesNearlyItsDepthAndNoMore(t *testing.T) {
	d := open(t)
	s := d.Default
	for range 3 {
		gate := Must(s.Hold(t.Context()))
		if n := fill(t, s); n < depth*3/4 || n >= depth {
			t.Errorf("it took %d operations", n)
		}
		OK(t, d.OpenGate(gate), s.Synchronize(t.Context()))
	}
}

func TestALargePayloadTakesMoreOfAStreamsDepth(t *testing.T) {
	d := open(t)
	s, one := d.Default, sdk.Dim{X: 1, Y: 1, Z: 1}
	m := Must(d.LoadModule(t.Context(),
		sdk.Source{Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"k": func(*sdk.Work) error { return nil }}}))
	l := sdk.ExtendedLaunch{Launch: sdk.Launch{Grid: one, Block: one, Args: make([]sdk.Arg, 1)}, Structs: [][]byte{make([]byte, 7000)}}
	l.Kernel = Must(d.Driver.Kernel(m.Handle, "k", []sdk.Param{sdk.Struct(7000)}))
	over, cancel := context.WithCancel(t.Context())
	cancel()
	for range 3 {
		gate, n := Must(s.Hold(t.Context())), 0
		for n < depth && s.Invoke(over, l.Encode(), nil, "") == nil {
			n++
		}
		if n < depth/8 || n > depth/4 {
			t.Errorf("it took %d launches of four slots each", n)
		}
		OK(t, d.OpenGate(gate), s.Synchronize(t.Context()))
	}
}

func TestAProductTakesFourOfAStreamsDepth(t *testing.T) {
	d := open(t)
	s, one := d.Default, sdk.Matrix{DType: dlpack.Float32, Stride: 1}
	m := Must(d.Driver.Alloc(12, sdk.AllocOptions{}))
	over, cancel := context.WithCancel(t.Context())
	cancel()
	product := func() error {
		return s.Invoke(over, &sdk.Call{
			Op: &sdk.OpGemm.Operation, Payload: plain.Bytes(&sdk.Gemm{Batch: 1, M: 1, N: 1, K: 1, A: one, B: one, C: one}),
			Regions: []sdk.Region{{Memory: m, Size: 4}, {Memory: m, Offset: 4, Size: 4}, {Memory: m, Offset: 8, Size: 4}},
		}, nil, "")
	}
	gate, n := Must(s.Hold(t.Context())), 0
	for n < depth && product() == nil {
		n++
	}
	if n < depth/8 || n > depth/4 {
		t.Errorf("it took %d products", n)
	}
	OK(t, d.OpenGate(gate), s.Synchronize(t.Context()), d.Driver.Free(m))
}

func TestWorkThatFailedMakesRoomToo(t *testing.T) {
	s := open(t).Default
	OK(t, s.Callback(t.Context(), func() { panic("boom") }))
	for range 10 * depth {
		OK(t, s.Callback(t.Context(), func() {}))
	}
	Fails(t, s.Synchronize(t.Context()), sdk.ErrWorkFailed, "boom")
	OK(t, s.Synchronize(t.Context()))
}

func TestABackendsFailureIsReportedOnceThroughAFence(t *testing.T) {
	s := open(t).Default
	code := sdk.Source{Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"k": func(*sdk.Work) error { return errors.New("boom") }}}
	m, one := Must(s.Device.LoadModule(t.Context(), code)), sdk.Dim{X: 1, Y: 1, Z: 1}
	OK(t, s.Launch(t.Context(), m, &sdk.Launch{Kernel: Must(s.Device.Driver.Kernel(m.Handle, "k", nil)), Grid: one, Block: one}, nil))
	Fails(t, s.Synchronize(t.Context()), sdk.ErrWorkFailed, "boom")
	OK(t, s.Callback(t.Context(), func() {}), s.Synchronize(t.Context()))
}

func TestACaptureIsNotHeldBack(t *testing.T) {
	d := open(t)
	s := d.Default
	if OK(t, graph.BeginCapture(s, &d.Memory, nil)); fill(t, s) != 10*depth {
		t.Error("captured work counts against the queue")
	}
	s.AbandonCapture()
}

func TestABlockFromAStreamThatIsGoneCarriesNoneOfItsPositions(t *testing.T) {
	d := open(t)
	ctx, old, other := t.Context(), Must(d.NewStream(0)), Must(d.NewStream(0))
	keeper, span := coretest.Alloc(old, 512), coretest.Alloc(old, 512)
	gate := Must(other.Hold(ctx))
	for range 20 {
		OK(t, memory.Fill(ctx, old, span, 1, 1))
	}
	// It is released with work on both streams, and comes back when its segment has a new stream.
	OK(t, memory.Fill(ctx, other, span.Slice(0, 0), 1, 1))
	span.Storage.Release()
	OK(t, old.Synchronize(ctx))
	old.Release()
	heir := Must(d.NewStream(0))
	if coretest.Alloc(heir, 512).Storage.Segment != keeper.Storage.Segment {
		t.Fatal("the segment was not handed on")
	}
	OK(t, d.OpenGate(gate), d.Synchronize(ctx))

	reused := coretest.Alloc(heir, 512)
	Must(heir.Hold(ctx))
	limited, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	OK(t, memory.Fill(ctx, other, reused, 1, 1), other.Synchronize(limited))
}

func TestAGateHasTheWholeQueueBehindIt(t *testing.T) {
	d := open(t)
	ctx, s := t.Context(), d.Default
	span := coretest.Alloc(s, 1)
	for range depth/4 - 1 { // They finish unseen, before a checkpoint is due.
		OK(t, memory.Fill(ctx, s, span, 1, 1))
	}
	gate := Must(s.Hold(ctx))
	limited, cancel := context.WithTimeout(ctx, 20*time.Second)
	defer cancel()
	for range depth * 3 / 4 {
		OK(t, memory.Fill(limited, s, span, 1, 1), s.MarkUsed(limited, span.Access(damage.Reads)),
			s.CountWork(limited, span.Access(damage.Reads)))
	}
	OK(t, d.OpenGate(gate))
}

// lateWriter is the CPU, with a Write that calls during, and then only queues its work behind a gate.
type lateWriter struct {
	sdk.Backend
	during func()
}

type lateWriterDevice struct {
	driver.Device
	during func()
}

func (b *lateWriter) Open(ctx context.Context, ordinal int) (sdk.Device, error) {
	d, err := driver.Open(ctx, b.Backend, ordinal, sdk.DeviceInfo{})
	return lateWriterDevice{d, func() { b.during() }}, err
}

func (d lateWriterDevice) Write(_ context.Context, s sdk.Stream, dst sdk.Region, src []byte) error {
	d.during()
	gate := Must(d.Hold(s))
	time.AfterFunc(50*time.Millisecond, func() { Must(0, d.Release(gate)) })
	return d.Fill(s, dst, uint32(src[0]), 1)
}

func TestAWaitDuringAWriteDoesNotCoverIt(t *testing.T) {
	b := &lateWriter{Backend: cpu.Provider().New()}
	d, _ := coretest.Open(t, sdk.Provider{Name: "late", New: func() sdk.Backend { return b }}, func(*sdk.DeviceInfo) {})
	s, span := d.Default, coretest.Alloc(d.Default, 1)
	b.during = func() { OK(t, s.Synchronize(t.Context())) }
	if OK(t, s.Write(t.Context(), span.Access(damage.Writes), span.Region(), []byte{7})); s.IsIdle() {
		t.Error("the stream counts as idle")
	}
	if OK(t, span.Storage.Wait(t.Context())); !Must(d.Driver.QueryStream(s.Handle)) {
		t.Error("the wait for the memory ended before the write")
	}
}

// stalling is the CPU. Its wait for a stream takes the failure, and then does not return until resume is closed.
type stalling struct {
	sdk.Backend
	taken, resume chan struct{}
}

type stallingDevice struct {
	driver.Device
	*stalling
}

func (b *stalling) Open(ctx context.Context, ordinal int) (sdk.Device, error) {
	d, err := driver.Open(ctx, b.Backend, ordinal, sdk.DeviceInfo{})
	return stallingDevice{d, b}, err
}

func (d stallingDevice) Close() error { return d.Device.Close() }

func (d stallingDevice) SyncStream(ctx context.Context, s sdk.Stream) error {
	err := d.Device.SyncStream(ctx, s)
	if err != nil {
		close(d.taken)
		<-d.resume
	}
	return err
}

// stall has a kernel fail to write span, and a goroutine take that failure from the backend and stall. resume lets it go on.
func stall(t *testing.T) (s *order.Stream, span memory.Span, resume func()) {
	b := &stalling{Backend: cpu.Provider().New(), taken: make(chan struct{}), resume: make(chan struct{})}
	d, _ := coretest.Open(t, sdk.Provider{Name: "stalling", New: func() sdk.Backend { return b }}, func(*sdk.DeviceInfo) {})
	ctx, s, span := t.Context(), d.Default, coretest.Alloc(d.Default, 1)
	code := sdk.Source{Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"k": func(*sdk.Work) error { return errors.New("boom") }}}
	m, one := Must(d.LoadModule(ctx, code)), sdk.Dim{X: 1, Y: 1, Z: 1}
	launch := sdk.Launch{Kernel: Must(d.Driver.Kernel(m.Handle, "k", nil)), Grid: one, Block: one}
	OK(t, s.Launch(ctx, m, &launch, []order.Access{span.Access(damage.Writes)}))
	reported := make(chan error)
	go func() { reported <- s.Synchronize(ctx) }()
	<-b.taken
	OK(t, span.Storage.Wait(ctx)) // The backend has forgotten the failure.
	return s, span, func() {
		close(b.resume)
		Fails(t, <-reported, sdk.ErrWorkFailed, "boom")
	}
}

func TestAReadWaitsForAStalledCallerThatHasTakenTheFailure(t *testing.T) {
	s, span, resume := stall(t)
	ctx, copied, unrelated := t.Context(), coretest.Alloc(s, 1), coretest.Alloc(s, 1)
	other := Must(s.Device.NewStream(0))
	OK(t, memory.Copy(ctx, other, copied, span, ""))
	for range 100_000 { // The journal must keep the copy through all of these.
		OK(t, memory.Fill(ctx, other, unrelated, 0, 1), other.Synchronize(ctx))
	}
	OK(t, unrelated.Verify(ctx))
	for _, spoiled := range []memory.Span{span, copied} {
		limited, cancel := context.WithTimeout(ctx, 300*time.Millisecond)
		Fails(t, spoiled.Verify(limited), context.DeadlineExceeded)
		cancel()
	}
	resume()
	Fails(t, span.Verify(ctx), sdk.ErrWorkFailed, "boom")
	Fails(t, copied.Verify(ctx), sdk.ErrWorkFailed, "boom")
}

func TestAReadIsRefusedWhileAGateMayHoldTheCallerThatKnowsItsOutcome(t *testing.T) {
	NotShort(t)
	t.Parallel()
	s, span, resume := stall(t)
	Must(s.Hold(t.Context()))
	Fails(t, span.Verify(t.Context()), sdk.ErrNotReady, "gate")
	resume()
	Fails(t, span.Verify(t.Context()), sdk.ErrWorkFailed, "boom")
}

package hip

// Each of these tests is one of AMD's rules, in two halves: the simulator has it, when it is
// called directly, and the backend works all the same.

import (
	"context"
	"math"
	"runtime"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/sys/ffi"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/internal/testenv/suite"
	"github.com/backplane/backplane/plugins/internal/gpu"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// rig is a simulated device, with or without this package's layer.
type rig struct {
	driver.Device
	t   *testing.T
	lib *ffi.Library
}

func open(t *testing.T, v gpu.Vendor) *rig {
	path := Simulator(t, "libamdhip64.so")
	return &rig{Must(driver.Open(t.Context(), gpu.New(&v, gpu.Config{Library: path}), 0, sdk.DeviceInfo{})), t, Must(ffi.Open(path))}
}

func layered(t *testing.T) *rig { return open(t, vendor) }

func bare(t *testing.T) *rig {
	v := vendor
	v.Wrap = nil
	return open(t, v)
}

func (r *rig) stream() sdk.Stream { return Must(r.NewStream(sdk.StreamOptions{})) }

func (r *rig) recorded(s sdk.Stream) sdk.Event {
	e := Must(r.NewEvent(sdk.EventOptions{Timing: true}))
	OK(r.t, r.RecordEvent(e, s))
	return e
}

func (r *rig) handles() int { return int(r.lib.Lookup("sim_live_handles").Call()) }

// blocks checks that call does not return until the gate is released.
func (r *rig) blocks(gate sdk.Gate, call func() error) {
	var released atomic.Bool
	time.AfterFunc(50*time.Millisecond, func() { released.Store(true); Must(0, r.Release(gate)) })
	OK(r.t, call())
	if !released.Load() {
		r.t.Error("the simulator did not block")
	}
}

func vendorCode(t *testing.T, err error, want int64) {
	t.Helper()
	if err == nil || sdk.AsError(err).VendorCode != want {
		t.Errorf("got %v, want the runtime's error %d", err, want)
	}
}

func TestConformanceUnderAMDsRules(t *testing.T) {
	suite.Run(t, Provider(WithLibrary(Simulator(t, "libamdhip64.so"))), suite.Basics)
}

func TestDestroyingAStreamWaitsAndLeavesItsEventsDangling(t *testing.T) {
	d := bare(t)
	s := d.stream()
	gate, e := Must(d.Hold(s)), d.recorded(s)
	d.blocks(gate, func() error { return d.DestroyStream(s) })
	Fails(t, ErrOf(d.QueryEvent(e)), sdk.ErrDeviceLost)

	d = layered(t)
	before := d.handles()
	s = d.stream()
	gate, e = Must(d.Hold(s)), d.recorded(s)
	OK(t, d.DestroyStream(s))
	other := d.stream()
	if other == s || Must(d.QueryEvent(e)) {
		t.Error("a busy stream was handed out again, or its event is complete")
	}
	OK(t, d.Release(gate), d.SyncEvent(t.Context(), e))
	if d.stream() != s {
		t.Error("the idle stream was not recycled")
	}
	OK(t, d.DestroyEvent(e), d.DestroyStream(s), d.DestroyStream(other))
	if d.handles() != before {
		t.Errorf("%d handles are left that nothing needs", d.handles()-before)
	}
}

func TestEventsLeaveAStreamThatItsOwnerWillDestroy(t *testing.T) {
	d := layered(t)
	native := new(uintptr)
	d.lib.Lookup("hipStreamCreateWithFlags").Call(uintptr(unsafe.Pointer(native)), 1)
	s := Must(d.WrapStream(*native))
	gate, e := Must(d.Hold(s)), d.recorded(s)
	OK(t, d.DestroyStream(s), d.Release(gate))
	d.lib.Lookup("hipStreamDestroy").Call(*native)
	OK(t, d.SyncEvent(t.Context(), e))
}

// fork begins a capture on s, and leaves work on a second stream that s does not wait for.
func (r *rig) fork(s sdk.Stream) sdk.Stream {
	fork, m := r.stream(), Must(r.Alloc(4, sdk.AllocOptions{}))
	OK(r.t, r.BeginCapture(s))
	OK(r.t, r.WaitEvent(fork, r.recorded(s)), r.Fill(fork, sdk.Region{Memory: m, Size: 4}, 0, 1))
	return fork
}

func TestAFailedCaptureDoesNotEnd(t *testing.T) {
	for name, spoil := range map[string]func(*rig, sdk.Stream){
		"unjoined":    func(*rig, sdk.Stream) {},
		"invalidated": func(d *rig, s sdk.Stream) { d.lib.Lookup("hipStreamQuery").Call(Must(d.NativeStream(s))) },
	} {
		for d, stuck := range map[*rig]bool{bare(t): true, layered(t): false} {
			s := d.stream()
			fork := d.fork(s)
			spoil(d, s)
			Fails(t, ErrOf(d.EndCapture(s)), sdk.ErrCapture)
			for _, member := range []sdk.Stream{s, fork} {
				if capturing := Must(d.CaptureID(member)) != 0; capturing != stuck {
					t.Errorf("after an %s capture, a stream's capturing is %v", name, capturing)
				}
			}
		}
	}
}

func TestAnEventFromBeforeACapture(t *testing.T) {
	d := bare(t)
	s := d.stream()
	e := d.recorded(s)
	OK(t, d.BeginCapture(s))
	vendorCode(t, d.WaitEvent(d.stream(), e), 905)
	vendorCode(t, ErrOf(d.QueryEvent(e)), 907)
	vendorCode(t, ErrOf(d.EndCapture(s)), 901)

	// The stream is the origin of the capture, or joins it.
	for _, joins := range []bool{false, true} {
		d = layered(t)
		origin, s, waiter := d.stream(), d.stream(), d.stream()
		finished := d.recorded(s)
		OK(t, d.SyncStream(t.Context(), s))
		firstGate, first := Must(d.Hold(s)), d.recorded(s)
		secondGate, second := Must(d.Hold(s)), d.recorded(s)
		if !joins {
			origin = s
		}
		OK(t, d.BeginCapture(origin))
		OK(t, d.WaitEvent(s, d.recorded(origin)), d.WaitEvent(waiter, finished), d.WaitEvent(waiter, second))
		if !Must(d.QueryEvent(finished)) || Must(d.QueryEvent(first)) {
			t.Error("the events changed their state when the capture began")
		}
		OK(t, d.Release(firstGate), d.SyncEvent(t.Context(), first))
		if Must(d.QueryEvent(second)) || Must(d.QueryStream(waiter)) {
			t.Error("the second event, or its waiter, got past the second gate")
		}
		OK(t, d.Release(secondGate), d.SyncStream(t.Context(), waiter), ErrOf(d.Elapsed(finished, second)), ErrOf(d.EndCapture(origin)))
	}
}

func TestAQuerySparesAnotherLibrarysCapture(t *testing.T) {
	d := layered(t)
	s := d.stream()
	e, graph := d.recorded(s), new(uintptr)
	d.lib.Lookup("hipStreamBeginCapture").Call(Must(d.NativeStream(s)), 2)
	Fails(t, ErrOf(d.QueryEvent(e)), sdk.ErrCapture, "another library")
	if code := d.lib.Lookup("hipStreamEndCapture").Int(Must(d.NativeStream(s)), uintptr(unsafe.Pointer(graph))); code != 0 {
		t.Errorf("the capture ended with %d", code)
	}
	OK(t, d.SyncEvent(t.Context(), e))
}

func (r *rig) kernel(source string) sdk.Kernel {
	return Must(r.Kernel(Must(r.LoadModule(r.t.Context(), sdk.Source{Format: sdk.FormatCUDA, Code: []byte(source)})), "k", nil))
}

func launch(k sdk.Kernel, blocks, threads uint32) *sdk.Launch {
	return &sdk.Launch{Kernel: k, Grid: sdk.Dim{X: blocks, Y: 1, Z: 1}, Block: sdk.Dim{X: threads, Y: 1, Z: 1}}
}

func TestABlockAboveTheLaunchBoundsIsABadArgument(t *testing.T) {
	d := layered(t)
	s, k := d.stream(), d.kernel(`extern "C" __global__ void __launch_bounds__(64) k() { __trap(); }`)
	err := d.Launch(s, launch(k, 1, 128))
	Fails(t, err, sdk.ErrInvalidArgument, "64 threads")
	vendorCode(t, err, 719)
	// A kernel that crashes gives the same number.
	OK(t, d.Launch(s, launch(k, 1, 64)))
	Fails(t, d.SyncStream(t.Context(), s), sdk.ErrDeviceLost)
	Fails(t, d.Launch(s, launch(k, 1, 64)), sdk.ErrDeviceLost)
}

func TestAGridHasFewerThan2To32Threads(t *testing.T) {
	const source, blocks = `extern "C" __global__ void k() { if (gridDim.x == 1) __trap(); }`, math.MaxUint32/256 + 2
	d := bare(t)
	s := d.stream()
	OK(t, d.Launch(s, launch(d.kernel(source), blocks, 256)))
	Fails(t, d.SyncStream(t.Context(), s), sdk.ErrDeviceLost) // The grid was cut to one block.

	d = layered(t)
	Fails(t, d.Launch(d.stream(), launch(d.kernel(source), blocks, 256)), sdk.ErrInvalidArgument, "2^32")
}

func TestWaitingForAnEventHoldsItsLock(t *testing.T) {
	wait := func(d *rig) (sdk.Gate, sdk.Event, chan error) {
		s, done := d.stream(), make(chan error, 1)
		gate, e := Must(d.Hold(s)), d.recorded(s)
		calls := d.lib.Lookup("sim_calls")
		before := calls.Call()
		go func() { done <- d.SyncEvent(context.Background(), e) }()
		// The wait itself is the third call, after those for the capture mode and the current device.
		for calls.Call() < before+3 {
			runtime.Gosched()
		}
		return gate, e, done
	}
	d := bare(t)
	gate, e, _ := wait(d)
	d.blocks(gate, func() error { return ErrOf(d.QueryEvent(e)) })

	d = layered(t)
	gate, e, done := wait(d)
	OK(t, ErrOf(d.QueryEvent(e)), d.WaitEvent(d.stream(), e), d.Release(gate), <-done)
}

func TestAGateStallsItsHardwareQueue(t *testing.T) {
	d := bare(t)
	streams := []sdk.Stream{d.stream(), d.stream(), d.stream(), d.stream(), d.stream()}
	gate := Must(d.Hold(streams[0]))
	OK(t, d.SyncEvent(t.Context(), d.recorded(streams[3])))
	d.blocks(gate, func() error { return d.SyncEvent(t.Context(), d.recorded(streams[4])) })

	r := Must(host.New(host.WithLinked(Provider(WithLibrary(Simulator(t, "libamdhip64.so"))))))
	defer r.Close()
	device := Must(r.Device(t.Context(), "hip"))
	held := Must(device.PooledStream(nil))
	Must(held.Hold()) // Closing the runtime opens it.
	for range 16 {
		if s, e := Must(device.PooledStream(nil)), Must(device.NewEvent(nil)); s.ID() != held.ID() {
			OK(t, e.Record(s), e.Synchronize(t.Context()))
		}
	}
}

func TestTheCompilerIsToldItsTarget(t *testing.T) {
	v := vendor
	v.Architecture = func(*driverapi.API, int32) string { return "" }
	src := sdk.Source{Format: sdk.FormatCUDA, Code: gpu.ProbeSource, Options: []string{"-I/opt/multi-arch/include"}}
	Fails(t, ErrOf(open(t, v).LoadModule(t.Context(), src)), sdk.ErrCompile)
	OK(t, ErrOf(layered(t).LoadModule(t.Context(), src)))
}

func TestCardsWithNoSerialNumberAreToldApartByAddress(t *testing.T) {
	devices := Must(Provider(WithLibrary(Simulator(t, "libamdhip64.so"))).New().Describe(t.Context())).Devices
	if a, b := devices[0].UUID, devices[1].UUID; a != "pci-0000:41:00.0" || b != "pci-0000:42:00.0" {
		t.Errorf("the UUIDs are %q and %q", a, b)
	}
}

func TestAnExtensionsWorkOnAForkMustBeJoinedToo(t *testing.T) {
	d := layered(t)
	s, fork, m := d.stream(), d.stream(), Must(d.Alloc(2, sdk.AllocOptions{}))
	c := sdk.StridedCopy{Width: 1, Dims: 1, Shape: [sdk.MaxCopyDims]int64{1}}
	regions := []sdk.Region{{Memory: m, Size: 1}, {Memory: m, Offset: 1, Size: 1}}
	call := sdk.Call{Op: &sdk.OpCopyStrided.Operation, Stream: fork, Regions: regions, Payload: plain.Bytes(&c)}
	OK(t, d.BeginCapture(s), d.WaitEvent(fork, d.recorded(s)), d.Invoke(t.Context(), &call))
	Fails(t, ErrOf(d.EndCapture(s)), sdk.ErrCapture, "did not wait")
}

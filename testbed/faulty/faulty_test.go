package faulty_test

import (
	"context"
	"time"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/sdk"
)

// faulty is the CPU device with some methods replaced. Each starts as the real one.
type faulty struct {
	driver.Device
	alloc         func(int64, sdk.AllocOptions) (sdk.Memory, error)
	free          func(sdk.Memory) error
	write         func(context.Context, sdk.Stream, sdk.Region, []byte) error
	read          func(context.Context, sdk.Stream, []byte, sdk.Region) error
	copy          func(sdk.Stream, sdk.Region, sdk.Region) error
	fill          func(sdk.Stream, sdk.Region, uint32, int) error
	newStream     func(sdk.StreamOptions) (sdk.Stream, error)
	destroyStream func(sdk.Stream) error
	queryStream   func(sdk.Stream) (bool, error)
	syncStream    func(context.Context, sdk.Stream) error
	record        func(sdk.Event, sdk.Stream) error
	wait          func(sdk.Stream, sdk.Event) error
	queryEvent    func(sdk.Event) (bool, error)
	syncEvent     func(context.Context, sdk.Event) error
	hold          func(sdk.Stream) (sdk.Gate, error)
	release       func(sdk.Gate) error
	callback      func(sdk.Stream, func()) error
	elapsed       func(sdk.Event, sdk.Event) (time.Duration, error)
	launch        func(sdk.Stream, *sdk.Launch) error
	kernel        func(sdk.Module, string, []sdk.Param) (sdk.Kernel, error)
	launchGraph   func(sdk.Stream, sdk.Graph) error
	endCapture    func(sdk.Stream) (sdk.Graph, error)
	lend          func(context.Context, sdk.Memory) (uintptr, error)
	borrow        func(uintptr, int64, sdk.AllocOptions) (sdk.Memory, error)
	waitPeer      func(sdk.Stream, int, sdk.Event) error
	invoke        func(context.Context, *sdk.Call) error
}

func newFaulty(d driver.Device) *faulty {
	return &faulty{
		d, d.Alloc, d.Free, d.Write, d.Read, d.Copy, d.Fill, d.NewStream, d.DestroyStream, d.QueryStream, d.SyncStream, d.RecordEvent,
		d.WaitEvent, d.QueryEvent, d.SyncEvent, d.Hold, d.Release, d.Callback, d.Elapsed, d.Launch, d.Kernel, d.LaunchGraph,
		d.EndCapture, d.Lend, d.Borrow, d.WaitPeerEvent, d.Invoke,
	}
}

type (
	ctx    = context.Context
	stream = sdk.Stream
	event  = sdk.Event
	region = sdk.Region
)

func (f *faulty) Alloc(n int64, o sdk.AllocOptions) (sdk.Memory, error) { return f.alloc(n, o) }
func (f *faulty) Invoke(c ctx, call *sdk.Call) error                    { return f.invoke(c, call) }
func (f *faulty) Free(m sdk.Memory) error                               { return f.free(m) }
func (f *faulty) Write(c ctx, s stream, dst region, src []byte) error   { return f.write(c, s, dst, src) }
func (f *faulty) Read(c ctx, s stream, dst []byte, src region) error    { return f.read(c, s, dst, src) }
func (f *faulty) Copy(s stream, dst, src region) error                  { return f.copy(s, dst, src) }
func (f *faulty) Fill(s stream, dst region, p uint32, w int) error      { return f.fill(s, dst, p, w) }
func (f *faulty) NewStream(o sdk.StreamOptions) (stream, error)         { return f.newStream(o) }
func (f *faulty) DestroyStream(s stream) error                          { return f.destroyStream(s) }
func (f *faulty) QueryStream(s stream) (bool, error)                    { return f.queryStream(s) }
func (f *faulty) SyncStream(c ctx, s stream) error                      { return f.syncStream(c, s) }
func (f *faulty) RecordEvent(e event, s stream) error                   { return f.record(e, s) }
func (f *faulty) WaitEvent(s stream, e event) error                     { return f.wait(s, e) }
func (f *faulty) QueryEvent(e event) (bool, error)                      { return f.queryEvent(e) }
func (f *faulty) SyncEvent(c ctx, e event) error                        { return f.syncEvent(c, e) }
func (f *faulty) Hold(s stream) (sdk.Gate, error)                       { return f.hold(s) }
func (f *faulty) Release(g sdk.Gate) error                              { return f.release(g) }
func (f *faulty) Callback(s stream, fn func()) error                    { return f.callback(s, fn) }
func (f *faulty) Elapsed(a, b event) (time.Duration, error)             { return f.elapsed(a, b) }
func (f *faulty) Launch(s stream, l *sdk.Launch) error                  { return f.launch(s, l) }
func (f *faulty) LaunchGraph(s stream, g sdk.Graph) error               { return f.launchGraph(s, g) }
func (f *faulty) EndCapture(s stream) (sdk.Graph, error)                { return f.endCapture(s) }
func (f *faulty) Lend(c ctx, m sdk.Memory) (uintptr, error)             { return f.lend(c, m) }
func (f *faulty) WaitPeerEvent(s stream, o int, e event) error          { return f.waitPeer(s, o, e) }

func (f *faulty) Kernel(m sdk.Module, name string, p []sdk.Param) (sdk.Kernel, error) {
	return f.kernel(m, name, p)
}

func (f *faulty) Borrow(a uintptr, n int64, o sdk.AllocOptions) (sdk.Memory, error) {
	return f.borrow(a, n, o)
}

// aside runs fn on a private stream and waits for it, as a driver's blocking call would.
func (f *faulty) aside(fn func(stream) error) error {
	s, _ := f.Device.NewStream(sdk.StreamOptions{})
	defer f.Device.DestroyStream(s) //nolint:errcheck // The handle is live.
	if err := fn(s); err != nil {
		return err
	}
	return f.Device.SyncStream(context.Background(), s)
}

type faultyBackend struct {
	sdk.Backend
	bug bug
}

func (b bug) provider() sdk.Provider {
	return sdk.Provider{Name: "faulty", New: func() sdk.Backend { return faultyBackend{cpu.Provider(cpu.WithDevices(2)).New(), b} }}
}

func (b faultyBackend) Describe(c ctx) (sdk.Info, error) {
	info, err := b.Backend.Describe(c)
	if b.bug.describe != nil {
		b.bug.describe(&info.Devices[0])
	}
	return info, err
}

func (b faultyBackend) Open(c ctx, ordinal int) (sdk.Device, error) {
	d, err := driver.Open(c, b.Backend, ordinal, sdk.DeviceInfo{})
	if err != nil {
		return nil, err
	}
	f := newFaulty(d)
	if b.bug.plant != nil {
		b.bug.plant(f, d)
	}
	return f, nil
}

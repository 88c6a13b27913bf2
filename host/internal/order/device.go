package order

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/supervise"
	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/layer/race"
	"github.com/backplane/backplane/internal/layer/trace"
	"github.com/backplane/backplane/sdk"
)

// Config says which device to open, and how.
type Config struct {
	Instance *supervise.Instance
	Ordinal  int
	// Name is how errors call it, as in "cuda:0".
	Name string
	// Mapped is set for a device in a plugin process whose memory can be mapped in this one.
	Mapped bool
	// Importer is the backend that maps it, or nil for host memory.
	Importer *supervise.Backend
	Logger   *slog.Logger
	// Progress is how long one operation may run before the device counts as hung, or zero.
	Progress time.Duration
	// Limit holds the limit on device memory, which outlasts the device. It may be nil.
	Limit *atomic.Int64
	// These three are nil unless they are switched on.
	Trace   *trace.File
	Checker *race.Checker
	OnLeak  func(Leak)
}

// Device is an open device.
type Device struct {
	Config
	// Info is what the backend declared.
	Info sdk.DeviceInfo
	// Driver is the backend's device, under whichever of the layers are on.
	Driver driver.Device
	// Objects lists what the backend has made, so that all of it is destroyed with the device.
	Objects *ref.Registry
	// Default is the default stream, which the device owns.
	Default *Stream
	// Lowest and Highest bound the priorities of streams.
	Lowest, Highest int
	// Memory has device memory, and Pinned and Staging have host memory that copies can reach.
	Memory, Pinned, Staging Heap

	layers
	// queueDepth is how many unfinished operations a stream may have, or zero for any number.
	queueDepth uint64

	// calls has a reference for each call in the backend that holds no stream's lock. idle is
	// closed when the last has returned, after Stop.
	calls ref.Count
	idle  chan struct{}
	// mayHaveGroups is set by the first call of the collectives. groupsFinished is set by Stop, for Drain.
	mayHaveGroups  atomic.Bool
	groupsFinished <-chan error

	reclaimer reclaimer
	disposer  disposer
	waits     waitSlots
	fences    fenceCache
	standby   standbyList
	journal   damage.Journal
	claims    claimList
	// gates has those that are closed.
	gates handle.Table[sdk.Gate, struct{}]
	// captures counts those that are known to be in progress, foreign ones too.
	captures atomic.Int32

	// mu guards the fields below, and the members of foreign captures.
	mu lock.Mutex[lock.Device]
	// streams has every stream that is open or still has work.
	streams map[*Stream]struct{}
	// natives has the open ones, by the vendor's handle.
	natives map[uintptr]*Stream
	pools   map[int]*streamPool
	// foreign has other libraries' captures in progress, by the vendor's number.
	foreign map[uint64]*capture
	// unreleased has the foreign captures whose graphs may still exist.
	unreleased []*capture
	// orphans has the failures of closed streams, until Synchronize reports them.
	orphans []error
}

// Open opens a device, and blocks meanwhile. Its instance shuts it down.
func Open(ctx context.Context, config Config) (_ *Device, err error) {
	inst := config.Instance
	d := &Device{
		Config: config, Info: inst.Info.Devices[config.Ordinal], idle: make(chan struct{}),
		streams: map[*Stream]struct{}{}, natives: map[uintptr]*Stream{}, pools: map[int]*streamPool{}, foreign: map[uint64]*capture{},
	}
	if d.Driver, err = driver.Open(ctx, inst.Impl, d.Ordinal, d.Info); err != nil {
		return nil, d.Fail("open", err)
	}
	inst.Retain()
	d.Objects = ref.NewRegistry(
		func(err error) { d.Note("release", err) },
		func() { d.Note("close", errors.Join(d.Driver.Close(), inst.Release())) })
	d.addLayers(ctx)
	d.queueDepth = d.usableDepth()
	d.reclaimer.init(d)
	d.Memory.init(d, deviceMemory)
	d.Pinned.init(d, pinnedMemory)
	d.Staging.init(d, stagingMemory)

	if d.Has(sdk.CapPriorities) {
		d.Lowest, d.Highest, err = d.Driver.PriorityRange()
	}
	if err == nil {
		d.Default, err = d.NewStream(0)
	}
	if err != nil {
		d.Destroy()
		return nil, d.Fail("open", err)
	}
	inst.BeforeLoss(d.journal.Abandon) // Another device may have imported the memory that this one is writing.
	if d.Progress > 0 {
		go d.watchProgress()
	}
	return d, nil
}

// Has reports whether the backend declared all of c.
func (d *Device) Has(c sdk.Capabilities) bool { return d.Info.Capabilities.Has(c) }

// Enter keeps the device open until Exit, for a call to the backend. Work that is submitted
// under a stream's lock needs none, since Drain takes those locks.
func (d *Device) Enter() error {
	if err := d.Instance.Err(); err != nil {
		return err
	}
	if !d.calls.TryRetain() {
		return d.Instance.Err()
	}
	return nil
}

// Exit undoes Enter.
func (d *Device) Exit() {
	if d.calls.Release() {
		close(d.idle)
	}
}

func (d *Device) allStreams() []*Stream {
	d.mu.Lock()
	defer d.mu.Unlock()
	return slices.Collect(maps.Keys(d.streams))
}

// Stop implements [supervise.Device].
func (d *Device) Stop() error {
	if _, last := d.calls.Close(); last {
		close(d.idle)
	}
	d.groupsFinished = d.finishGroups()
	return d.Fail("close", d.openGates())
}

// closingPatience is how long a collective may wait for a peer once its device is closing.
const closingPatience = 3 * time.Second

// finishGroups has the backend give up collectives that wait for a peer which may never come, since those would
// keep the device from draining. It does not block, and the channel receives the failure of any such work.
func (d *Device) finishGroups() <-chan error {
	done := make(chan error, 1)
	number, err := driver.Find(d.Info.Operations, &sdk.OpCloseGroups.Operation)
	if err != nil || !d.mayHaveGroups.Load() || errors.Is(d.Instance.Err(), sdk.ErrDeviceLost) {
		close(done)
		return done
	}
	go func() {
		defer close(done)
		patience := closingPatience
		if err := d.Driver.Invoke(context.Background(), &sdk.Call{Op: &d.Info.Operations[number], Payload: plain.Bytes(&patience)}); errors.Is(err, sdk.ErrWorkFailed) {
			done <- d.Fail("close", err)
		}
	}()
	return done
}

// Drain implements [supervise.Device].
func (d *Device) Drain(ctx context.Context) error {
	select {
	case <-d.idle:
	case <-ctx.Done():
		return ctx.Err()
	}
	streams := d.allStreams()
	for _, s := range streams {
		s.AbandonCapture() // It takes the stream's lock, which waits out a submission in progress.
	}
	if err := d.openGates(); err != nil { // Such a submission may have closed one.
		return d.Fail("close", err)
	}
	for _, s := range streams {
		s.drain(ctx)
	}
	select {
	case err := <-d.groupsFinished:
		return cmp.Or(ctx.Err(), err)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// drain ignores failures. They do not make closing fail, and other streams may still be running.
func (s *Stream) drain(ctx context.Context) {
	var end *Fence
	s.mu.Lock()
	if s.submitted.Load() > s.finished.Load() && s.fenceTailLocked() == nil {
		end = s.tail.retain()
	}
	s.mu.Unlock()
	if end != nil {
		defer end.Release()
		_ = end.waitAs(ctx, housekeeping)
	}
}

// Destroy implements [supervise.Device]. Memory that was lent out stays until it is returned.
func (d *Device) Destroy() {
	if d.trace != nil {
		d.trace.Stop()
	}
	for _, s := range d.allStreams() {
		position{s, unbounded}.dropSignalsUpTo()
	}
	d.standby.drop()
	d.releaseForeignGraphs()
	d.reclaimer.flush()
	for busy := true; busy; {
		busy, _ = d.disposer.wait(context.Background()) // Only its context makes it fail.
	}
	d.Objects.Close()
	for _, h := range d.heaps() {
		h.dropSpares()
	}
}

func (d *Device) heaps() [3]*Heap { return [...]*Heap{&d.Memory, &d.Pinned, &d.Staging} }

package host

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

// instance is one life of a backend: one plugin process, or one linked object.
// Handles point at their instance, so they can never reach a later one.
type instance struct {
	backend *backend
	impl    sdk.Backend
	// process is nil unless the backend runs in a plugin process.
	process driver.Supervised
	// predecessor is closed once the plugin before this one can touch no memory.
	predecessor <-chan struct{}
	started     time.Time
	described   []sdk.DeviceInfo
	infos       []DeviceInfo

	end atomic.Pointer[ending]
	// ctx ends with the instance.
	ctx    context.Context // It is the instance's lifetime, not a call's.
	cancel context.CancelFunc

	lock    ctxMutex
	devices []*Device
	// users counts the devices that are not yet closed, and the instance itself.
	users     atomic.Int32
	closeImpl func() error
}

type ending struct {
	cause error
	at    time.Time
}

func startInstance(ctx context.Context, b *backend, previous *instance) (*instance, error) {
	r := b.runtime
	impl, info, err := b.source.Start(ctx, load.Options{
		Logger: r.logger, Start: r.timeouts.Start, Heartbeat: r.timeouts.Heartbeat, Stall: r.timeouts.Stall,
	})
	if err != nil {
		return nil, err
	}
	inst := &instance{
		backend: b, impl: impl, started: time.Now(), described: info.Devices,
		lock: make(ctxMutex, 1), devices: make([]*Device, len(info.Devices)),
	}
	inst.ctx, inst.cancel = context.WithCancel(context.Background())
	inst.closeImpl = sync.OnceValue(inst.impl.Close)
	inst.users.Store(1)
	for i := range info.Devices {
		inst.infos = append(inst.infos, b.deviceInfo(&info, i))
	}
	if previous != nil && previous.process != nil {
		inst.predecessor = previous.process.Exited()
	}
	if process, ok := impl.(driver.Supervised); ok {
		inst.process = process
		go func() {
			select {
			case <-process.Lost():
				inst.lose(process.Err())
			case <-inst.ctx.Done():
			}
		}()
	}
	r.logger.Debug("backend started", "backend", b.source.Name, "mode", b.source.Mode, "library", info.Library)
	return inst, nil
}

func (b *backend) deviceInfo(info *sdk.Info, ordinal int) DeviceInfo {
	name := b.source.Name
	d := DeviceInfo{
		DeviceInfo: info.Devices[ordinal],
		Name:       fmt.Sprintf("%s:%d", name, ordinal), Backend: name, Ordinal: ordinal, Mode: Mode(b.source.Mode),
		Library: info.Library, Driver: info.Driver, Emulation: info.Emulation,
	}
	d.Type = cmp.Or(d.Type, name)
	// The host lends a plugin's memory itself, if it can map it here.
	if d.Capabilities.Has(sdk.CapSharedMemory|sdk.CapStableAddresses) && (d.DLPack.Type.IsHost() || b.runtime.importers[name] != nil) {
		d.Capabilities |= sdk.CapDLPack
	}
	return d
}

func (inst *instance) alive() bool {
	if inst.process != nil {
		if err := inst.process.Err(); err != nil {
			inst.lose(err)
		}
	}
	return inst.end.Load() == nil
}

// err returns why the instance has ended, or nil.
func (inst *instance) err() error {
	if end := inst.end.Load(); end != nil {
		return end.cause
	}
	return nil
}

func (inst *instance) open(ctx context.Context, ordinal int) (*Device, error) {
	if err := inst.lock.acquire(ctx); err != nil {
		return nil, err
	}
	defer inst.lock.release()
	if d := inst.devices[ordinal]; d != nil {
		return d, d.Err()
	}
	d := &Device{inst: inst, info: inst.infos[ordinal], declared: inst.described[ordinal].Capabilities}
	if err := d.open(ctx); err != nil {
		return nil, d.fail("open", err)
	}
	inst.devices[ordinal] = d
	return d, nil
}

// finish ends the instance. It reports whether the caller must tear it down.
func (inst *instance) finish(cause error) bool {
	return inst.end.CompareAndSwap(nil, &ending{cause, time.Now()})
}

// lose ends the instance because its device or plugin is gone. It does not block.
func (inst *instance) lose(cause error) {
	if inst.end.Load() != nil {
		return
	}
	r := inst.backend.runtime
	r.retiring.Add(1)
	if !inst.finish(cause) {
		r.retiring.Done()
		return
	}
	r.logger.Warn("device lost", "backend", inst.backend.source.Name, "cause", cause)
	go func() {
		defer r.retiring.Done()
		_ = inst.teardown() // Whatever fails now has the cause that was just logged.
	}()
}

// teardown goes through the devices in phases, since a stream of one may wait
// for, or copy from, another.
func (inst *instance) teardown() error {
	inst.cancel()
	ctx, cancel := context.WithTimeout(context.Background(), inst.backend.runtime.timeouts.Close)
	defer cancel()
	if errors.Is(inst.err(), sdk.ErrDeviceLost) && inst.process != nil {
		_ = inst.closeImpl() // It wakes every waiter.
	}
	if err := inst.lock.acquire(context.Background()); err != nil {
		return err
	}
	defer inst.lock.release()
	each := func(phase func(*Device) error) (err error) {
		for _, d := range inst.devices {
			if d != nil {
				err = errors.Join(err, d.fail("close", phase(d)))
			}
		}
		return err
	}
	drain := func(d *Device) error { return d.drain(ctx) }
	err := errors.Join(each((*Device).stop), each(drain))
	if ctx.Err() != nil {
		err = sdk.Errorf(sdk.ErrCanceled, "%s: queued work did not finish: %w", inst.backend, ctx.Err())
		if inst.process == nil {
			return err // Leaking is safer than freeing what the work still uses.
		}
		_ = inst.closeImpl()
		ctx = context.Background()
		_ = each(drain) // Every call returns now that the plugin is gone.
	}
	_ = each(func(d *Device) error { d.release(); return nil })
	if inst.process != nil {
		// Memory that is still lent out is mapped here, and needs no plugin.
		err = errors.Join(err, inst.closeImpl())
	}
	return errors.Join(err, inst.release())
}

func (inst *instance) release() error {
	if inst.users.Add(-1) > 0 {
		return nil
	}
	return inst.closeImpl()
}

package host

import (
	"context"
	"slices"

	"github.com/backplane/backplane/host/internal/core"
	"github.com/backplane/backplane/host/internal/counters"
	"github.com/backplane/backplane/host/internal/exchange"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/host/internal/supervise"
	"github.com/backplane/backplane/internal/base/interrupt"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

// opened is what an instance keeps for an open device, and shuts down when it ends.
type opened struct {
	*core.Device
	public *Device
}

// Stop implements [supervise.Device].
func (d opened) Stop() error {
	d.public.groups.Begin(d.Device.Device)
	return d.Device.Stop()
}

// Drain implements [supervise.Device].
func (d opened) Drain(ctx context.Context) error {
	if err := d.Device.Drain(ctx); err != nil {
		return err
	}
	return d.public.groups.Wait(ctx)
}

// Destroy implements [supervise.Device].
func (d opened) Destroy() {
	d.Device.Destroy()
	d.public.account.Retire(d.Device)
}

// open returns the device of inst with that ordinal. It blocks if the device is not open yet.
func (r *Runtime) open(ctx context.Context, inst *supervise.Instance, ordinal int) (*Device, error) {
	d, err := inst.Open(ctx, ordinal, func(ctx context.Context) (supervise.Device, error) { return r.newDevice(ctx, inst, ordinal) })
	if err != nil {
		return nil, err
	}
	return d.(opened).public, nil // The instance has only what newDevice gave it.
}

// newDevice opens a device for the first time in the life of inst.
func (r *Runtime) newDevice(ctx context.Context, inst *supervise.Instance, ordinal int) (_ opened, err error) {
	d := &Device{runtime: r, info: describe(inst, ordinal), lifetime: interrupt.Allow(inst.Context())}
	d.argumentMask = driver.ArgumentMask(d.info.DeviceInfo)
	config := core.Config{Config: order.Config{
		Instance: inst, Ordinal: ordinal, Name: d.info.Name, Logger: r.logger, Trace: r.trace, Checker: r.checker,
		Mapped: d.Has(sdk.CapDLPack) && !inst.Info.Devices[ordinal].Capabilities.Has(sdk.CapDLPack),
	}}
	account := new(counters.Account) // An importer's device is none of the program's.
	if !inst.Backend.IsImporter() {
		account = r.accounts.Of(d.info.Backend, ordinal)
	}
	config.Limit = &account.Limit
	if inst.Isolated() {
		config.Progress = r.timeouts.Progress
	}
	if report := r.onLeak; report != nil {
		config.OnLeak = func(leak memory.Leak) { report(Leak(leak)) }
	}
	if d.core, err = core.Open(ctx, config); err != nil {
		return opened{}, err
	}
	d.account = account
	account.Add(d.core)
	d.defaultStream = &Stream{dev: d, core: d.core.Default, shared: true}
	d.port = exchange.Port{
		Device:       d.core.Device,
		Heap:         &d.core.Memory,
		OpenImporter: func(ctx context.Context) (*order.Device, error) { return r.openImporter(ctx, d) },
		FindNative:   func(ctx context.Context) (*order.Device, error) { return r.findNative(ctx, d) },
	}
	return opened{d.core, d}, nil
}

// publicOf returns the program's handle for a device that the runtime has opened.
func publicOf(d *order.Device) *Device { return d.Instance.Opened(d.Ordinal).(opened).public }

// openImporter opens, in this process, the same hardware that d has in a plugin process.
func (r *Runtime) openImporter(ctx context.Context, d *Device) (*order.Device, error) {
	inst, err := d.core.Instance.Backend.Importer.Running(ctx)
	if err != nil {
		return nil, err
	}
	ordinal := slices.IndexFunc(inst.Info.Devices, func(info sdk.DeviceInfo) bool {
		return info.UUID == d.info.UUID && info.DLPack == d.info.DLPack && info.Capabilities.Has(sdk.CapDLPack|sdk.CapSharedMemory)
	})
	if ordinal < 0 {
		return nil, sdk.Errorf(sdk.ErrUnavailable, "the importer does not see device %q as %v", d.info.UUID, d.info.DLPack)
	}
	importer, err := r.open(ctx, inst, ordinal)
	if err != nil {
		return nil, err
	}
	return importer.core.Device, nil
}

// findNative returns the same hardware as d under a linked backend that has native streams, or else under d's importer.
// It returns nil if there is neither.
func (r *Runtime) findNative(ctx context.Context, d *Device) (*order.Device, error) {
	linked := slices.DeleteFunc(r.currentBackends(), func(b *supervise.Backend) bool { return b.Source.Mode != load.ModeLinked })
	search := r.search(linked, nil, NeedCapabilities(sdk.CapNative))
	found, ok := search.First(ctx, func(c *candidate) bool { return c.DLPack == d.info.DLPack })
	switch {
	case ok:
		return found.core.Device, nil
	case ctx.Err() != nil || d.core.Instance.Backend.Importer == nil:
		return nil, ctx.Err() // A search that was cut short does not show that there is none.
	}
	return r.openImporter(ctx, d)
}

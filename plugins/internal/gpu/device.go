package gpu

import (
	"cmp"
	"errors"
	"sync"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/plugins/internal/gpu/collectives"
	"github.com/backplane/backplane/plugins/internal/gpu/compiler"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/plugins/internal/gpu/pinned"
	"github.com/backplane/backplane/sdk"
)

type device struct {
	driverapi.Caller
	backend    *backend
	ordinal    int
	handle     int32
	caps       sdk.Capabilities
	properties sdk.Properties

	compiler func() (*compiler.Compiler, error)
	compiled handle.Table[sdk.Module, compiler.Result]
	builtins builtins
	products products
	host     hostCalls

	shared      handle.Table[uintptr, sharedMemory]
	growing     handle.Table[uintptr, *growing]
	peers       peers
	pinned      *pinned.Memory
	gates       handle.Table[sdk.Gate, pinned.Word]
	collectives *collectives.Device
}

func openDevice(b *backend, ordinal int, info *sdk.DeviceInfo) (_ *device, err error) {
	d := &device{backend: b, ordinal: ordinal, handle: b.handles[ordinal], caps: info.Capabilities, properties: info.Properties}
	d.Caller, err = b.driver.NewCaller(ordinal, d.handle, b.traits.StreamsCarryContext)
	if err != nil {
		return nil, err
	}
	d.compiler = sync.OnceValues(d.findCompiler)
	d.pinned = pinned.New(&d.Caller, d.caps.Has(sdk.CapPinnedMemory))
	d.collectives = b.collectives.NewDevice(d, &d.Caller, d.pinned, d.architecture())
	d.preloadBuiltins()
	if !d.caps.Has(sdk.CapGates) {
		return d, nil
	}
	// Getting memory for gates may wait for the device, so it must not be left
	// until a gate is holding it.
	// A driver may refuse what it has declared. That is for Hold to report.
	if err := d.pinned.GrowWords(); err != nil && !errors.Is(err, sdk.ErrUnsupported) {
		return nil, cmp.Or(err, d.Close())
	}
	return d, nil
}

func (d *device) Close() error {
	d.backend.open.Remove(uint64(d.ordinal))
	d.collectives.EndGroups()
	d.releaseGates()
	return cmp.Or(d.pinned.Close(), d.collectives.FreeNotes(), d.unloadBuiltins(), d.closeProducts(), d.ReleaseDriverContext())
}

func (d *device) architecture() string {
	name, _ := d.properties.Text(sdk.PropArchitecture)
	return name
}

func (d *device) outcomes() *collectives.Outcomes { return &d.backend.collectives.Outcomes }

func (d *device) key(s sdk.Stream) collectives.StreamKey {
	return collectives.StreamKey{Device: d.collectives, Native: native(s)}
}

package gpu

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/plugins/internal/gpu/collectives"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/plugins/internal/hostcode"
	"github.com/backplane/backplane/sdk"
)

type backend struct {
	vendor                             *Vendor
	driverPath, compilerPath, blasPath string
	cacheFolder, cacheMiB              string
	hostModules                        map[string]sdk.HostModule

	info    func() (sdk.Info, error)
	driver  *driverapi.Driver
	api     *driverapi.API
	traits  Traits
	handles []int32

	open        handle.Table[uint64, *device]
	collectives collectives.Backend
}

// Config is what a program has set for a backend.
type Config struct {
	// Library is the driver's path, or empty for a search.
	Library     string
	HostModules map[string]sdk.HostModule
}

// Provider returns the backend for v under a name, with a vendor package's options applied to its [Config].
func Provider[Option ~func(*Config)](name string, v *Vendor, options []Option) sdk.Provider {
	c := Config{HostModules: map[string]sdk.HostModule{}}
	for _, option := range options {
		option(&c)
	}
	return sdk.Provider{Name: name, New: func() sdk.Backend { return New(v, c) }}
}

// New returns the backend for v, which loads the driver when it is described.
func New(v *Vendor, c Config) sdk.Backend {
	b := &backend{vendor: v, driverPath: c.Library, collectives: collectives.Backend{Vendor: &v.Collectives}}
	b.hostModules = hostcode.WithProbes(c.HostModules, b.fillProbe)
	b.info = sync.OnceValues(b.load)
	return b
}

// Configure implements [sdk.Configurer].
func (b *backend) Configure(options map[string]string) error {
	known := map[string]*string{
		"library": &b.driverPath, "compiler": &b.compilerPath, "collectives": &b.collectives.Path,
		"cache": &b.cacheFolder, "cache-mib": &b.cacheMiB,
	}
	if b.vendor.BLAS != nil {
		known["blas"] = &b.blasPath
	}
	for name, value := range options {
		if known[name] == nil {
			return sdk.Errorf(sdk.ErrInvalidArgument, "it has no option %q; there are %q", name, slices.Sorted(maps.Keys(known)))
		}
		*known[name] = value
	}
	return nil
}

func (b *backend) load() (sdk.Info, error) {
	loaded, err := driverapi.Load(&b.vendor.Driver, b.driverPath)
	if err != nil {
		return sdk.Info{}, unavailable(err)
	}
	b.driver, b.api, b.traits = loaded, &loaded.API, b.vendor.Traits(loaded.Version)
	info := sdk.Info{Library: loaded.Library.Path(), Emulation: loaded.Emulation, Driver: b.traits.Version}
	for ordinal := range loaded.DeviceCount {
		d, err := b.describe(ordinal, loaded.DeviceCount)
		if err != nil {
			return sdk.Info{}, unavailable(err)
		}
		info.Devices = append(info.Devices, d)
	}
	return info, nil
}

func unavailable(err error) error {
	e := sdk.AsError(err)
	e.Code = sdk.ErrUnavailable
	return e
}

func (b *backend) Describe(context.Context) (sdk.Info, error) { return b.info() }

func (b *backend) Open(_ context.Context, ordinal int) (sdk.Device, error) {
	info, err := b.info()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= len(info.Devices) {
		return nil, sdk.Errorf(sdk.ErrNotFound, "no device %d among %d", ordinal, len(info.Devices))
	}
	d, err := openDevice(b, ordinal, &info.Devices[ordinal])
	if err != nil {
		return nil, err
	}
	b.open.Put(uint64(ordinal), d)
	declared, _ := driver.Complete(d, d.caps) // What this device lacks says so, and reaches no driver.
	if b.vendor.Wrap != nil {
		return b.vendor.Wrap(declared), nil
	}
	return declared, nil
}

// Close leaves the library loaded, since drivers do not survive being unloaded.
func (*backend) Close() error { return nil }

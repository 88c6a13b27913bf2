package xla

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/plugins/xla/internal/arrays"
	"github.com/backplane/backplane/plugins/xla/internal/inplace"
	"github.com/backplane/backplane/plugins/xla/internal/pjrt"
	"github.com/backplane/backplane/plugins/xla/internal/program"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/soft"
)

// Option configures the backend that [Provider] returns.
type Option func(*backend)

// WithLibrary makes the backend load the PJRT library at path. It takes precedence over the environment and the search.
func WithLibrary(path string) Option { return func(b *backend) { b.library = path } }

// WithClientOption passes an option to the PJRT client when the backend creates it. The names and their meanings are
// the library's own. The backend sets "preallocate" to false, unless an option sets it.
func WithClientOption[T string | int64 | float32 | bool](name string, value T) Option {
	return func(b *backend) { b.options[name] = value }
}

// Provider returns the provider of the backend named "xla". It loads nothing: the library is loaded when the backend is
// first used, and on a machine without one the backend is only unavailable.
func Provider(options ...Option) sdk.Provider {
	return sdk.Provider{Name: "xla", NewImporter: newImporter, New: func() sdk.Backend {
		b := &backend{options: map[string]any{}, findOwner: findOwner}
		for _, option := range options {
			option(b)
		}
		b.info = sync.OnceValues(b.load)
		return b
	}}
}

// backend is the [sdk.Backend] for one PJRT library.
type backend struct {
	library string
	options map[string]any
	// These are the program's settings for the cache of compiled code.
	cacheFolder, cacheMiB string
	// findOwner is the function of that name, unless a test wants the device for other hardware.
	findOwner func(*pjrt.Client) (*owner, error)

	// info calls load once, and returns its result from then on. load sets the fields below.
	info   func() (sdk.Info, error)
	client *pjrt.Client
	cache  *program.Cache
	// owner is nil if only XLA can reach the devices' memory.
	owner *owner
}

// Configure implements [sdk.Configurer]. An option that the backend does not have itself goes to the PJRT client.
func (b *backend) Configure(options map[string]string) error {
	own := map[string]*string{"library": &b.library, "cache": &b.cacheFolder, "cache-mib": &b.cacheMiB}
	for name, text := range options {
		if setting := own[name]; setting != nil {
			*setting = text
		} else {
			b.options[name] = optionValue(text)
		}
	}
	return nil
}

func (b *backend) load() (_ sdk.Info, err error) {
	b.client, err = b.connect()
	if err == nil && b.client.OnHost() {
		err = checkHostOptions(b.options)
	}
	if len(b.options) > 0 && errors.Is(err, sdk.ErrInvalidArgument) {
		return sdk.Info{}, err // The program can mend its option, whereas any other error means that XLA cannot run here.
	}
	if err == nil {
		b.cache, err = program.NewCache(b.client, b.cacheFolder, b.cacheMiB)
	}
	if err == nil {
		b.owner, err = b.findOwner(b.client)
	}
	if err != nil {
		e := sdk.AsError(err)
		e.Code = sdk.ErrUnavailable
		return sdk.Info{}, e
	}
	c := b.client
	info := sdk.Info{Library: c.Path, Driver: fmt.Sprintf("PJRT API %s, %s", c.Version, strings.Join(strings.Fields(c.PlatformVersion), " "))}
	for ordinal, d := range c.Devices {
		device := sdk.DeviceInfo{
			Model: d.Kind, Capabilities: soft.Capabilities&^sdk.CapCapture | sdk.CapKernels, Formats: []sdk.Format{sdk.FormatStableHLO},
			Properties: properties(d),
		}
		if b.owner != nil {
			inplace.Describe(&device, b.owner.Devices[b.owner.ordinals[ordinal]])
		} else {
			arrays.Describe(&device, d)
		}
		info.Devices = append(info.Devices, device)
	}
	return info, nil
}

// hostOptions are the options of XLA's CPU client, and two by which a program keeps a GPU's client from taking memory in
// advance, which the CPU's never does.
var hostOptions = []string{"asynchronous", "cpu_device_count", "max_inflight_computations_per_device", "memory_fraction", "preallocate"}

// checkHostOptions refuses an option that the CPU client does not have. That client would ignore it, unlike a GPU's.
func checkHostOptions(options map[string]any) error {
	for _, name := range slices.Sorted(maps.Keys(options)) {
		if !slices.Contains(hostOptions, name) {
			return sdk.Errorf(sdk.ErrInvalidArgument, "XLA's CPU client has no option %q; it takes %q", name, hostOptions)
		}
	}
	return nil
}

// properties returns what PJRT tells of a device. Each of the plugin's own attributes appears under "xla.", and those
// that XLA's GPUs have also appear under the SDK's names.
func properties(d *pjrt.Device) sdk.Properties {
	p := sdk.Properties{"xla.platform": d.Platform, sdk.PropMaxParams: int64(sdk.MaxDeclaredParams)}
	for name, value := range d.Attributes {
		p["xla."+name] = value
	}
	if cores, ok := p.Int("xla.core_count"); ok {
		p[sdk.PropComputeUnits] = cores
	}
	if name, ok := p.Text("xla.compute_capability"); ok {
		if d.Platform == "cuda" {
			name = "sm_" + strings.ReplaceAll(name, ".", "")
		}
		p[sdk.PropArchitecture] = name
	}
	return p
}

// connect loads the library and creates its client. The program's options win over those in the environment.
func (b *backend) connect() (*pjrt.Client, error) {
	options, err := optionsFromEnv()
	if err != nil {
		return nil, err
	}
	maps.Copy(options, b.options)
	if b.library == "" {
		b.library, err = findLibrary()
		if err != nil {
			return nil, err
		}
	}
	plugin, err := pjrt.Load(b.library)
	if err != nil {
		return nil, err
	}
	// A GPU client takes most of the card's memory unless it is told not to. Other clients may refuse that option, and
	// are then created without it.
	const preallocate = "preallocate"
	if _, set := options[preallocate]; !set {
		options[preallocate] = false
		if client, err := plugin.NewClient(options); err == nil || !strings.Contains(err.Error(), preallocate) {
			return client, err
		}
		delete(options, preallocate)
	}
	return plugin.NewClient(options)
}

func (b *backend) Describe(context.Context) (sdk.Info, error) { return b.info() }

func (b *backend) Open(ctx context.Context, ordinal int) (sdk.Device, error) {
	info, err := b.info()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= len(info.Devices) {
		return nil, sdk.Errorf(sdk.ErrNotFound, "no device %d among %d", ordinal, len(info.Devices))
	}
	d := b.client.Devices[ordinal]
	if b.owner == nil {
		return arrays.Open(d, b.cache, info.Devices[ordinal].TotalMemory), nil
	}
	own := b.owner.ordinals[ordinal]
	memory, err := driver.Open(ctx, b.owner, own, b.owner.Devices[own])
	if err != nil {
		return nil, err
	}
	return inplace.Open(d, b.cache, memory, b.owner.Devices[own]), nil
}

func (b *backend) Close() (err error) {
	if b.client == nil {
		return nil
	}
	if b.owner != nil {
		err = b.owner.Close()
	}
	if b.cache != nil {
		b.cache.Clear()
	}
	return cmp.Or(b.client.Close(), err)
}

package host

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host/internal/exchange"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/selection"
	"github.com/backplane/backplane/host/internal/supervise"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

// Requirement narrows the devices that [Runtime.Device] accepts.
type Requirement struct {
	capabilities sdk.Capabilities
	freeMemory   int64
	// formats is a pointer so that requirements can be compared.
	formats *[]sdk.Format
}

// NeedCapabilities accepts only a device that has all of c.
func NeedCapabilities(c sdk.Capabilities) Requirement { return Requirement{capabilities: c} }

// NeedFreeMemory accepts only a device with that many bytes free or cached.
func NeedFreeMemory(bytes int64) Requirement { return Requirement{freeMemory: bytes} }

// NeedFormat accepts only a device that runs kernels in at least one of these formats. Without this requirement, "auto"
// may choose a device for which the program has no code.
//
// The formats of builtin modules count only for a backend that the program has added, or that the selector names. So a
// plugin that somebody installs is never chosen for modules that it cannot have.
func NeedFormat(formats ...sdk.Format) Requirement {
	return Requirement{capabilities: sdk.CapKernels, formats: new(slices.Clone(formats))}
}

// ofAStranger returns needs as they apply to a plugin that the program has neither added nor named. The code of a builtin
// module is only a name, which means nothing to such a plugin, so those formats do not count.
func ofAStranger(needs []Requirement) []Requirement {
	needs = slices.Clone(needs)
	for i, need := range needs {
		if need.formats != nil {
			isBuiltin := func(f sdk.Format) bool { return f == sdk.FormatBuiltin || f == sdk.FormatHostBuiltin }
			needs[i].formats = new(slices.DeleteFunc(slices.Clone(*need.formats), isBuiltin))
		}
	}
	return needs
}

// check says why a device does not meet r. It leaves out free memory, which only an open device can tell.
func (r Requirement) check(info DeviceInfo) error {
	if lacking := r.capabilities &^ info.Capabilities; lacking != 0 {
		return fmt.Errorf("%s: it lacks %v", info.Name, lacking)
	}
	if r.formats != nil && !slices.ContainsFunc(*r.formats, func(f sdk.Format) bool { return slices.Contains(info.Formats, f) }) {
		return fmt.Errorf("%s: it takes the formats %v, and none of %v", info.Name, info.Formats, *r.formats)
	}
	return nil
}

// Device opens the first device that selector names and that meets needs. It blocks while backends load. The runtime
// owns the result, and returns the same Device until that device is lost.
//
// A selector is a list of terms with commas between them, in any letter case. The terms are:
//
//   - "NAME" is any device of the backend with that name, and "NAME:N" is its device number N. If that backend is
//     missing or does not load, a device that poses as that type will do, as HIP's do for "cuda".
//   - "gpu" is any accelerator.
//   - "auto" is any accelerator, or else any other device.
//
// An empty selector means the value of BACKPLANE_DEVICE, or else "auto". If no device is found, the error gives the
// reason for each candidate.
func (r *Runtime) Device(ctx context.Context, selector string, needs ...Requirement) (*Device, error) {
	selector = cmp.Or(strings.TrimSpace(selector), strings.TrimSpace(os.Getenv("BACKPLANE_DEVICE")), load.Auto)
	terms, err := selection.Parse(selector)
	if err != nil {
		return nil, err
	}
	search := r.search(r.currentBackends(), terms, needs...)
	if d, ok := search.Select(ctx, terms); ok {
		return d, nil
	}
	return nil, r.explain(ctx, search.Err(strconv.Quote(selector)))
}

// DeviceOf opens the device on which a DLPack tensor lies. It blocks while
// backends load. The runtime owns the result.
func (r *Runtime) DeviceOf(ctx context.Context, where dlpack.Device) (*Device, error) {
	if err := where.Validate(); err != nil {
		return nil, coded(err)
	}
	search := r.search(r.currentBackends(), nil, NeedCapabilities(sdk.CapDLPack))
	if d, ok := search.First(ctx, func(c *candidate) bool { return exchange.SameMemory(c.DLPack, where) }); ok {
		return d, nil
	}
	return nil, r.explain(ctx, search.Err(where.String()))
}

// explain returns the error for a search that has found nothing. That is notFound, unless the search was cut short.
func (r *Runtime) explain(ctx context.Context, notFound error) error {
	switch {
	case r.closed.Load():
		return errRuntimeClosed
	case ctx.Err() != nil:
		return sdk.AsError(ctx.Err())
	}
	return notFound
}

type candidate = selection.Candidate[*Device]

// search returns a search among backends for a device that meets needs.
func (r *Runtime) search(backends []*supervise.Backend, terms []selection.Term, needs ...Requirement) *selection.Search[*Device] {
	search := &selection.Search[*Device]{PassedOver: r.passedOver}
	for _, b := range backends {
		needs := needs
		if b.Source.Discovered && !slices.ContainsFunc(terms, func(t selection.Term) bool { return t.Names(b.Source.Name) }) {
			needs = ofAStranger(needs)
		}
		search.Backends = append(search.Backends, selection.Backend[*Device]{
			Name: b.Source.Name, Devices: func(ctx context.Context) ([]candidate, error) { return r.candidates(ctx, b, needs) },
		})
	}
	return search
}

func (r *Runtime) candidates(ctx context.Context, b *supervise.Backend, needs []Requirement) ([]candidate, error) {
	inst, err := b.Running(ctx)
	if err != nil {
		return nil, err
	}
	candidates := make([]candidate, len(inst.Info.Devices))
	for i := range candidates {
		info := describe(inst, i)
		candidates[i] = candidate{DeviceInfo: info.DeviceInfo, Ordinal: i, Alone: len(candidates) == 1,
			Open: func(ctx context.Context) (*Device, error) {
				var freeMemory int64
				for _, need := range needs {
					if err := need.check(info); err != nil {
						return nil, err
					}
					freeMemory = max(freeMemory, need.freeMemory)
				}
				d, err := r.open(ctx, inst, i)
				if err == nil && freeMemory > 0 {
					err = d.needFree(freeMemory)
				}
				return d, err
			}}
	}
	return candidates, nil
}

func (d *Device) needFree(bytes int64) error {
	free, _, err := d.MemoryInfo()
	if err != nil {
		return err
	}
	stats := d.MemoryStats()
	free += stats.Reserved - stats.Allocated
	if free < bytes {
		return fmt.Errorf("%v: %s is free, and %s is needed", d, memory.ByteSize(free), memory.ByteSize(bytes))
	}
	return nil
}

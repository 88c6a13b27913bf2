package host

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/counters"
	"github.com/backplane/backplane/host/internal/supervise"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/layer/race"
	"github.com/backplane/backplane/internal/layer/trace"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

// Runtime is a set of backends and their open devices. A program usually has one.
type Runtime struct {
	config
	// passedOver says which files the search for plugins could not use. It explains a name that is not found.
	passedOver []string
	// accounts has what is kept for each device that has been opened, however often that device is lost or closed.
	accounts counters.Accounts

	// trace and checker are nil unless they are switched on.
	trace   *trace.File
	checker *race.Checker

	// mu guards backends, and each change of closed.
	mu     lock.Mutex[lock.Runtime]
	closed atomic.Bool
	// backends are in the order of their names, which is the order in which "auto" tries them. CloseBackend replaces an
	// entry with its successor.
	backends []*supervise.Backend
}

// New returns a runtime with the backends that the options add, and with the plugins that it discovers. The caller
// closes the runtime. New loads and starts nothing: a backend is loaded when a device is first asked of it.
func New(options ...Option) (*Runtime, error) {
	if err := load.CheckNotPlugin(); err != nil {
		return nil, err
	}
	r := new(Runtime)
	r.backendOptions = map[string]map[string]string{}
	for _, option := range options {
		if option == nil {
			return nil, errNil("option")
		}
		option(&r.config)
	}
	if t := r.timeouts; min(t.Start, t.Heartbeat, t.Stall, t.Backoff, t.Close, t.Progress, t.Prepare) < 0 {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "a timeout is negative: %+v", t)
	}
	if r.logger == nil {
		r.logger = slog.New(slog.DiscardHandler)
	}

	sources, err := r.sources()
	if err != nil {
		return nil, err
	}
	names := slices.Sorted(maps.Keys(sources))
	for name := range r.backendOptions {
		if !slices.Contains(names, name) {
			return nil, sdk.Errorf(sdk.ErrInvalidArgument, "there are options for %q, and the backends are %v", name, names)
		}
	}
	for _, name := range names {
		source := sources[name]
		source.Options = r.backendOptions[name]
		r.backends = append(r.backends, supervise.NewBackend(source, r.logger, supervise.Timeouts(r.timeouts)))
	}
	if err := r.setImporters(names); err != nil {
		return nil, err
	}
	if err := r.startLayers(); err != nil {
		return nil, err
	}
	return r, nil
}

// setImporters gives each backend its importer, if it has one. names has the name of each of r.backends.
func (r *Runtime) setImporters(names []string) error {
	needNone := func(p sdk.Provider) bool { return p.NewImporter == nil }
	for _, p := range append(slices.DeleteFunc(slices.Clone(r.linked), needNone), r.importers...) {
		source := load.Linked(p)
		if err := source.Validate(); err != nil {
			return err
		}
		if p.NewImporter != nil {
			source.New = p.NewImporter
		} else {
			source.Options = r.backendOptions[p.Name]
		}
		if i := slices.Index(names, p.Name); i >= 0 {
			r.backends[i].SetImporter(source)
		}
	}
	return nil
}

// currentBackends returns a copy of r.backends.
func (r *Runtime) currentBackends() []*supervise.Backend {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.backends)
}

// sources returns, by name, where each backend comes from. A backend that an option names hides a discovered one.
func (r *Runtime) sources() (map[string]load.Source, error) {
	var given []load.Source
	for _, p := range r.linked {
		given = append(given, load.Linked(p))
	}
	for _, p := range r.isolated {
		given = append(given, load.Self(p.Name))
	}
	for _, f := range r.files {
		source := load.File(f.Path, f.Isolate)
		source.Name, source.SHA256 = cmp.Or(f.Name, source.Name), f.SHA256
		given = append(given, source)
	}
	sources := map[string]load.Source{}
	for _, source := range given {
		if err := source.Validate(); err != nil {
			return nil, err
		}
		if _, twice := sources[source.Name]; twice {
			return nil, sdk.Errorf(sdk.ErrInvalidArgument, "two backends are named %q", source.Name)
		}
		sources[source.Name] = source
	}
	if !r.searchPathSet {
		r.searchPath = load.SearchPath()
	}
	var discovered []load.Source
	discovered, r.passedOver = load.Discover(r.searchPath)
	for _, source := range discovered {
		if _, taken := sources[source.Name]; !taken {
			source.Discovered = true
			sources[source.Name] = source
		}
	}
	for name, source := range sources {
		if r.isolateLibraries && source.IsLibrary() {
			source.Mode, source.Server = load.ModeProcess, r.libraryServer
			sources[name] = source
		}
	}
	return sources, nil
}

// Unavailable says why a backend has no devices.
type Unavailable struct {
	Backend string
	Err     error
}

// Devices loads every backend and lists its devices, without opening them. It blocks meanwhile, and the caller owns the
// results. A backend that does not load is listed as unavailable, and does no harm to the others.
func (r *Runtime) Devices(ctx context.Context) ([]DeviceInfo, []Unavailable) {
	_ = ctx.Err() // A nil context panics here, on the goroutine that passed it.
	backends := r.currentBackends()
	instances := make([]*supervise.Instance, len(backends))
	errs := make([]error, len(backends))
	var wg sync.WaitGroup
	for i, b := range backends {
		wg.Go(func() { instances[i], errs[i] = b.Running(ctx) })
	}
	wg.Wait()
	var devices []DeviceInfo
	var unavailable []Unavailable
	for i, b := range backends {
		if errs[i] != nil {
			unavailable = append(unavailable, Unavailable{b.Source.Name, errs[i]})
			continue
		}
		for ordinal := range instances[i].Info.Devices {
			devices = append(devices, describe(instances[i], ordinal).clone())
		}
	}
	return devices, unavailable
}

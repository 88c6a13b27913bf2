package host

import (
	"log/slog"
	"maps"
	"strings"
	"time"

	"github.com/backplane/backplane/sdk"
)

// Option configures a [Runtime].
type Option func(*config)

type config struct {
	linked, isolated, importers []sdk.Provider
	files                       []PluginFile
	searchPath                  []string
	searchPathSet               bool
	isolateLibraries            bool
	libraryServer               string
	logger                      *slog.Logger
	timeouts                    Timeouts
	backendOptions              map[string]map[string]string
	tracePath                   string
	onRace                      func(Race)
	onLeak                      func(Leak)
}

// WithLinked adds backends that run in this process. They take precedence over
// discovered plugins of the same name.
func WithLinked(backends ...sdk.Provider) Option {
	return func(c *config) { c.linked = append(c.linked, backends...) }
}

// WithIsolated adds backends that run in a second copy of this program, whose
// main function must begin by passing them to plugin.ServeIfRequested. Each is
// also its own importer; see [WithImporters].
func WithIsolated(backends ...sdk.Provider) Option {
	return func(c *config) {
		c.isolated = append(c.isolated, backends...)
		c.importers = append(c.importers, backends...)
	}
}

// WithImporters lets the GPU memory of a plugin process be shared through
// DLPack. The importer of the same name opens that memory in this process, at
// the first exchange, which creates a context here.
func WithImporters(importers ...sdk.Provider) Option {
	return func(c *config) { c.importers = append(c.importers, importers...) }
}

// PluginFile is a plugin executable or shared library.
type PluginFile struct {
	Path string
	// Name is the backend's name. It defaults to the NAME in backplane-NAME or
	// libbackplane-NAME.so.
	Name string
	// SHA256, in hex, refuses a file with other contents. It is checked at every start.
	SHA256 string
	// Isolate loads a shared library into a second copy of this program, whose
	// main function must begin with plugin.ServeIfRequested.
	Isolate bool
}

// WithPlugin adds a plugin by its path. It takes precedence over discovered ones.
func WithPlugin(file PluginFile) Option {
	return func(c *config) { c.files = append(c.files, file) }
}

// WithIsolatedLibraries runs every plugin that is a shared library, discovered ones too, in
// a plugin process, so that its crash is only a lost device. server is the program that
// loads them, such as the backplane command. If it is empty, that is a second copy of this
// program, whose main function must begin with plugin.ServeIfRequested.
func WithIsolatedLibraries(server string) Option {
	return func(c *config) { c.isolateLibraries, c.libraryServer = true, server }
}

// WithSearchPath replaces the folders that are searched for plugins, which are
// those of BACKPLANE_PLUGIN_PATH and the executable's own. With none given,
// nothing is discovered.
func WithSearchPath(dirs ...string) Option {
	return func(c *config) { c.searchPath, c.searchPathSet = dirs, true }
}

// WithOptions passes options to the named backend, in whichever mode it runs, in place of
// environment variables. A backend that does not know one of them is unavailable, and says so.
// docs/backends.md lists those of the built-in backends.
func WithOptions(backend string, options map[string]string) Option {
	options = maps.Clone(options)
	return func(c *config) {
		name := strings.ToLower(strings.TrimSpace(backend))
		if c.backendOptions[name] == nil {
			c.backendOptions[name] = map[string]string{}
		}
		maps.Copy(c.backendOptions[name], options)
	}
}

// WithLogger receives the runtime's notices and the output of its plugins. By
// default nothing is logged.
func WithLogger(logger *slog.Logger) Option {
	return func(c *config) { c.logger = logger }
}

// Timeouts tunes how plugins are supervised. A zero field keeps its default.
type Timeouts struct {
	// Start bounds starting a plugin and listing its devices, and also a spare's taking over. The default is 12 s.
	Start time.Duration
	// Heartbeat is how long a plugin may fail to answer. The default is 5 s.
	Heartbeat time.Duration
	// Stall is how long a driver call that should not wait may take. Where a backend
	// does not tell [sdk.PropQueueDepth], a launch behind a full queue counts, so it
	// must exceed the longest kernel. The default is one minute.
	Stall time.Duration
	// Backoff bounds the pause before a plugin that keeps dying is started again.
	// The default is 5 s.
	Backoff time.Duration
	// Close bounds how long Runtime.Close waits for queued work. The default is 10 s.
	Close time.Duration
	// Progress is how long one queued operation, such as a kernel or a replay, may run on an isolated
	// device, which is then lost with [CauseHang]. Time behind a gate, a callback or another stream does
	// not count. It costs an event for each operation. By default there is no limit.
	Progress time.Duration
	// Prepare bounds the function of a [Failover], for a spare or after a loss. An isolated device that
	// outlasts it is lost with [CauseUnresponsive], and the next is tried. The default is ten minutes.
	Prepare time.Duration
}

// WithTimeouts changes the timeouts of supervision.
func WithTimeouts(t Timeouts) Option {
	return func(c *config) { c.timeouts = t }
}

// Leak describes a buffer that became unreachable without being closed.
type Leak struct {
	Device string
	Size   int64
	// Stack shows where it was allocated.
	Stack string
	// Reclaimed is false if its address had been handed out, so that it must stay.
	Reclaimed bool
}

// WithLeakReport calls report, from the garbage collector's goroutine, for each
// forgotten buffer. It makes every allocation record its stack, which is slow.
func WithLeakReport(report func(Leak)) Option {
	return func(c *config) { c.onLeak = report }
}

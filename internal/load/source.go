// Package load finds backends and starts them, in each of the three modes.
package load

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/backplane/backplane/internal/base/awake"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/transport/cabi"
	"github.com/backplane/backplane/sdk"
)

// The ways to load a backend.
const (
	ModeLinked  = "linked"
	ModeProcess = "process"
	ModeLibrary = "library"
)

// Words of a device selector, which no backend may be named.
const (
	Auto = "auto"
	GPU  = "gpu"
)

var namePattern = regexp.MustCompile(`^[a-z][a-z0-9_-]{0,62}$`)

// CheckName reports a name that a backend cannot have.
func CheckName(name string) error {
	if !namePattern.MatchString(name) || name == Auto || name == GPU {
		return sdk.Errorf(sdk.ErrInvalidArgument,
			"%q cannot name a backend: use up to 63 lower-case letters, digits, '-' and '_', starting with a letter, and not %q or %q",
			name, Auto, GPU)
	}
	return nil
}

// Source is one way to get one backend.
type Source struct {
	Name, Mode string
	// Path is the plugin's file. It is empty for a backend in this program.
	Path string
	// SHA256 is what the file must hash to, if it is set.
	SHA256 string
	// Server is the program that loads a library in process mode. It is empty for this one.
	Server string
	// Discovered is set for a plugin that the program did not add, and that was found on the search path.
	Discovered bool
	// Options go to the backend before it is described.
	Options map[string]string
	New     func() sdk.Backend
}

// Linked is a backend that runs in this process.
func Linked(p sdk.Provider) Source { return Source{Name: p.Name, Mode: ModeLinked, New: p.New} }

// Self is a backend that a copy of this program serves.
func Self(name string) Source { return Source{Name: name, Mode: ModeProcess} }

// File is a plugin executable or, by its suffix, a shared library. With isolate
// a copy of this program loads the library.
func File(path string, isolate bool) Source {
	s := Source{Name: nameOf(path), Mode: ModeProcess, Path: path}
	if abs, err := filepath.Abs(path); err == nil {
		s.Path = abs // Neither PATH nor the loader's path may be searched for it.
	}
	if s.IsLibrary() && !isolate {
		s.Mode = ModeLibrary
	}
	return s
}

// IsLibrary reports whether the plugin's file is a shared library.
func (s Source) IsLibrary() bool { return librarySuffix.MatchString(s.Path) }

// Validate reports a source that can never be started.
func (s Source) Validate() error {
	if s.Mode == ModeLinked && s.New == nil {
		return sdk.Errorf(sdk.ErrInvalidArgument, "the provider %q has no New function", s.Name)
	}
	if sum, err := hex.DecodeString(s.SHA256); s.SHA256 != "" && (err != nil || len(sum) != sha256.Size) {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%q is not a SHA-256 in hex", s.SHA256)
	}
	return CheckName(s.Name)
}

// CheckNotPlugin keeps a program that forgot to serve from starting copies of
// itself without end.
func CheckNotPlugin() error {
	if name := os.Getenv(driver.EnvBackend); name != "" {
		return sdk.Errorf(sdk.ErrInvalidArgument,
			"this process was started to serve the backend %q; main must call plugin.ServeIfRequested first", name)
	}
	return nil
}

// Options tunes starting. Zero values mean the defaults.
type Options struct {
	Logger                  *slog.Logger
	Start, Heartbeat, Stall time.Duration
	NoRing                  bool
}

// Start loads the backend and has it describe its devices, of which it has at
// least one. The caller closes it.
func (s Source) Start(ctx context.Context, opts Options) (sdk.Backend, sdk.Info, error) {
	limit := cmp.Or(opts.Start, driver.DefaultStart)
	ctx, cancel := awake.WithTimeout(ctx, limit, fmt.Errorf("no answer in %v", limit))
	defer cancel()
	backend, err := s.open(ctx, opts)
	if err != nil {
		return nil, sdk.Info{}, err
	}
	info, err := s.describe(ctx, backend)
	if err != nil {
		_ = backend.Close() // Why it did not start is the error to report.
		return nil, sdk.Info{}, err
	}
	return backend, info, nil
}

func (s Source) describe(ctx context.Context, backend sdk.Backend) (info sdk.Info, err error) {
	if s.Mode != ModeProcess { // A plugin process got its options as it started.
		if err := driver.Configure(backend, s.Options); err != nil {
			return info, err
		}
	}
	info, err = driver.Describe(ctx, backend)
	if err == nil && len(info.Devices) == 0 {
		return info, sdk.Errorf(sdk.ErrUnavailable, "it has no devices")
	}
	return info, err
}

func (s Source) open(ctx context.Context, opts Options) (sdk.Backend, error) {
	if s.SHA256 != "" {
		sum, err := HashFile(s.Path)
		if err != nil {
			return nil, &sdk.Error{Code: sdk.ErrUnavailable, Err: err}
		}
		if !strings.EqualFold(sum, s.SHA256) {
			return nil, sdk.Errorf(sdk.ErrUnavailable, "plugin %s has the SHA-256 %s, not the pinned %s", s.Path, sum, s.SHA256)
		}
	}
	switch s.Mode {
	case ModeLinked:
		return s.New(), nil
	case ModeLibrary:
		return cabi.New(s.Path), nil
	}
	return s.startProcess(ctx, opts)
}

// HashFile returns the SHA-256 of a file, in hex.
func HashFile(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer f.Close()
	h := sha256.New()
	if _, err := io.Copy(h, f); err != nil {
		return "", err
	}
	return hex.EncodeToString(h.Sum(nil)), nil
}

// Provider returns backends that start s when they are first described.
func (s Source) Provider(opts Options) sdk.Provider {
	return sdk.Provider{Name: s.Name, New: func() sdk.Backend { return &lazy{source: s, opts: opts} }}
}

type lazy struct {
	sdk.Backend
	source Source
	opts   Options
}

func (l *lazy) Describe(ctx context.Context) (info sdk.Info, err error) {
	if l.Backend != nil {
		return l.Backend.Describe(ctx)
	}
	l.Backend, info, err = l.source.Start(ctx, l.opts)
	return info, err
}

// Configure adds options to those of the source.
func (l *lazy) Configure(options map[string]string) error {
	all := map[string]string{}
	maps.Copy(all, l.source.Options)
	maps.Copy(all, options)
	l.source.Options = all
	return nil
}

// Started returns the backend that a backend from [Source.Provider] has started. It returns any other backend as it is.
func Started(b sdk.Backend) sdk.Backend {
	if l, ok := b.(*lazy); ok {
		return Started(l.Backend)
	}
	return b
}

// IsolatedCopyOf returns a source that loads the same shared library as b in a plugin process. It reports false unless b
// comes from [Source.Provider], and has loaded a library into this process.
func IsolatedCopyOf(b sdk.Backend) (Source, bool) {
	l, ok := b.(*lazy)
	if !ok || l.source.Mode != ModeLibrary {
		return Source{}, false
	}
	isolated := l.source
	isolated.Mode = ModeProcess
	return isolated, true
}

// ProcessOf returns the process that runs a started backend, or nil if that is this one.
func ProcessOf(b sdk.Backend) driver.Process {
	process, _ := Started(b).(driver.Process)
	return process
}

func (l *lazy) Close() error {
	if l.Backend == nil {
		return nil
	}
	return l.Backend.Close()
}

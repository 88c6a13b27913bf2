package conformance

import (
	"cmp"
	"context"
	"regexp"
	"slices"
	"time"

	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

// DefaultTimeout is how long a case may take before it counts as hung.
const DefaultTimeout = 30 * time.Second

// Options tunes [Check]. Nil means the zero value.
type Options struct {
	// Filter picks cases by id. Nil means all.
	Filter *regexp.Regexp
	// Device is the ordinal of the device to check.
	Device int
	// Seed drives the random programs.
	Seed uint64
	// Timeout replaces [DefaultTimeout].
	Timeout time.Duration
	// Brief shortens the cases' loops, and leaves out those that take seconds anyway.
	// It is for a backend that has been checked in full in another mode.
	Brief bool
	// Importer opens a plugin process's GPU memory here, as in host.WithImporters.
	Importer *sdk.Provider
	// Started is told the run, without its cases, once the backend has loaded.
	Started func(Run)
	// Finished is told each result as it comes.
	Finished func(Result)
}

// Check runs the cases on one of the backend's devices. Some go on to all the others.
// It blocks until they are done. The error is for a backend that
// does not load; failed cases are in the result.
func Check(ctx context.Context, backend sdk.Provider, opts *Options) (Run, error) {
	r := runner{provider: backend}
	if opts != nil {
		r.Options = *opts
	}
	r.Timeout = cmp.Or(r.Timeout, DefaultTimeout)
	if err := r.open(ctx); err != nil {
		return Run{}, err
	}
	defer r.close()
	run := r.subject.describe()
	r.features = r.findFeatures(ctx)
	run.Features = slices.Clone(r.features)
	if r.Started != nil {
		r.Started(run)
	}
	for _, c := range Cases() {
		if r.Filter != nil && !r.Filter.MatchString(c.ID) {
			continue
		}
		if err := ctx.Err(); err != nil {
			return run, err
		}
		start := time.Now()
		result := Result{ID: c.ID}
		result.Status, result.Detail = r.check(ctx, c)
		result.Seconds = time.Since(start).Round(time.Microsecond).Seconds()
		if run.Cases = append(run.Cases, result); r.Finished != nil {
			r.Finished(result)
		}
	}
	return run, nil
}

// TB is the part of [testing.TB] that [Test] uses.
type TB interface {
	Helper()
	Errorf(format string, args ...any)
}

// Test runs every case on the backend, and reports each failure to t.
func Test(t TB, backend sdk.Provider) {
	t.Helper()
	run, err := Check(context.Background(), backend, nil)
	if err != nil {
		t.Errorf("%s does not load: %v", backend.Name, err)
	}
	for _, result := range run.Cases {
		if result.Status == Fail {
			t.Errorf("%s\nrule: %s\nseen: %s", result.ID, RuleOf(result.ID), result.Detail)
		}
	}
}

// RuleOf returns the rule of the case with that id, or "".
func RuleOf(id string) string {
	for _, c := range Cases() {
		if c.ID == id {
			return c.Rule
		}
	}
	return ""
}

func (s *subject) describe() Run {
	first := s.info.Devices[0]
	run := Run{
		Backend: s.name, Mode: load.ModeLinked, Library: s.info.Library, Driver: s.info.Driver, Emulation: s.info.Emulation,
		Ordinal: s.chosen, Device: first.Model, Devices: len(s.info.Devices),
		Capabilities: first.Capabilities.Names(), HostCapabilities: s.hostCaps.Names(),
	}
	if run.Library != "" {
		run.LibrarySHA256, _ = load.HashFile(run.Library) // A library need not be a file.
	}
	return run
}

package harness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/sdk"
)

// setting is what all the trials of one attempt at a case have in common.
type setting struct {
	// Ctx ends when the case hangs. It is kept in a struct because a trial lasts for one call.
	Ctx     context.Context
	Subject *Subject
	// Seed is the seed of the run, for messages.
	Seed uint64
	// Timeout is how long a case may go without progress. Cases take shares of it for calls that must not hang.
	Timeout time.Duration

	// features are those of the device under test.
	features []string
	// briefRun is Config.Brief.
	briefRun bool
	// steps counts the calls of [Trial.Progress].
	steps atomic.Int64
	// part names the other case that this one is rerunning, if any, for the message of a hang.
	part atomic.Pointer[string]
	// pace is what [Trial.MeasurePace] found.
	pace time.Duration
}

// Trial is one run of a case on one device. It has the methods of the device, and helpers that fail the case on an
// error. The trial releases whatever its helpers make when it ends.
type Trial struct {
	*Tracked
	*setting
	Variant
	// Rand makes the case's random choices. Only one goroutine may use it at a time.
	Rand *rand.Rand
	// window is nil unless OpenWindow has made one.
	window *window
	// root is the trial whose Run does the clean-ups. That is this one, or the one that On was called on.
	root *Trial

	// mu guards cleanups, which the case's goroutines add to.
	mu       sync.Mutex
	cleanups [phases][]func()
	// failed is set for the clean-ups if something has gone wrong.
	failed bool
}

// Variant has the options with which a trial's Stream, Event and Memory make their handles, and with which it queues
// work. It is zero except in [Trial.Rerun] and [Trial.RerunInFull].
type Variant struct {
	StreamOptions sdk.StreamOptions
	EventOptions  sdk.EventOptions
	AllocOptions  func(size int64) sdk.AllocOptions
	// Allocate, if set, makes the memory that Memory returns. The region need not start where its allocation does.
	Allocate func(t *Trial, size int64) sdk.Region
	// WrapStreams has Stream return a handle that wraps another stream.
	WrapStreams bool
	// ExtendedLaunches sends each launch through the extension for launches.
	ExtendedLaunches bool
	// Patient gives waits, reads and writes a context that cannot end, in place of the trial's own.
	Patient bool
	// Alone has collectives run in groups whose only rank is the trial's device.
	Alone bool
	// Unused has capabilities that [Trial.Has] denies, so that cases do without them.
	Unused sdk.Capabilities
	// Work, if set, takes the place of copies and launches in [Trial.Jobs], and joins random programs.
	Work *Work
	// brief cuts loops short, for a case that runs as one of many inside another.
	brief bool
}

// The phases of a trial's clean-up, for [Trial.AtEnd]. The trial first opens its gates, then waits for its work, and
// only then releases what the work uses. In any other order the clean-up would hang, or free memory that is in use.
const (
	Unblock = iota
	Settle
	Release
	phases
)

// Run calls fn and then the trial's clean-ups. It returns the first thing that went wrong, or "".
func (t *Trial) Run(fn func(*Trial)) string {
	t.root = t
	device := t.Tracked
	seen := check.Catch(func() { fn(t) })
	t.Progress()
	for _, phase := range &t.cleanups {
		t.failed = seen != ""
		for _, cleanup := range slices.Backward(phase) {
			seen = cmp.Or(seen, check.Catch(cleanup))
		}
	}
	if seen == "" && t.IsIsolated() {
		// Most calls to a plugin process are posted, and may not have arrived yet. A query needs an answer, so it makes
		// them arrive now. Otherwise a call of this trial could fail or disturb the next one.
		seen = check.Catch(func() {
			e := check.Get(device.NewEvent(sdk.EventOptions{}))
			check.OK(errors.Join(check.ErrOf(device.QueryEvent(e)), device.DestroyEvent(e)))
		})
	}
	return seen
}

// AtEnd has the trial call fn in that phase of its clean-up, where the latest function goes first. The case may call
// the result to run fn sooner. Either way fn runs once.
func (t *Trial) AtEnd(phase int, fn func()) (now func()) {
	var once sync.Once
	now = func() { once.Do(fn); t.Progress() }
	t.Progress()
	t.root.mu.Lock()
	defer t.root.mu.Unlock()
	t.root.cleanups[phase] = append(t.root.cleanups[phase], now)
	return now
}

// FreeAtEnd has the trial call free when it ends, unless the case has failed. The memory is then leaked on purpose: a
// backend whose waits are wrong may still be using it, and a crash would hide what the case saw. A plugin process
// has mappings of its own, so there the memory is always freed.
func (t *Trial) FreeAtEnd(free func() error) {
	t.AtEnd(Release, func() {
		if !t.root.failed || t.IsIsolated() {
			check.OK(free())
		}
	})
}

// Peer returns a trial of the second device, for a case that needs [sdk.CapPeer].
func (t *Trial) Peer() *Trial {
	check.That(len(t.Subject.Devices) > 1, "the device declares peer, and the backend has no other")
	return t.On(1)
}

// On returns a trial of the device with that ordinal, which ends when t does.
func (t *Trial) On(ordinal int) *Trial {
	return &Trial{Tracked: check.Get(t.Subject.device(t.Ctx, ordinal)), setting: t.setting, Rand: t.Rand, root: t.root}
}

// Apart runs fn as a trial of its own, which has released all that it made when Apart returns. The message of a failure
// is prefixed with what.
func (t *Trial) Apart(what string, fn func(*Trial)) {
	seen := t.Child().Run(fn)
	check.That(seen == "", "%s: %s", what, seen)
}

// Child returns a trial of the same device with clean-ups of its own. The caller starts it with [Trial.Run].
func (t *Trial) Child() *Trial {
	return &Trial{Tracked: t.Tracked, setting: t.setting, Variant: t.Variant, Rand: t.Rand, window: t.window}
}

// Has reports whether the device declares all the capabilities in c, and the trial's variant uses them.
func (t *Trial) Has(c sdk.Capabilities) bool { return (t.Info.Capabilities &^ t.Unused).Has(c) }

// Pick returns one of the choices at random.
func Pick[T any](t *Trial, choices ...T) T { return choices[t.Rand.IntN(len(choices))] }

// Peers returns a trial for each device that declares [sdk.CapPeer], with t first.
func (t *Trial) Peers() []*Trial {
	t.Peer()
	return slices.DeleteFunc(t.AllDevices(), func(d *Trial) bool { return !d.Has(sdk.CapPeer) })
}

// AllDevices returns a trial for each of the backend's devices, with t first. t must be of the device under test.
func (t *Trial) AllDevices() []*Trial {
	trials := []*Trial{t}
	for ordinal := 1; ordinal < len(t.Subject.Devices); ordinal++ {
		trials = append(trials, t.On(ordinal))
	}
	return trials
}

// Name returns the device's name for a message, with the ordinal that the vendor knows.
func (t *Trial) Name() string { return fmt.Sprint("device ", t.RealOrdinal(t.Ordinal)) }

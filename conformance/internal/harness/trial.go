package harness

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

// setting is what all trials of one run of a case have in common.
type setting struct {
	Ctx      context.Context // A trial is one call.
	Subject  *Subject
	features []string
	Seed     uint64
	start    time.Time
	Timeout  time.Duration
	// loopTime is how long a loop goes on, once it has had its least length.
	loopTime time.Duration
}

// Trial is one run of a case on one device. What its helpers make, it releases.
type Trial struct {
	*Tracked
	*setting
	Variant
	// rng is for the case's own goroutine.
	Rand *rand.Rand
	// window may be nil.
	window *window
	// root holds the clean-ups of this trial and its peers.
	root *Trial

	mu       sync.Mutex // It guards cleanups.
	cleanups [phases][]func()
	failed   bool
}

// Variant has the options with which a trial's helpers make things.
type Variant struct {
	StreamOptions sdk.StreamOptions
	EventOptions  sdk.EventOptions
	AllocOptions  func(size int64) sdk.AllocOptions
	// brief cuts loops short, for a case that is one of many in another.
	brief bool
}

// Clean-ups open gates, then wait for work, and only then release what it uses.
const (
	Unblock = iota
	Settle
	Release
	phases
)

func (t *Trial) Run(fn func(*Trial)) string {
	t.root = t
	device := t.Tracked
	seen := check.Catch(func() { fn(t) })
	for _, phase := range &t.cleanups {
		t.failed = seen != ""
		for _, cleanup := range slices.Backward(phase) {
			seen = cmp.Or(seen, check.Catch(cleanup))
		}
	}
	if seen == "" && load.ProcessOf(t.Subject.Backend) != nil {
		// What was posted must arrive now, or it would be the next trial that it fails or disturbs.
		seen = check.Catch(func() {
			e := check.Get(device.NewEvent(sdk.EventOptions{}))
			check.OK(errors.Join(check.ErrOf(device.QueryEvent(e)), device.DestroyEvent(e)))
		})
	}
	return seen
}

// AtEnd runs fn in that phase, unless the result has been called before.
func (t *Trial) AtEnd(phase int, fn func()) (now func()) {
	var once sync.Once
	now = func() { once.Do(fn) }
	t.root.mu.Lock()
	defer t.root.mu.Unlock()
	t.root.cleanups[phase] = append(t.root.cleanups[phase], now)
	return now
}

// FreeAtEnd leaks after a failure: a backend whose waits are wrong may still be
// using the memory, and a crash would hide what the case saw.
func (t *Trial) FreeAtEnd(free func() error) {
	t.AtEnd(Release, func() {
		if !t.root.failed {
			check.OK(free())
		}
	})
}

// Peer returns the trial of the second device.
func (t *Trial) Peer() *Trial {
	check.That(len(t.Subject.Devices) > 1, "the device declares peer, and the backend has no other")
	return t.On(1)
}

// On returns a trial of another device, which ends when this one does.
func (t *Trial) On(ordinal int) *Trial {
	return &Trial{Tracked: check.Get(t.Subject.device(t.Ctx, ordinal)), setting: t.setting, Rand: t.Rand, root: t.root}
}

// Apart runs fn as a trial of its own, which releases what it made before apart returns.
func (t *Trial) Apart(what string, fn func(*Trial)) {
	seen := t.Child().Run(fn)
	check.That(seen == "", "%s: %s", what, seen)
}

func (t *Trial) Child() *Trial {
	return &Trial{Tracked: t.Tracked, setting: t.setting, Variant: t.Variant, Rand: t.Rand, window: t.window}
}

func (t *Trial) Has(c sdk.Capabilities) bool { return t.Info.Capabilities.Has(c) }

// Rounds counts up to most. On a slow backend it stops sooner, though not before least, so that
// the case ends in time. A longer timeout therefore checks such a backend more deeply.
func (t *Trial) Rounds(least, most int) iter.Seq[int] {
	return func(yield func(int) bool) {
		start := time.Now()
		for i := range most {
			late := time.Since(start) > t.loopTime || time.Since(t.start) > 4*t.loopTime
			if (late && i >= least) || (t.brief && i >= min(least, 3)) || !yield(i) {
				return
			}
		}
	}
}

// Pick returns one of the choices at random.
func Pick[T any](t *Trial, choices ...T) T { return choices[t.Rand.IntN(len(choices))] }

// Peers returns a trial for each device that declares peer, this one first.
func (t *Trial) Peers() []*Trial {
	t.Peer()
	return slices.DeleteFunc(t.AllDevices(), func(d *Trial) bool { return !d.Has(sdk.CapPeer) })
}

// AllDevices returns a trial for each device, this one first.
func (t *Trial) AllDevices() []*Trial {
	trials := []*Trial{t}
	for ordinal := 1; ordinal < len(t.Subject.Devices); ordinal++ {
		trials = append(trials, t.On(ordinal))
	}
	return trials
}

func (t *Trial) Name() string { return fmt.Sprint("device ", t.RealOrdinal(t.Ordinal)) }

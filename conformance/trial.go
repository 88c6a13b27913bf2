package conformance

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

	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

// setting is what all trials of one run of a case have in common.
type setting struct {
	ctx      context.Context // A trial is one call.
	subject  *subject
	features []string
	seed     uint64
	start    time.Time
	timeout  time.Duration
	// loopTime is how long a loop goes on, once it has had its least length.
	loopTime time.Duration
}

// trial is one run of a case on one device. What its helpers make, it releases.
type trial struct {
	*probe
	*setting
	variant
	// rng is for the case's own goroutine.
	rng *rand.Rand
	// window may be nil.
	window *window
	// root holds the clean-ups of this trial and its peers.
	root *trial

	mu       sync.Mutex // It guards cleanups.
	cleanups [phases][]func()
	failed   bool
}

// variant has the options with which a trial's helpers make things.
type variant struct {
	streamOptions sdk.StreamOptions
	eventOptions  sdk.EventOptions
	allocOptions  func(size int64) sdk.AllocOptions
	// brief cuts loops short, for a case that is one of many in another.
	brief bool
}

// Clean-ups open gates, then wait for work, and only then release what it uses.
const (
	unblock = iota
	settle
	release
	phases
)

func (t *trial) run(fn func(*trial)) string {
	t.root = t
	device := t.probe
	seen := catch(func() { fn(t) })
	for _, phase := range &t.cleanups {
		t.failed = seen != ""
		for _, cleanup := range slices.Backward(phase) {
			seen = cmp.Or(seen, catch(cleanup))
		}
	}
	if seen == "" && load.ProcessOf(t.subject.backend) != nil {
		// What was posted must arrive now, or it would be the next trial that it fails or disturbs.
		seen = catch(func() {
			e := get(device.NewEvent(sdk.EventOptions{}))
			ok(errors.Join(errOf(device.QueryEvent(e)), device.DestroyEvent(e)))
		})
	}
	return seen
}

// atEnd runs fn in that phase, unless the result has been called before.
func (t *trial) atEnd(phase int, fn func()) (now func()) {
	var once sync.Once
	now = func() { once.Do(fn) }
	t.root.mu.Lock()
	defer t.root.mu.Unlock()
	t.root.cleanups[phase] = append(t.root.cleanups[phase], now)
	return now
}

// freeAtEnd leaks after a failure: a backend whose waits are wrong may still be
// using the memory, and a crash would hide what the case saw.
func (t *trial) freeAtEnd(free func() error) {
	t.atEnd(release, func() {
		if !t.root.failed {
			ok(free())
		}
	})
}

// peer returns the trial of the second device.
func (t *trial) peer() *trial {
	expect(len(t.subject.devices) > 1, "the device declares peer, and the backend has no other")
	return t.on(1)
}

// on returns a trial of another device, which ends when this one does.
func (t *trial) on(ordinal int) *trial {
	return &trial{probe: get(t.subject.device(t.ctx, ordinal)), setting: t.setting, rng: t.rng, root: t.root}
}

// apart runs fn as a trial of its own, which releases what it made before apart returns.
func (t *trial) apart(what string, fn func(*trial)) {
	seen := t.child().run(fn)
	expect(seen == "", "%s: %s", what, seen)
}

func (t *trial) child() *trial {
	return &trial{probe: t.probe, setting: t.setting, variant: t.variant, rng: t.rng, window: t.window}
}

func (t *trial) has(c sdk.Capabilities) bool { return t.info.Capabilities.Has(c) }

// rounds counts up to most. On a slow backend it stops sooner, though not before least, so that
// the case ends in time. A longer timeout therefore checks such a backend more deeply.
func (t *trial) rounds(least, most int) iter.Seq[int] {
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

// pick returns one of the choices at random.
func pick[T any](t *trial, choices ...T) T { return choices[t.rng.IntN(len(choices))] }

// peers returns a trial for each device that declares peer, this one first.
func (t *trial) peers() []*trial {
	t.peer()
	return slices.DeleteFunc(t.all(), func(d *trial) bool { return !d.has(sdk.CapPeer) })
}

// all returns a trial for each device, this one first.
func (t *trial) all() []*trial {
	trials := []*trial{t}
	for ordinal := 1; ordinal < len(t.subject.devices); ordinal++ {
		trials = append(trials, t.on(ordinal))
	}
	return trials
}

func (t *trial) name() string { return fmt.Sprint("device ", t.realOrdinal(t.ordinal)) }

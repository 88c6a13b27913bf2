package streams

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// standstill is a held stream, with the handles that the calls of promptCalls work on.
type standstill struct {
	// behind waits for pending, which is recorded on held.
	held, behind, free sdk.Stream
	pending            sdk.Event
	buffer             sdk.Region
}

// promptCalls returns every call of the device that must not wait for queued work. It makes what the calls need now,
// before any gate is closed.
func promptCalls(t *harness.Trial, at *standstill) (calls []harness.Call) {
	add := func(needs sdk.Capabilities, name string, fn func()) {
		if t.Has(needs) {
			calls = append(calls, harness.Call{Name: name, Make: fn})
		}
	}
	newEvent := func() sdk.Event { return check.Get(t.NewEvent(t.EventOptions)) }
	newStream := func() sdk.Stream { return check.Get(t.NewStream(t.StreamOptions)) }
	add(harness.Core, "allocating", func() { t.Memory(small); t.Memory(8 << 20) })
	add(harness.Core, "an allocation that fails", func() {
		for _, size := range []int64{1 << 50, max(t.Info.TotalMemory, 1<<40) + 1} {
			check.Refused("allocating more than the device has", check.ErrOf(t.Alloc(size, sdk.AllocOptions{})), sdk.ErrOutOfMemory)
		}
	})
	add(sdk.CapSharedMemory, "allocating shareable memory", func() { t.MemoryOf(small, sdk.AllocOptions{Shareable: true}) })
	if t.Offers(&sdk.OpGrow.Operation) {
		add(harness.Core, "reserving addresses", func() { t.Reserve(8 << 20) })
	}
	add(harness.Core, "making and destroying a stream", func() { check.OK(t.DestroyStream(newStream())) })
	add(harness.Core, "making and destroying an event", func() { check.OK(t.DestroyEvent(newEvent())) })
	add(harness.Core, "querying streams", func() {
		check.Get(t.QueryStream(at.held))
		check.Get(t.QueryStream(at.behind))
		check.Get(t.QueryStream(at.free))
	})
	add(harness.Core, "querying a pending event", func() { check.Get(t.QueryEvent(at.pending)) })
	add(harness.Core, "recording an event", func() { t.Recorded(at.held); t.Recorded(at.free) })
	add(harness.Core, "recording a pending event again", func() { check.OK(t.RecordEvent(at.pending, at.held)) })
	add(harness.Core, "queuing a wait", func() {
		check.OK(t.WaitEvent(at.behind, at.pending))
		check.OK(t.WaitEvent(at.held, t.Recorded(at.free)))
	})
	add(harness.Core, "queuing a gate and releasing it", func() { t.Gate(at.held)(); t.Gate(at.free)() })
	add(harness.Core, "destroying an event that a stream waits for", func() {
		e := newEvent()
		t.FollowThrough(at.behind, at.held, e)
		check.OK(t.DestroyEvent(e))
	})
	add(harness.Core, "destroying a stream that has work", func() {
		s := newStream()
		check.OK(t.WaitEvent(s, at.pending))
		check.OK(t.WaitEvent(at.behind, t.Recorded(s)))
		check.OK(t.DestroyStream(s))
	})
	for _, size := range []int64{3, small, 5 << 20} {
		for _, j := range t.Jobs(at.free, size) {
			add(harness.Core, j.Name, func() { j.Queue(at.held); askAddresses(t, j.Dst); askAddresses(t, j.Inputs...) })
		}
	}
	calls = append(calls, callsOnEarlierWork(t, at)...)
	add(sdk.CapCallbacks, "queuing a callback", func() { check.OK(t.Callback(at.held, func() {})) })
	add(sdk.CapTiming, "timing pending events", func() {
		check.Refused("the time to a pending event", check.ErrOf(t.Elapsed(t.Timed(at.free), t.Timed(at.held))), sdk.ErrNotReady)
	})
	add(sdk.CapPriorities, "asking for priorities", func() { _, _, err := t.PriorityRange(); check.OK(err) })
	add(sdk.CapMemoryInfo, "asking for free memory", func() { _, _, err := t.MemoryInfo(); check.OK(err) })
	add(sdk.CapPinnedMemory, "pinning, and a copy to pinned memory", func() {
		pinned, _ := t.Pinned(small)
		check.OK(t.Copy(at.held, pinned, at.buffer))
	})
	add(sdk.CapCapture, "capturing, and destroying a graph", func() {
		check.OK(t.BeginCapture(at.behind))
		t.Set(at.behind, at.buffer, 1)
		check.OK(t.DestroyGraph(check.Get(t.EndCapture(at.behind))))
	})
	add(sdk.CapDLPack|sdk.CapStableAddresses, "lending and borrowing", func() {
		t.Borrowed(t.Loan(at.buffer), small)
	})
	add(sdk.CapDLPack, "asking for a stream to import on", func() { _, _, err := t.ImportStream(at.held); check.OK(err) })
	add(sdk.CapNative, "wrapping a stream", func() { check.OK(t.DestroyStream(check.Get(t.WrapStream(check.Get(t.NativeStream(at.held)))))) })
	add(sdk.CapSharedEvents, "sharing an event", func() { check.Get(t.ShareEvent(t.EventWith(sdk.EventOptions{Shareable: true}))) })
	if t.Has(sdk.CapSharedMemory) {
		shareable := t.MemoryOf(small, sdk.AllocOptions{Shareable: true})
		add(harness.Core, "sharing memory", func() { t.Set(at.held, shareable, 1); t.Share(shareable) })
		add(sdk.CapDurableMemory, "opening memory", func() { t.Opened(t.Share(shareable), small) })
	}
	if t.Has(sdk.CapKernels) {
		m := t.ProbeModule()
		add(harness.Core, "asking for an unknown kernel", func() {
			check.Refused("an unknown kernel", check.ErrOf(t.Kernel(m, "bp_absent", nil)), sdk.ErrNotFound)
		})
		add(harness.Core, "asking for the probes", func() { check.Get(t.Probes()) })
		add(harness.Core, "finding a kernel, and its first launch", func() {
			check.OK(t.Launch(at.held, probes.OverArray(t.ProbeOf(m, "bp_empty"))))
		})
	}
	if t.CanCopyWithPeer() {
		other := t.Peer()
		theirs, mine := other.Stream(), other.Memory(small)
		add(harness.Core, "a peer's wait and copy", func() {
			check.OK(other.WaitPeerEvent(theirs, t.Ordinal, at.pending))
			check.OK(other.CopyPeer(theirs, mine, t.Ordinal, at.buffer))
		})
	}
	return calls
}

// askAddresses asks where each region lies, in the ways that need not wait for the work that uses it.
func askAddresses(t *harness.Trial, regions ...sdk.Region) {
	for _, r := range regions {
		if t.Has(sdk.CapDLPack | sdk.CapStableAddresses) {
			check.During("then lending its memory", func() { t.Loan(r) })
		}
		if t.Offers(&sdk.OpAddress.Operation) {
			check.During("then asking for its memory's address", func() { t.AddressOf(r) })
		}
	}
}

// callsOnEarlierWork returns calls on handles that the held stream used before it was held. That work has finished, so
// they have nothing to wait for.
func callsOnEarlierWork(t *harness.Trial, at *standstill) []harness.Call {
	r, e := t.Memory(small), t.Recorded(at.held)
	t.ExpectFillWorks(at.held, "the buffer", r, 1)
	// A call may be made several times, and releases a handle of its own each time.
	releasing := func(name string, create func() (release func())) harness.Call {
		releases := sample.List(harness.PromptTries, func(int) func() { return t.AtEnd(harness.Release, create()) })
		t.Sync(at.held)
		return harness.Call{Name: name, Make: func() { releases[0](); releases = releases[1:] }}
	}
	calls := []harness.Call{
		{Name: "waiting for an earlier event", Make: func() { check.OK(t.SyncEvent(t.Ctx, e)) }},
		{Name: "reading what it wrote earlier", Make: func() { t.Expect(at.free, "the buffer", r, sample.Repeat(small, 1)) }},
		releasing("destroying an earlier event", func() func() {
			e := check.Get(t.NewEvent(t.EventOptions))
			check.OK(t.RecordEvent(e, at.held))
			return func() { check.OK(t.DestroyEvent(e)) }
		}),
	}
	if t.Has(sdk.CapTiming) {
		start, end := t.Timed(at.held), t.Timed(at.held)
		calls = append(calls, harness.Call{Name: "timing earlier events", Make: func() { check.Get(t.Elapsed(start, end)) }})
	}
	if t.Has(sdk.CapCapture) {
		calls = append(calls, releasing("destroying a graph that has run", func() func() {
			check.OK(t.BeginCapture(at.held))
			t.Set(at.held, r, 1)
			g := check.Get(t.EndCapture(at.held))
			check.OK(t.LaunchGraph(at.held, g))
			return func() { check.OK(t.DestroyGraph(g)) }
		}))
	}
	t.Sync(at.held)
	return calls
}

// checkPromptCalls holds a stream, starts the blocking calls that waiters returns in the background, and checks that
// each of promptCalls still returns at once.
func checkPromptCalls(t *harness.Trial, hold func(sdk.Stream) func(), waiters func(at *standstill) []harness.Call) {
	at := &standstill{held: t.Stream(), behind: t.Stream(), free: t.Stream(), pending: t.Event()}
	at.buffer = t.Zeroed(at.free)
	calls, issued := promptCalls(t, at), t.Issued()
	t.MeasurePace()
	hold(at.held)
	t.Promptly("queuing work", func() {
		t.Set(at.held, at.buffer, 1)
		t.FollowThrough(at.behind, at.held, at.pending)
		issued()
	})
	for _, w := range waiters(at) {
		t.InBackground(func() { check.During(w.Name, w.Make) })
	}
	time.Sleep(2 * check.Patience) // This gives the waiters time to get into their calls.
	for _, c := range calls {
		t.Promptly(c.Name, func() { c.Make(); issued() })
	}
	check.That(!check.Get(t.QueryEvent(at.pending)) && !check.Get(t.QueryStream(at.behind)), "one of the calls let the held stream go on")
}

// blockingKernel is blockingCallback for a kernel in Go. It also finds and launches that kernel again while it is running.
func blockingKernel(t *harness.Trial, s sdk.Stream) (leave func()) {
	entered, left := make(chan struct{}), make(chan struct{})
	leave, enter := t.AtEnd(harness.Unblock, func() { close(left) }), sync.OnceFunc(func() { close(entered) })
	m := t.Load(sdk.Source{Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"waits": func(*sdk.Work) error {
		enter()
		<-left
		return nil
	}}})
	launch := func() { check.OK(t.Launch(s, probes.Alone(check.Get(t.Kernel(m, "waits", nil))))) }
	launch()
	check.That(check.Within(t.Timeout/2, func() { <-entered }), "the kernel never ran")
	t.Promptly("finding and launching the kernel that is running", launch)
	return leave
}

// blockingOperations returns the calls of extensions that may wait for queued work, and must hold up nobody else meanwhile.
func blockingOperations(t *harness.Trial) (calls []harness.Call) {
	if t.Offers(&sdk.OpGrow.Operation) {
		r := t.Reserve(8 << 20)
		calls = append(calls, harness.Call{Name: "growing", Make: func() { t.Grow(r, r.Size) }})
	}
	if t.Offers(&sdk.OpPlace.Operation) {
		r := harness.PlacedMemory(t, small)
		calls = append(calls, harness.Call{Name: "protecting", Make: func() { check.Get(harness.Ask(t, sdk.OpProtect, sdk.ReadOnly, 0, r)) }})
	}
	if t.Offers(&sdk.OpPrepareBLAS.Operation) {
		calls = append(calls, harness.Call{Name: "preparing", Make: func() { check.Get(harness.Ask(t, sdk.OpPrepareBLAS, struct{}{}, 0)) }})
	}
	if t.Has(sdk.CapKernels) {
		calls = append(calls, harness.Call{Name: "loading", Make: func() { t.Apart("a module", func(t *harness.Trial) { t.ProbeModule() }) }})
	}
	return calls
}

// releases returns a call for each kind of memory and of module, which releases one that no work uses. Such a call may wait
// for queued work, and must hold up nobody else meanwhile. A backend may have a lock for each kind.
func releases(t *harness.Trial) (calls []harness.Call) {
	add := func(name string, create func(t *harness.Trial)) {
		made, due := make(chan struct{}), make(chan struct{})
		release := t.AtEnd(harness.Unblock, func() { close(due) })
		// A trial releases what it has made when it ends, so this one is kept from ending until the call.
		owner := t.InBackground(func() {
			t.Apart(name, func(t *harness.Trial) {
				func() { defer close(made); create(t) }()
				<-due
			})
		})
		<-made
		calls = append(calls, harness.Call{Name: "a release", Make: func() { release(); owner.Join() }})
	}
	kinds := t.MemoryKinds()
	for _, kind := range slices.Sorted(maps.Keys(kinds)) {
		add("freeing "+kind+" memory", func(t *harness.Trial) { t.Allocate = kinds[kind]; t.Memory(small) })
	}
	if t.Has(sdk.CapPinnedMemory) {
		add("freeing pinned memory", func(t *harness.Trial) { t.Pinned(small) })
	}
	if t.Has(sdk.CapKernels) {
		add("unloading a module", func(t *harness.Trial) { t.ProbeModule() })
	}
	if t.HasFeature(feature.LibraryCalls) {
		add("unloading a library", func(t *harness.Trial) { t.Load(probes.Library) })
	}
	return calls
}

// Prompt checks that calls return at once while a stream is held. It finds calls that wait for the whole device, and
// locks that are held during a wait.
var Prompt = []harness.Case{
	harness.Rule("backend.prompt.held", harness.Core,
		"No call that takes no context waits for a held stream, also where it is posted to a plugin process.", func(t *harness.Trial) {
			checkPromptCalls(t, t.Gate, func(*standstill) []harness.Call { return nil })
		}),
	harness.Rule("backend.prompt.running", sdk.CapCallbacks,
		"No call that takes no context waits for a callback or a kernel that is running.", func(t *harness.Trial) {
			if t.HasFeature(feature.Format(sdk.FormatGo)) {
				t.Apart("with a kernel", func(t *harness.Trial) {
					checkPromptCalls(t, func(s sdk.Stream) func() { return blockingKernel(t, s) }, func(*standstill) []harness.Call { return nil })
				})
			}
			if !t.Info.Accelerator { // A GPU's driver has one thread for all callbacks.
				checkPromptCalls(t, func(s sdk.Stream) func() { return blockingCallback(t, s) }, func(*standstill) []harness.Call { return nil })
			}
		}),
	harness.Rule("backend.prompt.waiters", harness.Core,
		"No call that takes no context waits for other threads' waits, reads and writes.", func(t *harness.Trial) {
			big := t.Memory(1 << 20)
			var mayWait []harness.Call
			if !t.Info.Accelerator { // A GPU's driver locks its driver context while a free or an unload waits.
				mayWait = append(releases(t), blockingOperations(t)...)
			}
			checkPromptCalls(t, t.Gate, func(at *standstill) (waiters []harness.Call) {
				for _, ctx := range []context.Context{t.Ctx, context.WithoutCancel(t.Ctx)} {
					waiters = append(waiters,
						harness.Call{Name: "a wait for a stream", Make: func() { check.OK(t.SyncStream(ctx, at.held)) }},
						harness.Call{Name: "a wait for an event", Make: func() { check.OK(t.SyncEvent(ctx, at.pending)) }},
						harness.Call{Name: "a read", Make: func() { check.OK(t.Read(ctx, at.held, make([]byte, small), at.buffer)) }},
						harness.Call{Name: "a write", Make: func() { check.OK(t.Write(ctx, at.held, big, make([]byte, big.Size))) }})
				}
				return append(waiters, mayWait...)
			})
		}),
	harness.Rule("backend.prompt.other-streams", harness.Core,
		"While threads wait, read and write on a held stream, all that works on another.", func(t *harness.Trial) {
			held, k := t.Stream(), t.NewKit()
			sizes := []int64{16, small, 1 << 20}
			stuck, mine := t.MemoryWith(held, make([]byte, 1<<20)), t.Memory(1<<20)
			t.MeasurePace()
			t.Gate(held)
			pending := t.Recorded(held)
			t.InBackground(func() { t.Sync(held) })
			t.InBackground(func() { check.OK(t.SyncEvent(t.Ctx, pending)) })
			for _, size := range sizes {
				t.InBackground(func() { check.OK(t.Write(t.Ctx, held, stuck.Slice(0, size), make([]byte, size))) })
				t.InBackground(func() { t.Expect(held, "the held stream's buffer", stuck.Slice(0, size), make([]byte, size)) })
			}
			time.Sleep(2 * check.Patience) // This gives the waiters time to get into their calls.
			for i, size := range sizes {
				t.Promptly(fmt.Sprintf("moving %d bytes on another stream", size), func() {
					check.OK(t.Write(t.Ctx, k.Main, mine.Slice(0, size), sample.Noise(size, 1)))
					t.Expect(k.Main, "the buffer", mine.Slice(0, size), sample.Noise(size, 1))
					k.Round(i)
				})
			}
		}),
	harness.Rule("backend.prompt.canceled", harness.Core,
		"Every wait returns soon after its context ends, with that context's error.", func(t *harness.Trial) {
			s, r := t.Stream(), t.Memory(1<<20)
			t.MeasurePace()
			t.Gate(s)
			e := t.Recorded(s)
			for name, wait := range t.Waits(s, e, r) {
				t.Promptly(name+" whose context ends", func() {
					ctx, cancel := context.WithCancel(context.WithoutCancel(t.Ctx))
					time.AfterFunc(time.Millisecond, cancel)
					check.Refused("being canceled", wait(ctx), context.Canceled)
					check.Refused("a context that had ended", wait(ctx), context.Canceled)
					ctx, cancel = context.WithCancel(t.Ctx) // This one has a deadline too, but far off.
					time.AfterFunc(time.Millisecond, cancel)
					check.Refused("being canceled before the deadline", wait(ctx), context.Canceled)
					ctx, cancelWith := context.WithCancelCause(t.Ctx) // The cause is not the context's error.
					time.AfterFunc(time.Millisecond, func() { cancelWith(errors.New("on purpose")) })
					check.Refused("being canceled with a cause", wait(ctx), context.Canceled)
					for _, limit := range []time.Duration{-time.Second, 50 * time.Microsecond, 2 * time.Millisecond} {
						ctx, cancel := context.WithTimeout(t.Ctx, limit)
						check.Refused(fmt.Sprintf("a time limit of %v", limit), wait(ctx), context.DeadlineExceeded)
						cancel()
					}
				})
			}
		}),
}

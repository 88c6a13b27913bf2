package streams

import (
	"context"
	"errors"
	"maps"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/conformance/internal/cases/programs"
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/base/blame"
	"github.com/backplane/backplane/sdk"
)

// clearers returns, by name, the calls that report a stream's failure and clear its mark. The reads among them are of
// r.
func clearers(t *harness.Trial, s sdk.Stream, r sdk.Region) map[string]func() error {
	return map[string]func() error{
		"a wait":                  func() error { return t.SyncStream(t.Ctx, s) },
		"a wait with no deadline": func() error { return t.SyncStream(context.WithoutCancel(t.Ctx), s) },
		"a query":                 func() error { return check.Poll(t.Ctx, func() (bool, error) { return t.QueryStream(s) }) },
		"a short read":            func() error { return t.Read(t.Ctx, s, make([]byte, 4), r.Slice(0, 4)) },
		"an unaligned read":       func() error { return t.Read(t.Ctx, s, make([]byte, 1001), r.Slice(3, 1001)) },
		"a read":                  func() error { return t.Read(t.Ctx, s, make([]byte, r.Size), r) },
	}
}

// Failures checks how failed work is reported. A stream whose work has failed is marked, until a wait, a query or a
// read of the stream has reported that. [harness.Trial.Failing] causes the failure.
var Failures = []harness.Case{
	harness.Rule("backend.failure.reported-once", sdk.CapKernels,
		"Failed work is reported once, by the next wait, query or read of its stream alone, and later work still runs.", func(t *harness.Trial) {
			k, fail, big := t.NewKit(), t.Failing(), t.Memory(harness.ArenaSize)
			round := 0
			for name, report := range clearers(t, k.Main, big) {
				for _, idle := range []bool{false, true} {
					round++
					var ran atomic.Bool
					fail(k.Main)
					t.Set(k.Main, k.A, byte(round))
					check.OK(t.Launch(k.Main, probes.Iota(k.Iota, k.Output, uint32(round))))
					if t.Has(sdk.CapCallbacks) {
						check.OK(t.Callback(k.Main, func() { ran.Store(true) }))
					}
					if idle {
						check.Refused("a wait for an event after the failure", t.SyncEvent(t.Ctx, t.Recorded(k.Main)), sdk.ErrWorkFailed)
						check.During("on another stream", func() { t.ExpectFillWorks(k.Side, "the buffer", k.B, 1) })
					}
					check.Refused(name+" after failed work", report(), sdk.ErrWorkFailed)
					check.During("after "+name+" has reported the failure", func() {
						t.Expect(k.Main, "what was filled after it", k.A, sample.Repeat(small, byte(round)))
						t.Expect(k.Main, "what was computed after it", k.Output, probes.Counting(uint32(round)))
						check.That(ran.Load() || !t.Has(sdk.CapCallbacks), "the callback after it did not run")
						k.Round(round)
					})
				}
			}
		}).With(feature.FailingWork),
	// A wait for an event shows that the failure has happened, and leaves the stream marked. So each job is queued on a
	// stream that the backend already knows to have failed.
	harness.Rule("backend.failure.later-work", sdk.CapKernels,
		"Work of every kind still runs on a stream that is already marked, and leaves the mark.", func(t *harness.Trial) {
			s, side, e, fail := t.Stream(), t.Stream(), t.Event(), t.Failing()
			passed := func() {
				check.OK(t.RecordEvent(e, s))
				check.Refused("a wait for an event on the marked stream", t.SyncEvent(t.Ctx, e), sdk.ErrWorkFailed)
			}
			marked := func(what string, fn func()) {
				check.During(what+" on a marked stream", func() {
					fail(s)
					passed()
					fn()
					check.Refused("the next wait for the stream", t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)
				})
			}
			for _, size := range []int64{3, small, 1 << 20} {
				for _, j := range t.Jobs(s, size) {
					t.Set(s, j.Dst, 9)
					marked(j.Name, func() { j.Queue(s); passed(); t.Expect(side, "its result", j.Dst, j.Want) })
				}
			}
			marked("a gate", func() { open := t.Gate(s); t.ExpectBlocked(s, "it is held"); open() })
			marked("a wait for an event that is complete", func() { t.Follow(s, side); passed() })
			if t.Has(sdk.CapTiming) {
				began, start := time.Now(), t.Timed(s)
				marked("a record with timing", func() {
					end := t.Timed(s)
					check.Refused("a wait for it", t.SyncEvent(t.Ctx, end), sdk.ErrWorkFailed)
					if elapsed, err := t.Elapsed(start, end); !errors.Is(err, sdk.ErrWorkFailed) {
						between("the time across failed work", check.Get(elapsed, err), 0, time.Since(began))
					}
				})
			}
			marked("a wait", func() {
				open := t.Gate(side)
				t.Follow(s, side)
				t.ExpectBlocked(s, "it waits for a held stream")
				open()
			})
			if t.Has(sdk.CapCallbacks) {
				var ran atomic.Bool
				marked("a callback", func() {
					check.OK(t.Callback(s, func() { ran.Store(true) }))
					passed()
					check.That(ran.Load(), "it did not run")
				})
			}
			big := t.Memory(harness.ArenaSize)
			for _, size := range append(slices.Clone(sample.PathSizes), harness.ArenaSize) {
				checkTransfersReport(t, s, big.Slice(0, size), fail)
			}
			kinds := t.MemoryKinds()
			for _, kind := range slices.Sorted(maps.Keys(kinds)) {
				t.Apart("with "+kind+" memory", func(t *harness.Trial) {
					t.Allocate = kinds[kind]
					checkTransfersReport(t, s, t.Memory(small), fail)
					t.Sync(s)
				})
			}
		}).With(feature.FailingWork),
	harness.Rule("backend.failure.kept", sdk.CapKernels,
		"A stream keeps its mark through queries that find it busy and waits that are given up, and takes it to no new stream.",
		func(t *harness.Trial) {
			s, r, fail := t.Stream(), t.Memory(small), t.Failing()
			fail(s)
			failed, open := t.Recorded(s), t.Gate(s)
			check.Refused("a wait for the event", t.SyncEvent(t.Ctx, failed), sdk.ErrWorkFailed)
			check.That(!check.Get(t.QueryStream(s)), "a held stream is reported as idle")
			for name, wait := range t.Waits(s, t.Recorded(s), r) {
				check.Refused(name+" behind a gate", check.Briefly(t.Ctx, wait), context.DeadlineExceeded)
			}
			open()
			check.Refused("a wait for an event after the gate", t.SyncEvent(t.Ctx, t.Recorded(s)), sdk.ErrWorkFailed)
			check.Refused("the first wait that finished", t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)

			ended, cancel := context.WithCancel(t.Ctx)
			cancel()
			calls := t.Waits(s, t.Event(), r)
			calls["a write"] = func(ctx context.Context) error { return t.Write(ctx, s, r, make([]byte, small)) }
			for name, call := range calls {
				fail(s)
				check.Refused("a wait for an event", t.SyncEvent(t.Ctx, t.Recorded(s)), sdk.ErrWorkFailed)
				first, next := call(ended), t.SyncStream(t.Ctx, s)
				check.That(errors.Is(first, sdk.ErrWorkFailed) != errors.Is(next, sdk.ErrWorkFailed),
					"on a marked stream, %s whose context had ended gave %v, and the next wait %v", name, first, next)
			}

			// A call that was given up must leave no wait behind, which would take the failure once the gate opens.
			for name, call := range calls {
				fail(s)
				open := t.Gate(s)
				first := check.Briefly(t.Ctx, call)
				open()
				check.Refused("a wait for an event", t.SyncEvent(t.Ctx, t.Recorded(s)), sdk.ErrWorkFailed)
				time.Sleep(check.Patience / 5)
				next := t.SyncStream(t.Ctx, s)
				check.That(errors.Is(first, sdk.ErrWorkFailed) != errors.Is(next, sdk.ErrWorkFailed),
					"behind failed work and a gate, %s gave %v, and the next wait %v", name, first, next)
			}

			// A wait that is going on when the work fails may report the failure, and must not clear it otherwise.
			for name, report := range clearers(t, s, r) {
				var first error
				open := t.Gate(s)
				waiter := t.InBackground(func() { first = report() })
				check.That(!waiter.ReturnsIn(check.Patience/5), "%s returned although the stream is held", name)
				fail(s)
				open()
				waiter.Join()
				next := t.SyncStream(t.Ctx, s)
				check.That(errors.Is(first, sdk.ErrWorkFailed) != errors.Is(next, sdk.ErrWorkFailed),
					"%s that began before failed work was queued gave %v, and the next wait %v", name, first, next)
			}

			doomed, e := check.Get(t.NewStream(t.StreamOptions)), check.Get(t.NewEvent(t.EventOptions))
			fail(doomed)
			check.OK(t.RecordEvent(e, doomed))
			check.Refused("a wait for the event", t.SyncEvent(t.Ctx, e), sdk.ErrWorkFailed)
			check.OK(t.DestroyStream(doomed))
			check.OK(t.DestroyEvent(e))
			check.During("with a new stream and event", func() { check.OK(t.SyncEvent(t.Ctx, t.Event())); t.Sync(t.Stream()) })
		}).With(feature.FailingWork),
	harness.Rule("backend.failure.waiters", sdk.CapKernels,
		"Of several threads that wait for a stream, one gets its failure, and none that gives up takes it away.",
		checkFailureAmongWaiters).With(feature.FailingWork),
	harness.Rule("backend.failure.marks-again", sdk.CapKernels,
		"Each wait for a failed record marks its stream, also if that stream made the record or has waited for it before.",
		checkMarksAgain).With(feature.FailingWork),
	harness.Rule("backend.failure.passing", sdk.CapKernels,
		"Work that has failed succeeds once the cause is gone, also in a graph.", checkPassingFailures).With(feature.FailingWork),
	harness.Rule("backend.failure.lost", sdk.CapKernels,
		"Once a stream has reported that the device is lost, it always does.", func(t *harness.Trial) {
			loses := func(*sdk.Work) error { return sdk.Errorf(sdk.ErrDeviceLost, "on purpose") }
			// The case uses the real device, whose handles are not counted, since a lost device need not release them one by one.
			d := t.Device
			s, m := check.Get(d.NewStream(t.StreamOptions)), check.Get(d.LoadModule(t.Ctx, sdk.Source{
				Format: sdk.FormatGo, Funcs: map[string]sdk.KernelFunc{"loses": loses,
					"fails": func(*sdk.Work) error { return errors.New("on purpose") }},
			}))
			r := sdk.Region{Memory: check.Get(d.Alloc(small, sdk.AllocOptions{})), Size: small}
			lose := probes.OverArray(check.Get(d.Kernel(m, "loses", nil)))
			second, third, e := check.Get(d.NewStream(t.StreamOptions)), check.Get(d.NewStream(t.StreamOptions)),
				check.Get(d.NewEvent(t.EventOptions))
			gate := check.Get(d.Hold(second))
			check.OK(errors.Join(d.Launch(second, probes.OverArray(check.Get(d.Kernel(m, "fails", nil)))), d.Launch(second, lose)))
			check.OK(errors.Join(d.RecordEvent(e, second), d.WaitEvent(third, e), d.Launch(s, lose)))
			check.OK(errors.Join(d.Launch(s, probes.OverArray(check.Get(d.Kernel(m, "fails", nil)))), d.Release(gate)))
			check.That(d.SyncEvent(t.Ctx, e) != nil, "a wait for a record after the loss succeeded")
			isLoss := errors.Is(check.ErrOf(d.QueryEvent(e)), sdk.ErrDeviceLost)
			if err := d.SyncStream(t.Ctx, s); isLoss || !errors.Is(err, sdk.ErrWorkFailed) { // A backend may take it for any other failure.
				check.Refused("the first wait", err, sdk.ErrDeviceLost)
				for range 2 {
					check.Refused("a wait for a stream whose work failed before the loss", d.SyncStream(t.Ctx, second), sdk.ErrDeviceLost)
					check.Refused("a wait for a stream that waited for that one", d.SyncStream(t.Ctx, third), sdk.ErrDeviceLost)
				}
				check.That(isLoss, "a record after the loss does not complete with it")
				_ = d.Write(t.Ctx, s, r, make([]byte, small)) // It may report the loss, and must not clear it.
				for name, report := range clearers(t, s, r) {
					check.Refused(name+" after that", report(), sdk.ErrDeviceLost)
				}
			}
			_, _ = d.SyncStream(t.Ctx, second), d.SyncStream(t.Ctx, third)
			_ = errors.Join(d.DestroyEvent(e), d.DestroyStream(second), d.DestroyStream(third))
			_ = errors.Join(d.DestroyStream(s), d.UnloadModule(m), d.Free(r.Memory))
			t.Subject.Reopen(t.Ctx, t.Tracked, func() {})
		}).With(feature.Format(sdk.FormatGo)),
	harness.Rule("backend.failure.programs", sdk.CapKernels,
		"In random programs, failure passes through events to the streams that wait for them, and nowhere else.", func(t *harness.Trial) {
			programs.RunOrder(t, programs.Extra{Fail: t.Failing()})
			programs.RunWaits(t, t.Failing())
			programs.RunMixed(t, t.Failing())
		}).With(feature.FailingWork),
	harness.Rule("backend.failure.graph", sdk.CapKernels|sdk.CapCapture,
		"Failed work in a graph marks the stream of each launch, and the rest of the graph still runs.", func(t *harness.Trial) {
			s, other, fail := t.Stream(), t.Stream(), t.Failing()
			r := t.Zeroed(s)
			g := t.Capture(s, func() { fail(s); t.Set(s, r, 1) })
			for _, on := range []sdk.Stream{other, s, other} {
				t.Set(s, r, 0)
				t.Sync(s)
				check.OK(t.LaunchGraph(on, g))
				check.Refused("a wait for the graph", t.SyncStream(t.Ctx, on), sdk.ErrWorkFailed)
				t.Expect(on, "what the graph wrote after its failure", r, sample.Repeat(small, 1))
			}
			open := t.Gate(s) // The earlier launch runs after the later one was queued.
			check.OK(errors.Join(t.LaunchGraph(s, g), t.LaunchGraph(other, g)))
			open()
			check.Refused("a wait for the first of two launches", t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)
			check.Refused("a wait for the second of two launches", t.SyncStream(t.Ctx, other), sdk.ErrWorkFailed)
			fail(s)
			check.Refused("a wait for an event", t.SyncEvent(t.Ctx, t.Recorded(s)), sdk.ErrWorkFailed)
			sound := t.Capture(s, func() { t.Follow(other, s); t.Set(other, r, 2); t.Follow(s, other) })
			check.During("on a stream that only joined the capture of a marked one", func() { t.Sync(other) })
			check.Refused("a wait for work that failed before a capture", t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)
			check.OK(t.LaunchGraph(s, sound))
			t.Expect(s, "the output of a graph that was captured on a marked stream", r, sample.Repeat(small, 2))

			forked := t.Capture(s, func() { t.Follow(other, s); fail(other); t.Set(other, r, 3); t.Follow(s, other) })
			check.OK(t.LaunchGraph(s, forked))
			check.Refused("a wait for an event after a graph whose fork failed", t.SyncEvent(t.Ctx, t.Recorded(s)), sdk.ErrWorkFailed)
			check.Refused("a wait for that graph", t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)
			t.Expect(other, "what the fork wrote after its failure", r, sample.Repeat(small, 3))
		}).With(feature.FailingWork),
	// The host trusts all that the other operations wrote, so a failure that names too few gives a program wrong data.
	harness.Rule("backend.failure.tickets", sdk.CapKernels,
		"A failure that names the operations that failed names them all, also through an event and from a graph.", func(t *harness.Trial) {
			s, other, fail, empty := t.Stream(), t.Stream(), t.Probe("bp_fail"), t.Probe("bp_empty")
			launch := func(s sdk.Stream, k sdk.Kernel, ticket sdk.Ticket) {
				l := probes.OverArray(k)
				l.Ticket = ticket
				check.OK(t.Launch(s, l))
			}
			expect := func(what string, err error, tickets ...uint32) {
				check.Refused(what, err, sdk.ErrWorkFailed)
				for _, ticket := range tickets {
					named := blame.Of(err)
					check.That(named == nil || (ticket != 0 && named.Has(ticket)), "%s does not name the ticket %d, but %v", what, ticket, named)
				}
			}
			open := t.Gate(s)
			for i, k := range []sdk.Kernel{empty, fail, empty, fail, empty} {
				launch(s, k, sdk.Ticket(i+1))
			}
			launch(other, fail, 70_000)
			t.Follow(other, s)
			launch(other, fail, 9)
			open()
			expect("the failure of an event", t.SyncEvent(t.Ctx, t.Recorded(s)), 2, 4)
			expect("the failure of a stream that waited for another", t.SyncStream(t.Ctx, other), 2, 4, 9, 70_000)
			expect("the failure of a stream", t.SyncStream(t.Ctx, s), 2, 4)
			for _, tickets := range [][2]sdk.Ticket{{10, 0}, {0, 10}} {
				both := func(second sdk.Stream) { launch(s, fail, tickets[0]); launch(second, fail, tickets[1]) }
				both(s)
				expect("a failure that includes work with no ticket", t.SyncStream(t.Ctx, s), 0)
				both(other)
				t.Follow(s, other)
				expect("such a failure, of which a part came through an event,", t.SyncStream(t.Ctx, s), 0)
				expect("the failure of the other stream", t.SyncStream(t.Ctx, other), uint32(tickets[1]))
				if t.Has(sdk.CapCapture) {
					t.RunAsGraph(s, func() { both(s) })
					expect("such a failure of a graph", t.SyncStream(t.Ctx, s), 0)
				}
			}
			highest := map[bool]uint32{true: blame.MaxTicket, false: math.MaxUint32 - 1}[t.IsIsolated()] // The ring has no room for more.
			many := sample.List(harness.Many, func(i int) uint32 { return highest - uint32(7*i) })
			reporters := clearers(t, s, t.Memory(small))
			reporters["a query of an event, and a wait"] = func() error {
				e := t.Recorded(s)
				_ = t.SyncStream(t.Ctx, s) // The event keeps the failure that this clears.
				return check.ErrOf(t.QueryEvent(e))
			}
			if t.CanCopyWithPeer() {
				peer := t.Peer()
				theirs := peer.Stream()
				reporters["a wait for a peer's stream"] = func() error {
					check.OK(peer.WaitPeerEvent(theirs, t.Ordinal, t.Recorded(s)))
					_ = t.SyncStream(t.Ctx, s)
					return peer.SyncStream(t.Ctx, theirs)
				}
			}
			for name, report := range reporters {
				tickets := many[:map[bool]int{true: len(many), false: 3}[name == "a wait"]]
				for _, ticket := range tickets {
					launch(s, fail, sdk.Ticket(ticket))
				}
				expect("the failure from "+name, report(), tickets...)
			}
			if t.HasFeature(feature.LibraryCalls) {
				l := probes.Alone(t.ProbeOf(t.Load(probes.Library), "bp_fail"))
				l.Ticket = sdk.Ticket(highest)
				launch(s, fail, 14)
				if t.Launch(s, l) == nil && !t.IsIsolated() { // A library call may also fail at once.
					expect("the failure of a kernel and a library call", t.SyncStream(t.Ctx, s), 14, highest)
				}
				_ = t.SyncStream(t.Ctx, s)
			}
			if t.Has(sdk.CapCapture) {
				g := t.Capture(s, func() {
					launch(s, fail, 11)
					launch(s, empty, 12)
					launch(s, fail, sdk.Ticket(highest))
					t.Follow(other, s)
					launch(other, fail, 13)
					t.Follow(s, other)
				})
				for range 2 {
					check.OK(t.LaunchGraph(s, g))
					expect("the failure of a graph", t.SyncStream(t.Ctx, s), 11, 13, highest)
				}
			}
		}).With(feature.FailKernel),
	harness.Rule("backend.failure.peer", sdk.CapKernels|sdk.CapPeer,
		"Failure passes through an event to a stream of another device that waits for it.", func(t *harness.Trial) {
			other := t.Peer()
			s, theirs, fail := t.Stream(), other.Stream(), t.Failing()
			for _, complete := range []bool{false, true} {
				open := t.Gate(s)
				fail(s)
				e := t.Recorded(s)
				if complete {
					open()
					check.Refused("a wait for the event", t.SyncEvent(t.Ctx, e), sdk.ErrWorkFailed)
					other.Sync(theirs)
				}
				check.OK(other.WaitPeerEvent(theirs, t.Ordinal, e))
				open()
				check.Refused("a wait for the other device's stream", other.SyncStream(t.Ctx, theirs), sdk.ErrWorkFailed)
				check.Refused("a wait for the stream that failed", t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)
			}
			programs.RunFailedPeerWaits(t, fail)
		}).With(feature.FailingWork),
}

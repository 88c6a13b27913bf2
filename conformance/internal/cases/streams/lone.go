package streams

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// A blocker stops an idle stream with a single call, and returns the function that lets it go on.
type blocker struct {
	name  string
	block func(t *harness.Trial, s, other sdk.Stream) (open func())
}

// blockersOf returns each way in which the device's streams can be stopped.
func blockersOf(t *harness.Trial) []blocker {
	blockers := []blocker{
		{"a gate", func(t *harness.Trial, s, _ sdk.Stream) func() { return t.Gate(s) }},
		{"a wait for an event", func(t *harness.Trial, s, other sdk.Stream) func() {
			open := t.Gate(other)
			t.Follow(s, other)
			return open
		}},
	}
	if t.Has(sdk.CapCallbacks) && !t.Info.Accelerator { // A GPU's driver has one thread for all callbacks.
		blockers = append(blockers, blocker{"a callback", func(t *harness.Trial, s, _ sdk.Stream) func() { return blockingCallback(t, s) }})
	}
	if t.CanCopyWithPeer() {
		peer := t.Peer()
		theirs := peer.Stream()
		blockers = append(blockers, blocker{"a wait for a peer's event", func(t *harness.Trial, s, _ sdk.Stream) func() {
			open := peer.Gate(theirs)
			check.OK(t.WaitPeerEvent(s, peer.Ordinal, peer.Recorded(theirs)))
			return open
		}})
	}
	return blockers
}

// queuedBlockersOf is blockersOf for a stream that may already be held, and so cannot reach a callback yet.
func queuedBlockersOf(t *harness.Trial) []blocker {
	blockers := blockersOf(t)
	if i := slices.IndexFunc(blockers, func(b blocker) bool { return b.name == "a callback" }); i >= 0 {
		blockers[i].block = func(t *harness.Trial, s, _ sdk.Stream) func() {
			left := make(chan struct{})
			leave := t.AtEnd(harness.Unblock, func() { close(left) })
			check.OK(t.Callback(s, func() { <-left }))
			return leave
		}
	}
	return blockers
}

// checkDestroyedWaits stops a stream with the blockers of those two indexes, and destroys it. It then ends the first or the
// second of them, as early says, and checks that the other still holds a record.
func checkDestroyedWaits(t *harness.Trial, first, second, early int) {
	blockers, s, others := queuedBlockersOf(t), check.Get(t.NewStream(t.StreamOptions)), t.Streams(2)
	destroy := t.AtEnd(harness.Release, func() { check.OK(t.DestroyStream(s)) })
	opens := []func(){blockers[first].block(t, s, others[0]), blockers[second].block(t, s, others[1])}
	end := t.Recorded(s)
	t.AtEnd(harness.Settle, func() { check.OK(t.SyncEvent(t.Ctx, end)) })
	destroy()
	t.Issued()()
	opens[early]()
	ctx, cancel := context.WithTimeout(t.Ctx, check.Patience/10)
	defer cancel()
	check.Refused(fmt.Sprintf("a wait for a record behind %s and %s, of which only number %d has ended,",
		blockers[first].name, blockers[second].name, early+1), t.SyncEvent(ctx, end), context.DeadlineExceeded)
}

// checkSeparated queues two of each kind of operation behind a gate, with b between them. A backend that gathers operations
// of one kind into a batch must end the batch at b.
func checkSeparated(t *harness.Trial, b blocker) {
	s, other, side := t.Stream(), t.Stream(), t.Stream()
	separated := func(first, second, expectNotRun func()) {
		start := t.Gate(s)
		first()
		open := b.block(t, s, other)
		second()
		t.Issued()()
		start()
		ctx, cancel := context.WithTimeout(t.Ctx, check.Patience/10)
		defer cancel()
		check.Refused("a wait for the stream", t.SyncStream(ctx, s), context.DeadlineExceeded)
		expectNotRun()
		open()
		t.Sync(s)
	}
	earlier, later := t.Jobs(side, small), t.Jobs(side, small)
	for i, j := range later {
		unwritten := sample.Repeat(j.Dst.Size, 9)
		t.Store(side, j.Dst, unwritten)
		separated(func() { earlier[i].Queue(s) }, func() { j.Queue(s) },
			func() { t.Expect(side, "the destination of "+j.Name, j.Dst, unwritten) })
		t.Expect(s, "the result of "+j.Name, j.Dst, j.Want)
	}
	if t.Has(sdk.CapCallbacks) {
		var ran atomic.Int32
		call := func() { check.OK(t.Callback(s, func() { ran.Add(1) })) }
		separated(call, call, func() {
			check.Eventually(t.Ctx, "the first callback", func() bool { return ran.Load() > 0 })
			time.Sleep(check.Patience / 10)
			check.That(ran.Load() == 1, "the second callback ran")
		})
	}
}

// Lone checks one operation on a stream that has nothing else. Backends have shortcuts for an idle stream, and each kind
// of operation must both notice that the stream is not idle, and leave it so.
var Lone = []harness.Case{
	harness.Rule("backend.order.lone-operation", harness.Core,
		"Work of every kind waits for a gate, an event or a callback that is all that comes before it.", func(t *harness.Trial) {
			t.OpenWindow(small)
			s, other, side := t.Stream(), t.Stream(), t.Stream()
			for _, b := range blockersOf(t) {
				for _, size := range []int64{4, small} {
					for _, j := range t.Jobs(side, size) {
						t.Set(side, j.Dst, 9)
						t.Sync(side)
						open := b.block(t, s, other)
						j.Queue(s)
						t.Expect(side, fmt.Sprintf("the destination of %s behind %s", j.Name, b.name), j.Dst, sample.Repeat(j.Dst.Size, 9))
						check.That(!check.Get(t.QueryStream(s)), "a stream with %s behind %s is reported as idle", j.Name, b.name)
						open()
						t.Expect(s, fmt.Sprintf("the result of %s behind %s", j.Name, b.name), j.Dst, j.Want)
					}
				}
			}
		}),
	harness.Rule("backend.order.lone-call", harness.Core,
		"A read, a write, a callback and a record each wait for a gate, an event or a callback that is all that comes before them.",
		func(t *harness.Trial) {
			s, other, side := t.Stream(), t.Stream(), t.Stream()
			for i, b := range slices.Repeat(blockersOf(t), 2) {
				r := t.Memory([]int64{4, 1 << 17}[2*i/(2*len(blockersOf(t)))])
				check.During("behind "+b.name, func() {
					// The other stream writes the memory last, just before the blocker ends.
					t.Store(s, r, make([]byte, r.Size))
					open := b.block(t, s, other)
					finish := func() { t.Set(side, r, 1); t.Sync(side); open() }
					harness.WhileBrieflyHeld(finish, func() { t.Expect(s, "what a read returned", r, sample.Repeat(r.Size, 1)) })
					open = b.block(t, s, other)
					harness.WhileBrieflyHeld(finish, func() { check.OK(t.Write(t.Ctx, s, r, sample.Repeat(r.Size, 2))) })
					t.Expect(s, "what a write left", r, sample.Repeat(r.Size, 2))

					var ran atomic.Bool
					if t.Has(sdk.CapCallbacks) {
						open = b.block(t, s, other)
						check.OK(t.Callback(s, func() { ran.Store(true) }))
						t.ExpectBlocked(s, "it is held")
						check.That(!ran.Load(), "a callback ran")
						open()
						t.Sync(s)
					}
					for _, opts := range []sdk.EventOptions{{}, {Timing: t.Has(sdk.CapTiming)}} {
						open, e := b.block(t, s, other), t.EventWith(opts)
						check.OK(t.RecordEvent(e, s))
						t.ExpectFillWorks(side, "another stream's buffer", r, 3)
						check.That(!check.Get(t.QueryEvent(e)), "a record is complete")
						open()
						t.Sync(s)
					}
				})
			}
		}),
	harness.Rule("backend.order.after-lone-work", harness.Core,
		"A read, a write and a callback wait for work of every kind that is all that their stream has.", func(t *harness.Trial) {
			s, side := t.Stream(), t.Stream()
			for _, j := range t.Jobs(s, small) {
				written := sample.Repeat(j.Dst.Size, 8)
				t.Store(s, j.Dst, written)
				open := t.Gate(s)
				j.Queue(s)
				harness.WhileBrieflyHeld(open, func() { t.Expect(s, "what was read after "+j.Name, j.Dst, j.Want) })
				open = t.Gate(s)
				j.Queue(s)
				harness.WhileBrieflyHeld(open, func() { check.OK(t.Write(t.Ctx, s, j.Dst, written)) })
				t.Expect(s, "what was written after "+j.Name, j.Dst, written)
			}
			// With no gate, only the work itself can tell the backend that the stream is busy.
			const size = 4 << 20
			for i, j := range t.Jobs(s, size) {
				end := j.Dst.Slice(size-64, 64)
				t.Store(s, end, make([]byte, 64))
				j.Queue(s)
				t.Expect(s, "the end of "+j.Name, end, j.Want[size-64:])
				j.Queue(s)
				t.Expect(s, "a write after "+j.Name, t.Store(s, end, make([]byte, 64)), make([]byte, 64))
				if t.Has(sdk.CapCallbacks) && (t.Work == nil || i == 1) { // An extension's jobs are slow, so its first stands for all.
					called := make(chan struct{})
					j.Queue(s)
					check.OK(t.Callback(s, sync.OnceFunc(func() { close(called) })))
					check.That(check.Within(t.Timeout/2, func() { <-called }), "the callback after %s never ran", j.Name)
					t.Expect(side, "once a later callback has run, the end of "+j.Name, end, j.Want[size-64:])
				}
			}
		}),
	harness.Rule("backend.order.separated", harness.Core,
		"Of two operations of one kind, the second waits for a gate, an event or a callback that lies between them.", func(t *harness.Trial) {
			for _, b := range queuedBlockersOf(t) {
				check.During("with "+b.name+" between", func() { checkSeparated(t, b) })
			}
		}),
	harness.Rule("backend.order.destroyed-waits", harness.Core,
		"A stream that has been destroyed still waits for each of its gates, events and callbacks, also if no work follows.",
		func(t *harness.Trial) {
			kinds := len(blockersOf(t))
			for n := range t.Rounds(2, 2*kinds*kinds) {
				t.Apart("on a destroyed stream", func(t *harness.Trial) { checkDestroyedWaits(t, n/2/kinds, n/2%kinds, n%2) })
			}
		}),
	// A new stream may get what the destroyed one had, such as the place where it keeps its arguments.
	harness.Rule("backend.order.destroyed-stream", harness.Core,
		"Work of every kind still runs after its stream has been destroyed and another has been made.", func(t *harness.Trial) {
			side := t.Stream()
			jobs, others := t.Jobs(side, small), t.Jobs(side, small)
			for i, j := range jobs {
				t.Apart("with "+j.Name, func(t *harness.Trial) {
					t.Store(side, j.Dst, make([]byte, j.Dst.Size))
					s := check.Get(t.NewStream(t.StreamOptions))
					open := t.Gate(s)
					j.Queue(s)
					end := t.Recorded(s)
					t.AtEnd(harness.Settle, func() { check.OK(t.SyncEvent(t.Ctx, end)) })
					check.OK(t.DestroyStream(s))
					fresh := t.Stream()
					others[i].Queue(fresh)
					t.Issued()()
					open()
					check.OK(t.SyncEvent(t.Ctx, end))
					t.Expect(side, "the result", j.Dst, j.Want)
					t.Expect(fresh, "the new stream's result", others[i].Dst, others[i].Want)
				})
			}
		}),
}

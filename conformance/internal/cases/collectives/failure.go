package collectives

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// expectFailed checks that the rank's group has failed, that it takes no more work, and that its device still works.
func (r *rank) expectFailed(c sdk.Collective) {
	check.Refused("checking the group", r.ask(sdk.OpCheckGroup), sdk.ErrWorkFailed)
	buffer := r.Memory(sample.Small)
	check.Refused("a later all-reduce", r.Refusal(r.stream, r.queue(sdk.OpAllReduce, c, buffer, buffer)), sdk.ErrWorkFailed)
	check.Refused("a later broadcast",
		r.Refusal(r.stream, r.queue(sdk.OpBroadcast, sdk.Collective{DType: c.DType, Root: int32(r.number)}, buffer)),
		sdk.ErrWorkFailed)
	whole := buffer.Slice(1024, 64*int64(r.size))
	check.Refused("a later all-gather", r.Refusal(r.stream, r.queue(sdk.OpAllGather, c, whole, buffer.Slice(0, 64))), sdk.ErrWorkFailed)
	check.Refused("a later reduce-scatter", r.Refusal(r.stream, r.queue(sdk.OpReduceScatter, c, buffer.Slice(0, 64), whole)),
		sdk.ErrWorkFailed)
	if r.size > 1 {
		from := sdk.Collective{DType: c.DType, Root: int32((r.number + 1) % r.size)}
		check.Refused("a later receipt of a broadcast", r.Refusal(r.stream, r.queue(sdk.OpReceiveBroadcast, from, buffer)), sdk.ErrWorkFailed)
	}
	if r.Offers(&sdk.OpEmptyCollective.Operation) {
		check.Refused("a later empty operation", r.Refusal(r.stream, r.queueEmpty(sdk.KindAllReduce, c)), sdk.ErrWorkFailed)
	}
	self := []sdk.Route{{From: int32(r.number), To: int32(r.number)}}
	check.Refused("a later exchange", r.Refusal(r.stream, r.exchange(self, buffer.Slice(0, 8), buffer.Slice(8, 8))), sdk.ErrWorkFailed)
	check.Refused("checking the group again", r.ask(sdk.OpCheckGroup), sdk.ErrWorkFailed)
	r.ExpectFillWorks(r.stream, "a later buffer", buffer, 1)
}

// waitAlone has the rank queue an operation that needs a peer, of the kind with that number. The last kind is a graph. It
// returns the memory that the operation works on.
func (r *rank) waitAlone(c sdk.Collective, kind int) sdk.Region {
	buffer, peer := r.Memory(sample.Small), int32((r.number+1)%r.size)
	part, whole := buffer.Slice(0, 64), buffer.Slice(1024, 64*int64(r.size))
	[lonelyKinds]func(){
		func() { check.OK(r.queue(sdk.OpAllReduce, c, buffer, buffer)) },
		func() { check.OK(r.exchange([]sdk.Route{{From: peer, To: peer}}, part, sdk.Region{})) },
		func() { check.OK(r.queue(sdk.OpAllGather, c, whole, part)) },
		func() { check.OK(r.queue(sdk.OpReduceScatter, c, part, whole)) },
		func() { check.OK(r.queue(sdk.OpReceiveBroadcast, sdk.Collective{DType: c.DType, Root: peer}, part)) },
		func() { r.RunAsGraph(r.stream, func() { check.OK(r.queue(sdk.OpAllReduce, c, buffer, buffer)) }) },
	}[kind]()
	return buffer
}

// lonelyKinds is how many kinds waitAlone has.
const lonelyKinds = 6

// checkAbandoned checks that work of that kind fails after the timeout or, if that is an hour, when its group is aborted.
func checkAbandoned(t *harness.Trial, kind int, timeout time.Duration) {
	isAborted, c := timeout == time.Hour, sum(t)
	devices := members(t)
	if isAborted == (kind%2 == 1) { // Each kind of work is tried with two ranks, and with all.
		devices = devices[:min(len(devices), 2)]
	}
	r := joinOn(t, devices, withTimeout(timeout))[0]
	const otherTimeout = 2 * check.Patience
	if kind == 0 { // A later group of the device has a timeout of its own.
		joinAlone(r.Trial, withTimeout(map[bool]time.Duration{true: otherTimeout, false: time.Hour}[isAborted]))
	}
	scratch, follower := r.Memory(16), r.Stream()
	if kind%2 == 1 { // The group has had work before.
		self := []sdk.Route{{From: int32(r.number), To: int32(r.number)}}
		err := r.Refusal(r.stream, r.exchange(self, scratch.Slice(0, 8), scratch.Slice(8, 8)))
		if !isAborted && errors.Is(err, sdk.ErrWorkFailed) {
			return // On a busy machine even that work can be too slow.
		}
		check.OK(err)
	}
	start := time.Now()
	r.waitAlone(c, kind)
	e := r.Recorded(r.stream)
	check.OK(r.WaitEvent(follower, e))
	if isAborted {
		if kind == 0 {
			t.Pause(3 * otherTimeout)
		}
		r.ExpectBlocked(r.stream, "no peer has made its call")
		check.OK(r.ask(sdk.OpCheckGroup))
		check.OK(r.ask(sdk.OpAbortGroup))
	}
	check.Refused("a wait for an event after the work", r.SyncEvent(t.Ctx, e), sdk.ErrWorkFailed)
	check.That(isAborted || time.Since(start) >= timeout, "the work failed after %v", time.Since(start))
	check.Refused("a query of that event", check.ErrOf(r.QueryEvent(e)), sdk.ErrWorkFailed)
	check.Refused("a wait for a stream that follows the work", r.SyncStream(t.Ctx, follower), sdk.ErrWorkFailed)
	switch {
	case isAborted || kind%3 == 0:
		check.Refused("a wait for the work", r.SyncStream(t.Ctx, r.stream), sdk.ErrWorkFailed)
	case kind%3 == 1:
		check.Refused("a read after the work", r.Read(t.Ctx, r.stream, make([]byte, scratch.Size), scratch), sdk.ErrWorkFailed)
	default:
		check.Refused("a query of the work", check.Poll(t.Ctx, func() (bool, error) { return r.QueryStream(r.stream) }), sdk.ErrWorkFailed)
	}
	r.expectFailed(c)
}

// withLongerTimeouts runs try until it passes, with a longer timeout each time, since on a busy machine sound work may be too
// slow for a short one. It fails the case if the longest does not do.
func withLongerTimeouts(t *harness.Trial, what string, try func(t *harness.Trial, timeout time.Duration)) {
	var seen string
	for timeout := 200 * time.Millisecond; timeout < 4*time.Second; timeout *= 4 {
		seen = t.Child().Run(func(t *harness.Trial) { try(t, timeout) })
		if seen == "" {
			return
		}
	}
	check.Failf("%s, %s", what, seen)
}

// failures checks how a group fails.
var failures = []harness.Case{
	rule("abort", harness.Core, "A group that is aborted fails its later work and its graphs, and leaves the device's other groups alone.",
		func(t *harness.Trial) {
			doomed, kept, c := join(t, nil), join(t, nil), sum(t)
			doomed.run(doomed.everyKind(t, 64)...)
			graphs := make([]sdk.Graph, len(doomed))
			doomed.each(func(r *rank) {
				if buffer := r.Memory(sample.Small); r.Has(sdk.CapCapture) {
					graphs[r.number] = r.Capture(r.stream, func() { check.OK(r.queue(sdk.OpAllReduce, c, buffer, buffer)) })
				}
			})
			// This work finishes before the abort, although nothing waits for its stream until afterwards.
			finished, events := doomed.everyKind(t, 64), make([]sdk.Event, len(doomed))
			doomed.each(func(r *rank) {
				r.queueAll(finished...)
				events[r.number] = r.Recorded(r.stream)
				check.OK(r.SyncEvent(t.Ctx, events[r.number]))
			})
			doomed.each(func(r *rank) {
				check.OK(r.ask(sdk.OpAbortGroup))
				check.During("with work that had finished before the abort", func() {
					check.OK(r.SyncEvent(t.Ctx, events[r.number]))
					r.expectAll(finished...)
				})
				r.expectFailed(c)
				if graph := graphs[r.number]; graph != 0 {
					check.Refused("a launch of the group's graph", r.Refusal(r.stream, r.LaunchGraph(r.stream, graph)), sdk.ErrWorkFailed)
				}
				_ = r.ask(sdk.OpLeaveGroup) // It may report the abort.
			})
			check.During("in a new group with the same handles", func() {
				devices := members(t)
				slices.Reverse(devices) // A device has its old handle again, with another rank.
				again := joinOn(t, devices, func(m *sdk.GroupMember) { m.Group = doomed[m.Size-1-m.Rank].group })
				again.run(again.everyKind(t, 64)...)
				again.each(func(r *rank) { check.OK(r.ask(sdk.OpCheckGroup)) })
			})
			kept.each(func(r *rank) { check.OK(r.ask(sdk.OpCheckGroup)) })
			kept.run(kept.everyKind(t, 64)...)
		}),
	rule("abandoned", harness.Core, "Work that waits for a peer ends as failed work when its group is aborted, or has run for its timeout.",
		func(t *harness.Trial) {
			for round := range t.Rounds(2, 2*lonelyKinds) {
				kind, timeout := round/2, []time.Duration{time.Hour, 100 * time.Millisecond}[round%2]
				if kind == lonelyKinds-1 && !t.Has(sdk.CapCapture) {
					break
				}
				t.Apart(fmt.Sprintf("with work of kind %d and a timeout of %v", kind, timeout),
					func(t *harness.Trial) { checkAbandoned(t, kind, timeout) })
			}
		}).With(feature.SeveralDevices),
	rule("failed-peer", harness.Core,
		"Work fails if one of its ranks has been aborted in place of taking part, and so does work that gets its result in another group.",
		func(t *harness.Trial) {
			const timeout = 300 * time.Millisecond
			g, c := join(t, withTimeout(timeout)), sum(t)
			g[0].waitAlone(c, 0)
			check.OK(g[1].ask(sdk.OpAbortGroup))
			check.Refused("a wait for the other rank's work", g[0].SyncStream(t.Ctx, g[0].stream), sdk.ErrWorkFailed)

			// A rank waits to receive from the one that is aborted, and broadcasts that memory in a second group.
			first, second := joinPair(t, withTimeout(timeout)), joinPair(t, withTimeout(timeout))
			sender, receiver := second.on(func(r *rank) sdk.Stream { return first[r.number].stream })[0], second[1]
			passed := receiver.Memory(sample.Small)
			sendErr := sender.queue(sdk.OpBroadcast, c, first[0].waitAlone(c, 1))
			err := receiver.queue(sdk.OpReceiveBroadcast, c, passed)
			check.OK(first[1].ask(sdk.OpAbortGroup))
			check.Refused("a wait for a broadcast of the failed work's output", receiver.Refusal(receiver.stream, err), sdk.ErrWorkFailed)
			check.Refused("a wait for the failed work", sender.SyncStream(t.Ctx, sender.stream), sdk.ErrWorkFailed)
			check.That(sendErr == nil || errors.Is(sendErr, sdk.ErrWorkFailed), "the broadcast gave %v", sendErr)
		}).With(feature.SeveralDevices),
	rule("disagreement", harness.Core, "On a device that compares empty operations, work on which the ranks disagree fails.",
		checkDisagreements).With(feature.SeveralDevices),
	rule("close-all", harness.Core,
		"Closing a device's groups ends their work that waits for a peer, then or later, gives its failure, and spares other devices.",
		func(t *harness.Trial) {
			if !t.Offers(&sdk.OpCloseGroups.Operation) {
				return
			}
			ranks, c := []*rank{join(t, nil)[0], joinPair(t, nil)[0]}, sum(t)
			idle := joinPair(t, nil)
			for _, r := range ranks {
				r.waitAlone(c, 0)
			}
			idle[1].waitAlone(c, 1) // It is a receive, as is the other rank's work below, so neither answers the other.
			check.Refused("closing the groups", check.ErrOf(harness.Ask(ranks[0].Trial, sdk.OpCloseGroups, 100*time.Millisecond, 0)),
				sdk.ErrWorkFailed)
			for _, r := range ranks {
				check.Refused("a wait for the work", r.SyncStream(t.Ctx, r.stream), sdk.ErrWorkFailed)
			}
			idle[1].ExpectBlocked(idle[1].stream, "only another device's groups were closed")
			check.OK(idle[1].ask(sdk.OpCheckGroup))
			idle[0].waitAlone(c, 1)
			check.Refused("a wait for later work", idle[0].SyncStream(t.Ctx, idle[0].stream), sdk.ErrWorkFailed)
		}).With(feature.SeveralDevices),
	rule("timeout-start", harness.Core, "The timeout of an operation or a replay counts from when it starts to run.", func(t *harness.Trial) {
		withLongerTimeouts(t, "after a stream was held for longer than the timeout", func(t *harness.Trial, timeout time.Duration) {
			g := join(t, withTimeout(timeout))
			g.run(g.everyKind(t, 64)...)
			calls, captured := g.everyKind(t, 64), g.gathering(elementOf(64), 64, 1, false)
			g.each(func(r *rank) {
				replay := func() { r.queueAll(captured) }
				if r.Has(sdk.CapCapture) {
					graph := r.Capture(r.stream, replay)
					replay = func() { check.OK(r.LaunchGraph(r.stream, graph)) }
				}
				open := r.Gate(r.stream)
				r.queueAll(calls...)
				replay()
				t.Pause(timeout + timeout/2)
				open()
				r.expectAll(calls...)
				r.expectAll(captured)
				check.OK(r.ask(sdk.OpCheckGroup))
			})
		})
	}),
}

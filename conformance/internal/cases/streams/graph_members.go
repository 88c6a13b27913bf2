package streams

import (
	"errors"
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// The checks here are about which streams are members of a capture.

// checkEarlierRecords has work and a record from before a capture finish during that capture. A stream that waits for such a
// record does not join.
func checkEarlierRecords(t *harness.Trial) {
	s, fork, side := t.Stream(), t.Stream(), t.Stream()
	captured, replayed, copied := t.Zeroed(s), t.Zeroed(s), t.Zeroed(s)
	older := t.Capture(s, func() { t.Set(s, replayed, 6) })
	for _, old := range []sdk.Stream{s, fork} {
		t.Store(s, replayed, make([]byte, small))
		before, open := t.HeldFill(old, 5)
		check.OK(t.LaunchGraph(old, older))
		e := t.Recorded(old)
		if t.Info.Accelerator { // AMD's runtime needs a pending record moved to another stream, which may have no queue of its own.
			open()
			t.Sync(old)
		}
		t.Capture(s, func() {
			t.Follow(fork, s)
			check.OK(errors.Join(t.WaitEvent(side, e), t.Copy(side, copied, before)))
			harness.WhileBrieflyHeld(open, func() { check.OK(t.SyncEvent(t.Ctx, e)) })
			t.Expect(side, "a copy that waited for the record", copied, sample.Repeat(small, 5))
			t.Expect(side, "what an earlier launch of a graph wrote", replayed, sample.Repeat(small, 6))
			t.Set(fork, captured, 4)
			t.Follow(s, fork)
		})
		t.Store(side, copied, make([]byte, small))
	}
}

// crowd is more streams than a mask of 64 bits has room for.
const crowd = 70

// leastForks is how many streams the contract lets join any capture.
const leastForks = 16

// checkRoomOfEach makes as many captures of the streams as can each have leastForks, all in progress at once.
func checkRoomOfEach(t *harness.Trial, side sdk.Stream, streams []sdk.Stream) {
	if len(streams) <= leastForks {
		return
	}
	s, forks, c, e := streams[0], streams[1:1+leastForks], newTally(t, side, leastForks), t.Event()
	t.RunAsGraph(s, func() {
		for i, fork := range forks {
			t.FollowThrough(fork, s, e)
			c.mark(fork, i)
		}
		checkRoomOfEach(t, side, streams[1+leastForks:])
		for _, fork := range forks {
			t.FollowThrough(s, fork, e)
		}
	})
	c.shows(s, "after the graph of one of several captures with many forks", leastForks)
}

// checkCrowdedCaptures has a crowd of streams each in a capture of its own, and then all in one.
func checkCrowdedCaptures(t *harness.Trial) {
	s, streams := t.Stream(), t.Streams(crowd)
	c, graphs := newTally(t, s, crowd), make([]sdk.Graph, crowd)
	var nest func(i int)
	nest = func(i int) {
		if i < crowd {
			graphs[i] = t.Capture(streams[i], func() { nest(i + 1); c.mark(streams[i], i) })
		}
	}
	nest(0)
	for i, g := range graphs {
		check.OK(t.LaunchGraph(s, g))
		c.shows(s, "after the graph of one of many captures", i+1)
	}
	checkRoomOfEach(t, s, streams)
	if t.IsIsolated() { // A refusal would come only at a later call.
		streams = streams[:leastForks]
	}
	c, e := newTally(t, s, crowd), t.Event()
	forkAll := func() {
		for i, fork := range streams {
			check.OK(t.RecordEvent(e, s))
			// A backend may have a limit, if it says so and the capture goes on.
			err := t.WaitEvent(fork, e)
			if errors.Is(err, sdk.ErrCapture) && i >= leastForks {
				streams = streams[:i]
				return
			}
			check.OK(err)
			c.mark(fork, i)
			t.FollowThrough(s, fork, e)
		}
	}
	t.RunAsGraph(s, forkAll)
	c.shows(s, "after a graph with many forks", len(streams))
	c = newTally(t, s, harness.Many)
	t.RunAsGraph(s, func() { // A stream takes no more room for joining again.
		for i := range harness.Many {
			t.FollowThrough(streams[i%2], s, e)
			c.mark(streams[i%2], i)
			t.FollowThrough(s, streams[i%2], e)
		}
	})
	c.shows(s, "after a graph with many waits", harness.Many)
	for _, unjoined := range []int{1, 255, 256} {
		err := t.TryAsGraph(s, func() error {
			forkAll()
			for range unjoined {
				c.mark(streams[len(streams)-1], 0)
			}
			return nil
		})
		check.Refused(fmt.Sprintf("a capture whose last fork has %d operations after its join", unjoined), err, sdk.ErrCapture)
	}
}

package streams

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

// stamp is an event with timing. Its stream reached its latest record between the host's times earliest and latest, which
// are zero if it has no record.
type stamp struct {
	event            sdk.Event
	earliest, latest time.Time
}

// checkSuperseded has a pending record complete after a later record of its event, or after its event has been replaced.
// The time must stay that of the latest record.
func checkSuperseded(t *harness.Trial) {
	held, free := t.Stream(), t.Stream()
	open := t.Gate(held)
	again, doomed := t.Timed(held), check.Get(t.NewEvent(sdk.EventOptions{Timing: true}))
	check.OK(errors.Join(t.RecordEvent(doomed, held), t.DestroyEvent(doomed), t.RecordEvent(again, free)))
	starts, end := []sdk.Event{again, t.Timed(free)}, t.Timed(free)
	t.Sync(free)
	times := func() []time.Duration {
		return sample.List(len(starts), func(i int) time.Duration { return check.Get(t.Elapsed(starts[i], end)) })
	}
	before := times()
	time.Sleep(check.Patience / 10)
	open()
	t.Sync(held)
	check.That(slices.Equal(times(), before), "the times were %v, and are %v once older records are complete", before, times())
}

// checkStampsAfterFailure times a gap on a stream that is marked. The backend may give the failure in place of the time.
func checkStampsAfterFailure(t *harness.Trial) {
	s, fail := t.Stream(), t.Failing()
	outer, start := time.Now(), t.Timed(s)
	t.Sync(s)
	inner, open := time.Now(), t.Gate(s)
	fail(s)
	end := t.Timed(s)
	time.Sleep(check.Patience)
	least := time.Since(inner)
	open()
	check.Refused("a wait for failed work", t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)
	elapsed, err := t.Elapsed(start, end)
	if !errors.Is(err, sdk.ErrWorkFailed) {
		between("the time", check.Get(elapsed, err), least, time.Since(outer))
	}
}

// checkStamps records a few events again and again, and after each round checks the time between every two of them. A
// backend may share a reading of its clock between records that have no work between them, or keep a time that it has
// worked out for longer than the records last.
func checkStamps(t *harness.Trial) {
	const pause = time.Millisecond
	if !t.Info.Accelerator { // A GPU may have one place for an event's time, which each record writes when it is reached.
		t.Apart("with records that were superseded", checkSuperseded)
	}
	if t.HasFeature(feature.FailingWork) {
		t.Apart("with a record after failed work", checkStampsAfterFailure)
	}
	timed, chosen := sdk.EventOptions{Timing: true}, t.Variant
	streams := sample.List(2, func(int) sdk.Stream { t.Vary(chosen); return t.Stream() })
	blockers, r := queuedBlockersOf(t), t.Memory(4)
	stamps := sample.List(3, func(int) *stamp {
		at := &stamp{event: check.Get(t.NewEvent(timed))}
		t.AtEnd(harness.Release, func() { check.OK(t.DestroyEvent(at.event)) })
		return at
	})
	finish := func(at *stamp, open func()) {
		time.Sleep(pause)
		at.earliest = time.Now()
		open()
		check.OK(t.SyncEvent(t.Ctx, at.event))
		at.latest = time.Now()
	}
	for round := range t.Rounds(4, 6*len(blockers)) {
		t.Rand.Shuffle(len(stamps), func(i, j int) { stamps[i], stamps[j] = stamps[j], stamps[i] })
		s, other, a, b := streams[round/2%2], streams[1-round/2%2], stamps[0], stamps[1]
		record := func() { check.OK(t.RecordEvent(a.event, s)) }
		what := "after two records of one event on an idle stream"
		switch {
		case round%2 == 0:
			stop := blockers[round/2%len(blockers)]
			what = "after two records behind a gate, with only " + stop.name + " between them"
			first := t.Gate(s)
			record()
			second := stop.block(t, s, other)
			check.OK(t.RecordEvent(b.event, s))
			finish(a, first)
			finish(b, second)
		case round%6 == 1:
			what = "after an event was replaced"
			check.OK(t.DestroyEvent(a.event))
			a.event = check.Get(t.NewEvent(timed))
			finish(a, record)
		case round%6 == 3 && t.Has(sdk.CapCapture):
			what = "after a graph whose capture used one of the events"
			g := t.Capture(s, func() { t.Set(s, r, 1); record() })
			finish(a, record)
			time.Sleep(pause)
			check.OK(t.LaunchGraph(s, g))
			t.Sync(s)
		default:
			finish(a, record)
			finish(a, record)
		}
		for _, start := range stamps {
			for _, end := range stamps {
				if !start.latest.IsZero() && start.latest.Before(end.earliest) {
					between(fmt.Sprintf("in round %d, %s, the time", round, what), check.Get(t.Elapsed(start.event, end.event)),
						end.earliest.Sub(start.latest), end.latest.Sub(start.earliest))
				}
			}
		}
	}
}

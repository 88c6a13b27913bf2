package streams

import (
	"context"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// between checks a time that the device measured against bounds from the host's clock. The bounds are taken on both
// sides of the calls, so they hold however busy the machine is. They are widened by a fifth, and by the resolution of a
// device's clock.
func between(what string, elapsed, least, most time.Duration) {
	const resolution = 20 * time.Microsecond
	check.That(elapsed >= least*8/10-resolution && elapsed <= most*12/10+resolution,
		"%s is %v, and the host's clock says %v to %v", what, elapsed, least, most)
}

// timeGap records start on the first stream and end on the second, with a gate before end that stays closed while pause
// runs. It returns the least and the most time that can lie between the two events.
func timeGap(t *harness.Trial, first, second sdk.Stream, start, end sdk.Event, pause func()) (least, most time.Duration) {
	outer := time.Now()
	check.OK(t.RecordEvent(start, first))
	check.OK(t.SyncEvent(t.Ctx, start))
	inner, open := time.Now(), t.Gate(second)
	check.OK(t.RecordEvent(end, second))
	pause()
	least = time.Since(inner)
	open()
	t.Sync(second)
	return least, time.Since(outer)
}

// Timing checks the time between events, and that long waits do not give up.
var Timing = []harness.Case{
	harness.Rule("backend.timing.latest-records", sdk.CapTiming,
		"The time between events is that of their latest records, on any streams, down to a fraction of a millisecond.", func(t *harness.Trial) {
			s, other := t.Stream(), t.Stream()
			start, end := t.Timed(s), t.Timed(s)
			for i, gap := range []time.Duration{
				3 * check.Patience, 300 * time.Microsecond, check.Patience, 500 * time.Microsecond, 1400 * time.Microsecond, 200 * time.Microsecond,
			} {
				least, most := timeGap(t, s, []sdk.Stream{s, s, other}[i%3], start, end, func() {
					for began := time.Now(); time.Since(began) < gap; { // A sleep is too coarse.
					}
				})
				elapsed := check.Get(t.Elapsed(start, end))
				between("the time", elapsed, least, most)
				check.That(check.Get(t.Elapsed(start, end)) == elapsed, "the time changed from one call to the next")
				// The other way round it is negative, or nothing, or refused.
				if reversed, err := t.Elapsed(end, start); err == nil && reversed != 0 {
					between("the time from the end to the start, negated,", -reversed, least, most)
				}
				between("the time from an event to itself", check.Get(t.Elapsed(end, end)), 0, 0)
			}
		}),
	harness.Rule("backend.timing.one-record", sdk.CapTiming,
		"Recording either event again changes the time between them, and their stream need not exist any more.", func(t *harness.Trial) {
			s := t.Stream()
			outer := time.Now()
			start, end := t.Timed(s), t.Timed(s)
			t.Sync(s)
			inner := time.Now()
			check.Get(t.Elapsed(start, end))
			time.Sleep(check.Patience)
			least, middle := time.Since(inner), time.Now()
			t.Apart("on a stream that is then destroyed", func(t *harness.Trial) { check.OK(t.RecordEvent(end, t.Stream())) })
			between("the time after the end was recorded again", check.Get(t.Elapsed(start, end)), least, time.Since(outer))
			later := t.Timed(s)
			t.Sync(s)
			check.Get(t.Elapsed(start, later))
			open := t.Gate(s)
			check.OK(t.RecordEvent(start, s))
			check.OK(t.RecordEvent(later, s))
			open()
			t.Sync(s)
			between("the time after both were", check.Get(t.Elapsed(start, later)), 0, time.Since(middle))
		}),
	harness.Rule("backend.timing.device-time", sdk.CapTiming,
		"An event's time is when its stream reached it, not when it was recorded or looked at.", func(t *harness.Trial) {
			s := t.Stream()
			open := t.Gate(s)
			start, end := t.Timed(s), t.Timed(s)
			t.ExpectBlocked(s, "it is held")
			released := time.Now()
			open()
			t.Sync(s)
			most := time.Since(released)
			check.OK(t.SyncEvent(t.Ctx, start))
			time.Sleep(2 * check.Patience)
			check.OK(t.SyncEvent(t.Ctx, end))
			between("the time between two events behind one gate", check.Get(t.Elapsed(start, end)), 0, most)
		}),
	harness.Rule("backend.timing.gaps", sdk.CapTiming,
		"The time between two events counts whatever held the stream between them, and nothing from before.", func(t *harness.Trial) {
			s, other, r := t.Stream(), t.Stream(), t.Memory(small)
			for _, b := range blockersOf(t) {
				t.ExpectFillWorks(s, "the buffer", r, 1)
				time.Sleep(2 * check.Patience)
				outer, start := time.Now(), t.Timed(s)
				t.Sync(s)
				inner, open := time.Now(), b.block(t, s, other)
				end := t.Timed(s)
				time.Sleep(check.Patience)
				least := time.Since(inner)
				open()
				t.Sync(s)
				most := time.Since(outer)
				t.Set(s, r, 2)
				time.Sleep(check.Patience)
				t.Sync(s)
				between("the time across "+b.name, check.Get(t.Elapsed(start, end)), least, most)
			}
		}),
	harness.Rule("backend.timing.every-record", sdk.CapTiming,
		"Each record has a time of its own, whatever came before it and whatever its event was used for.", checkStamps),
	harness.Rule("backend.timing.either-pending", sdk.CapTiming,
		"The time is not ready while the latest record of either event is pending.", func(t *harness.Trial) {
			held, free := t.Stream(), t.Stream()
			a, b := t.Timed(free), t.Timed(free)
			t.Sync(free)
			check.Get(t.Elapsed(a, b))
			t.Gate(held)
			check.OK(t.RecordEvent(a, held))
			check.Refused("the time from a pending event", check.ErrOf(t.Elapsed(a, b)), sdk.ErrNotReady)
			check.Refused("the time to one that was recorded again", check.ErrOf(t.Elapsed(b, a)), sdk.ErrNotReady)
			check.Refused("the time from a pending event to itself", check.ErrOf(t.Elapsed(a, a)), sdk.ErrNotReady)
		}),
	harness.Rule("backend.timing.long", harness.Core,
		"No gate or wait gives up after a while, an idle stream forgets nothing, and seconds are measured whole.", func(t *harness.Trial) {
			s, behind, r := t.Stream(), t.Stream(), t.Memory(small)
			opts, idle := sdk.EventOptions{Timing: t.Has(sdk.CapTiming)}, t.NewKit()
			jobs := t.Jobs(idle.Main, small)
			idle.Round(0)
			start, end, expectUnchanged := t.EventWith(opts), t.EventWith(opts), leaveIdle(t)
			least, most := timeGap(t, s, s, start, end, func() {
				check.OK(t.WaitEvent(behind, end))
				var waiters []*harness.Background
				for name, wait := range t.Waits(s, end, r) {
					for _, ctx := range []context.Context{t.Ctx, context.WithoutCancel(t.Ctx)} {
						waiters = append(waiters, t.InBackground(func() { check.During(name, func() { check.OK(wait(ctx)) }) }))
					}
				}
				t.Pause(4350 * time.Millisecond) // That many nanoseconds overflow 32 bits.
				for _, w := range waiters {
					check.That(!w.Returned(), "a wait returned although its stream is held")
				}
				check.That(!check.Get(t.QueryStream(s)) && !check.Get(t.QueryStream(behind)), "a stream finished although its gate is closed")
			})
			check.During("after seconds with no work", func() {
				for _, j := range jobs {
					j.Queue(idle.Main)
					t.Expect(idle.Main, "the result of "+j.Name, j.Dst, j.Want)
				}
				idle.Round(1)
				expectUnchanged()
			})
			if opts.Timing {
				between("the time", check.Get(t.Elapsed(start, end)), least, most)
			}
		}).With(feature.FullDepth),
}

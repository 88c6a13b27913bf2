package streams

import (
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
)

// A backend may tell records or operations apart by a count that wraps round. That shows only where two of them are exactly
// as far apart as the count's range, so the checks here try each distance near it.

// slack is how far from a power of two the distances go, since a backend's count may also include gates and records.
const slack = 4

// checkWrappedRecords has streams wait for a record of an event, and again for one that is about so many records later.
func checkWrappedRecords(t *harness.Trial, distance int) {
	producer, consumers, e := t.Stream(), t.Streams(2*slack), t.Event()
	for n := range distance + slack - 1 {
		check.OK(t.RecordEvent(e, producer))
		if n < len(consumers) {
			check.OK(t.WaitEvent(consumers[n], e))
			t.Sync(consumers[n])
		} else if n%100 == 0 {
			t.Sync(producer)
		}
	}
	t.Gate(producer)
	check.OK(t.RecordEvent(e, producer))
	for _, s := range consumers {
		check.OK(t.WaitEvent(s, e))
	}
	t.ExpectPending(e, "its latest record is behind a gate")
	for n, s := range consumers {
		check.That(!check.Get(t.QueryStream(s)), "a stream does not wait for a record that comes %d after the last that it waited for",
			distance+slack-1-n)
	}
}

// checkWrappedWork queues about so many operations on a held stream, and then as many records of one event. Neither may look
// finished at any count near that.
func checkWrappedWork(t *harness.Trial, distance int) {
	r, e := t.Memory(4), t.Event()
	for _, isRecord := range []bool{false, true} {
		s := t.Stream()
		t.Set(s, r, 0)
		check.OK(t.RecordEvent(e, s))
		check.OK(t.SyncEvent(t.Ctx, e))
		t.Sync(s)
		open := t.Gate(s)
		queueMany(t, "an operation", distance+slack, func(i int) {
			if isRecord {
				check.OK(t.RecordEvent(e, s))
			} else {
				t.Set(s, r, byte(i))
			}
			if i >= distance-slack {
				check.That(!check.Get(t.QueryStream(s)), "a held stream with %d operations is reported as idle", i+1)
				check.That(!isRecord || !check.Get(t.QueryEvent(e)), "an event with %d records behind a gate is reported as complete", i+1)
			}
		})
		open()
		t.Sync(s)
	}
}

// checkWraps tries the ranges of 8, 10 and 16 bits.
func checkWraps(t *harness.Trial) {
	distances := []int{1 << 8, 1 << 10, 1 << 16}
	for i := range t.Rounds(1, len(distances)) {
		t.Apart("after many records", func(t *harness.Trial) { checkWrappedRecords(t, distances[i]) })
		t.Apart("behind a gate", func(t *harness.Trial) { checkWrappedWork(t, distances[i]) })
	}
}

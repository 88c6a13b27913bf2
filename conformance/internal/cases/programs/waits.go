package programs

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// A wait program has one stream, the consumer, wait up to three times for three records, each of which lies behind a gate
// of its own. A backend may leave out a wait that it takes another to cover, and that must be right in each order.

const (
	waitRecords   = 3
	waitSequences = 3 * 4 * 4
)

// waitProgram describes one wait program.
type waitProgram struct {
	// waits has the numbers of the records that the consumer waits for, in the order of the waits.
	waits []int
	// apart is the number of the record that has the second producer to itself, or -1.
	apart int
	// last is the record, among waits, whose gate opens last.
	last int
	// isHeld is set if the consumer is behind a gate while it is given the waits.
	isHeld bool
	// isReused is set if the consumer waits through one event of each device, right after each record of that event.
	isReused bool
}

// waitSequence returns the sequence of waits with the number n.
func waitSequence(n int) []int {
	return slices.DeleteFunc([]int{n % 3, n / 3 % 4, n / 12 % 4}, func(record int) bool { return record == waitRecords })
}

// producerOf returns the index of the stream that makes a record.
func (p waitProgram) producerOf(record int) int { return map[bool]int{true: 1}[record == p.apart] }

// deviceStream is a stream, with the device that it belongs to.
type deviceStream struct {
	device *harness.Trial
	handle sdk.Stream
}

// waitStage has the streams on which wait programs run.
type waitStage struct {
	consumer  deviceStream
	producers [2]deviceStream
	// scratch is memory of the consumer's device, and observer is another stream there.
	scratch  sdk.Region
	observer sdk.Stream
	// fail, unless it is nil, queues failed work before the first record in place of a gate. The mark is cleared before the
	// next record, which therefore does not stand for the first.
	fail func(sdk.Stream)
}

// newWaitStage makes the consumer and the two producers on the given devices.
func newWaitStage(consumer, first, second *harness.Trial, fail func(sdk.Stream)) *waitStage {
	return &waitStage{
		producers: [2]deviceStream{{first, first.Stream()}, {second, second.Stream()}}, consumer: deviceStream{consumer, consumer.Stream()},
		scratch: consumer.Memory(4), observer: consumer.Stream(), fail: fail,
	}
}

// run runs p. expectHeld checks that the consumer has not finished.
func (w *waitStage) run(t *harness.Trial, p waitProgram, expectHeld func()) {
	what := fmt.Sprintf("with waits on %s for the records %v of %s, of which number %d is on another stream of %s and number %d ends last; "+
		"held before: %t; through one event: %t",
		w.consumer.device.Name(), p.waits, w.producers[0].device.Name(), p.apart, w.producers[1].device.Name(), p.last, p.isHeld, p.isReused)
	t.Apart(what, func(t *harness.Trial) {
		on := func(s deviceStream) *harness.Trial {
			if s.device.Ordinal == t.Ordinal {
				return t
			}
			return t.On(s.device.Ordinal)
		}
		var gates [waitRecords]func()
		var events [waitRecords]sdk.Event
		c, consumer, open, reused := on(w.consumer), w.consumer.handle, func() {}, map[int]sdk.Event{}
		deviceOf := func(record int) *harness.Trial { return on(w.producers[p.producerOf(record)]) }
		if p.isHeld {
			open = c.Gate(consumer)
			c.Set(consumer, w.scratch, 1)
		}
		for record := range events {
			d, s := deviceOf(record), w.producers[p.producerOf(record)].handle
			isFailed := w.fail != nil && record == 0
			if isFailed {
				gates[record] = func() {}
				w.fail(s)
			} else {
				gates[record] = d.Gate(s)
			}
			events[record] = d.Recorded(s)
			if p.isReused && slices.Contains(p.waits, record) {
				if reused[d.Ordinal] == 0 {
					reused[d.Ordinal] = d.Event()
				}
				check.OK(d.RecordEvent(reused[d.Ordinal], s))
				waitFor(c, consumer, d, reused[d.Ordinal])
			}
			if isFailed {
				check.Refused("a wait for failed work", d.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)
			}
		}
		for _, record := range p.waits {
			if !p.isReused {
				waitFor(c, consumer, deviceOf(record), events[record])
			}
		}
		open()
		for record := range slices.Max(p.waits) + 1 {
			if record < p.last || p.producerOf(record) != p.producerOf(p.last) {
				gates[record]()
				_ = deviceOf(record).SyncEvent(t.Ctx, events[record]) // It may have failed on purpose.
			}
		}
		if w.fail == nil || p.last > 0 {
			expectHeld()
		}
		gates[p.last]()
		err := c.SyncStream(t.Ctx, consumer)
		check.That(errors.Is(err, sdk.ErrWorkFailed) == (w.fail != nil && slices.Contains(p.waits, 0)), "the wait for the stream gave %v", err)
		check.That(err == nil || errors.Is(err, sdk.ErrWorkFailed), "the wait for the stream gave %v", err)
	})
}

// waitFor has the stream s of the device d wait for an event of owner, which may be another device.
func waitFor(d *harness.Trial, s sdk.Stream, owner *harness.Trial, e sdk.Event) {
	if owner.Ordinal == d.Ordinal {
		check.OK(d.WaitEvent(s, e))
	} else {
		check.OK(d.WaitPeerEvent(s, owner.Ordinal, e))
	}
}

// runEachLast runs up to most programs, in which the last record to complete is on either producer. Only that shows a wait
// that was left out because of a later record of the other producer.
func (w *waitStage) runEachLast(t *harness.Trial, most int) {
	var all []waitProgram
	for n := range waitSequences * waitRecords {
		p := waitProgram{waits: waitSequence(n), apart: n / waitSequences}
		if len(p.waits) == 1 || n/3%4 == waitRecords { // One wait has nothing to be covered by, and the other sequences come twice.
			continue
		}
		for producer := range w.producers {
			own := slices.DeleteFunc(slices.Clone(p.waits), func(record int) bool { return p.producerOf(record) != producer })
			if len(own) > 0 {
				p.last = slices.Max(own)
				all = append(all, p)
			}
		}
	}
	order, c := t.Rand.Perm(len(all)), w.consumer.device
	for i := range t.Rounds(6, min(most, len(all))) {
		p := all[order[i]]
		p.isHeld, p.isReused = t.Rand.IntN(2) == 0, t.Rand.IntN(3) == 0
		w.run(t, p, func() {
			c.Set(w.observer, w.scratch, 2) // This gives the consumer time to finish wrongly, at less cost than a timer.
			c.Sync(w.observer)
			check.That(!check.Get(c.QueryStream(w.consumer.handle)), "the stream is idle while the last of those records is held")
		})
	}
}

// RunWaits tries every sequence of waits on one device. fail may be nil, and is as in waitStage.
func RunWaits(t *harness.Trial, fail func(sdk.Stream)) {
	const states = 12
	w, order := newWaitStage(t, t, t, fail), t.Rand.Perm(waitSequences*states)
	for i := range t.Rounds(6, len(order)) {
		n, state := order[i], order[i]/waitSequences
		p := waitProgram{waits: waitSequence(n), apart: state/4 - 1, isHeld: state%2 == 1, isReused: state/2%2 == 1}
		p.last = slices.Max(p.waits)
		w.run(t, p, func() {
			ctx, cancel := context.WithTimeout(t.Ctx, check.Patience/20)
			defer cancel()
			check.Refused("a wait while the last of those records is held", t.SyncStream(ctx, w.consumer.handle), context.DeadlineExceeded)
		})
	}
	if fail == nil {
		w.runEachLast(t, harness.Many)
	}
}

// runPeerWaits tries sequences of waits for two streams of one peer, for a peer and the consumer's own device, and for two peers.
func runPeerWaits(t *harness.Trial) {
	peers := t.Peers()
	layouts := [][2]int{{1, 1}, {0, 1}, {1, 0}, {1, 2}}
	for i, layout := range layouts {
		if layout[1] < len(peers) {
			t.Apart("across devices", func(t *harness.Trial) {
				w := newWaitStage(t, t.On(peers[layout[0]].Ordinal), t.On(peers[layout[1]].Ordinal), nil)
				w.runEachLast(t, map[bool]int{true: harness.Many, false: 60}[i == 0])
			})
		}
	}
}

// RunFailedPeerWaits has a peer's stream wait for records of t's device, the first of which comes after failed work.
func RunFailedPeerWaits(t *harness.Trial, fail func(sdk.Stream)) {
	newWaitStage(t.Peer(), t, t, fail).runEachLast(t, 60)
}

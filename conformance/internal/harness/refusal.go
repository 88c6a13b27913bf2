package harness

import (
	"cmp"
	"errors"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/sdk"
)

// Refusal returns the error of a queued call on s, which returned err. A plugin process can report that only at the
// stream's next wait, so Refusal waits.
func (t *Trial) Refusal(s sdk.Stream, err error) error { return cmp.Or(err, t.SyncStream(t.Ctx, s)) }

// onlyRefusal is [Trial.Refusal], and checks that a call which was refused at once has not marked its stream too.
func (t *Trial) onlyRefusal(s sdk.Stream, what string, err error) error {
	later := t.SyncStream(t.Ctx, s)
	check.That(err == nil || later == nil, "%s gave %v, and the next wait gave %v too", what, err, later)
	return cmp.Or(err, later)
}

// ExpectMalformed checks that a queued call on s, which returned err, is refused as invalid or out of range.
func (t *Trial) ExpectMalformed(s sdk.Stream, what string, err error) {
	err = t.onlyRefusal(s, what, err)
	check.That(errors.Is(err, sdk.ErrInvalidArgument) || errors.Is(err, sdk.ErrOutOfRange), "%s gave %v", what, err)
}

// ExpectRefused is [Trial.ExpectMalformed] for a call that must give that very code, unless the code is zero.
func (t *Trial) ExpectRefused(s sdk.Stream, what string, err error, code sdk.Code) {
	if code == 0 {
		t.ExpectMalformed(s, what, err)
	} else {
		check.Refused(what, t.onlyRefusal(s, what, err), code)
	}
}

// ExpectHarmless checks that bad, which is a call on the idle stream s, is refused whatever the stream is doing. The refusal
// must leave the stream's work, its capture and its mark as they were.
func (t *Trial) ExpectHarmless(s sdk.Stream, what string, bad func() error) {
	t.Apart("around "+what, func(t *Trial) {
		r := t.MemoryWith(s, make([]byte, 2))
		var refusal error
		between := func(value uint32) error {
			check.OK(t.Fill(s, r.Slice(0, 1), value, 1))
			refusal = bad()
			return t.Fill(s, r.Slice(1, 1), value, 1)
		}
		WhileHeld(t.Gate(s), func() { check.OK(between(1)) })
		check.That(t.onlyRefusal(s, "behind a gate, it", refusal) != nil, "behind a gate, it was accepted")
		t.Expect(s, "what the fills before and after it wrote", r, []byte{1, 1})
		if refusal != nil && t.HasFeature(feature.FailingWork) {
			t.Failing()(s)
			check.Refused("a wait for failed work", t.SyncEvent(t.Ctx, t.Recorded(s)), sdk.ErrWorkFailed)
			check.That(bad() != nil, "on a marked stream, it was accepted")
			check.Refused("a wait for work that had failed before it", t.SyncStream(t.Ctx, s), sdk.ErrWorkFailed)
		}
		if !t.Has(sdk.CapCapture) {
			return
		}
		err := t.TryAsGraph(s, func() error { return between(2) })
		check.That(refusal != nil || err != nil, "in a capture, it was accepted")
		if refusal != nil && (err == nil || !t.Info.Accelerator) { // A GPU's driver may end the capture in which it refuses a call.
			check.That(err == nil, "the capture in which it was refused gave %v", err)
			t.Expect(s, "what the graph's fills before and after it wrote", r, []byte{2, 2})
		}
	})
}

package harness

import (
	"context"
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/sdk"
)

// ExpectBlocked checks that the work queued on s cannot finish.
func (t *Trial) ExpectBlocked(s sdk.Stream, why string) {
	check.Blocks(t.Ctx, func(ctx context.Context) error { return t.SyncStream(ctx, s) }, "the stream finished although "+why)
}

// ExpectPending checks that e cannot complete.
func (t *Trial) ExpectPending(e sdk.Event, why string) {
	check.Blocks(t.Ctx, func(ctx context.Context) error { return t.SyncEvent(ctx, e) }, "a wait for the event returned although "+why)
}

// A way is one means of waiting for the work on a stream. Most ways need e, which they record.
type way struct {
	Name string
	Wait func(ctx context.Context, t *Trial, s sdk.Stream, e sdk.Event) error
}

var Ways = []way{
	{"a wait for the stream", func(ctx context.Context, t *Trial, s sdk.Stream, _ sdk.Event) error { return t.SyncStream(ctx, s) }},
	{"queries of the stream", func(ctx context.Context, t *Trial, s sdk.Stream, _ sdk.Event) error {
		return check.Poll(ctx, func() (bool, error) { return t.QueryStream(s) })
	}},
	{"a wait for an event", func(ctx context.Context, t *Trial, s sdk.Stream, e sdk.Event) error {
		check.OK(t.RecordEvent(e, s))
		return t.SyncEvent(ctx, e)
	}},
	{"queries of an event", func(ctx context.Context, t *Trial, s sdk.Stream, e sdk.Event) error {
		check.OK(t.RecordEvent(e, s))
		return check.Poll(ctx, func() (bool, error) { return t.QueryEvent(e) })
	}},
}

// ExpectUnfinished checks that every way of waiting sees that s has work left.
func (t *Trial) ExpectUnfinished(s sdk.Stream, e sdk.Event, why string) {
	for _, w := range Ways {
		ctx, cancel := context.WithTimeout(t.Ctx, check.Patience/4)
		check.Refused(fmt.Sprintf("%s, although %s,", w.Name, why), w.Wait(ctx, t, s, e), context.DeadlineExceeded)
		cancel()
	}
}

// Waits returns the calls that block until s has passed e, by name. r has at least small bytes.
func (t *Trial) Waits(s sdk.Stream, e sdk.Event, r sdk.Region) map[string]func(context.Context) error {
	return map[string]func(context.Context) error{
		"a wait for a stream": func(ctx context.Context) error { return t.SyncStream(ctx, s) },
		"a wait for an event": func(ctx context.Context) error { return t.SyncEvent(ctx, e) },
		"a short read":        func(ctx context.Context) error { return t.Read(ctx, s, make([]byte, 4), r.Slice(0, 4)) },
		"a read":              func(ctx context.Context) error { return t.Read(ctx, s, make([]byte, r.Size), r) },
	}
}

// Issued returns a function that returns once the backend has been given every earlier call. A
// plugin process is posted most calls, so one that blocks there shows only in a later answer.
func (t *Trial) Issued() func() {
	idle := t.Event()
	return func() { check.That(check.Get(t.QueryEvent(idle)), "an event that was never recorded is pending") }
}

// WhileHeld runs a call that may wait for a gate. The gate opens once the call
// has had time to overtake it.
func WhileHeld(open, call func()) {
	returned := make(chan struct{})
	check.Together(2, func(i int) {
		if i == 0 {
			defer close(returned)
			call()
			return
		}
		check.Within(5*check.Patience, func() { <-returned })
		open()
	})
}

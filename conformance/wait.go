package conformance

import (
	"context"
	"fmt"

	"github.com/backplane/backplane/sdk"
)

// blocked checks that the work queued on s cannot finish.
func (t *trial) blocked(s sdk.Stream, why string) {
	err := briefly(t.ctx, func(ctx context.Context) error { return t.SyncStream(ctx, s) })
	expect(err != nil, "the stream finished although %s", why)
	refused("a wait that ran out of time", err, context.DeadlineExceeded)
}

// pending checks that e cannot complete.
func (t *trial) pending(e sdk.Event, why string) {
	err := briefly(t.ctx, func(ctx context.Context) error { return t.SyncEvent(ctx, e) })
	expect(err != nil, "a wait for the event returned although %s", why)
	refused("a wait that ran out of time", err, context.DeadlineExceeded)
}

// A way is one means of waiting for the work on a stream. Most ways need e, which they record.
type way struct {
	name string
	wait func(ctx context.Context, t *trial, s sdk.Stream, e sdk.Event) error
}

var ways = []way{
	{"a wait for the stream", func(ctx context.Context, t *trial, s sdk.Stream, _ sdk.Event) error { return t.SyncStream(ctx, s) }},
	{"queries of the stream", func(ctx context.Context, t *trial, s sdk.Stream, _ sdk.Event) error {
		return poll(ctx, func() (bool, error) { return t.QueryStream(s) })
	}},
	{"a wait for an event", func(ctx context.Context, t *trial, s sdk.Stream, e sdk.Event) error {
		ok(t.RecordEvent(e, s))
		return t.SyncEvent(ctx, e)
	}},
	{"queries of an event", func(ctx context.Context, t *trial, s sdk.Stream, e sdk.Event) error {
		ok(t.RecordEvent(e, s))
		return poll(ctx, func() (bool, error) { return t.QueryEvent(e) })
	}},
}

// unfinished checks that every way of waiting sees that s has work left.
func (t *trial) unfinished(s sdk.Stream, e sdk.Event, why string) {
	for _, w := range ways {
		ctx, cancel := context.WithTimeout(t.ctx, patience/4)
		refused(fmt.Sprintf("%s, although %s,", w.name, why), w.wait(ctx, t, s, e), context.DeadlineExceeded)
		cancel()
	}
}

// waits returns the calls that block until s has passed e, by name. r has at least small bytes.
func (t *trial) waits(s sdk.Stream, e sdk.Event, r sdk.Region) map[string]func(context.Context) error {
	return map[string]func(context.Context) error{
		"a wait for a stream": func(ctx context.Context) error { return t.SyncStream(ctx, s) },
		"a wait for an event": func(ctx context.Context) error { return t.SyncEvent(ctx, e) },
		"a short read":        func(ctx context.Context) error { return t.Read(ctx, s, make([]byte, 4), r.Slice(0, 4)) },
		"a read":              func(ctx context.Context) error { return t.Read(ctx, s, make([]byte, r.Size), r) },
	}
}

// issued returns a function that returns once the backend has been given every earlier call. A
// plugin process is posted most calls, so one that blocks there shows only in a later answer.
func (t *trial) issued() func() {
	idle := t.event()
	return func() { expect(get(t.QueryEvent(idle)), "an event that was never recorded is pending") }
}

// whileHeld runs a call that may wait for a gate. The gate opens once the call
// has had time to overtake it.
func whileHeld(open, call func()) {
	returned := make(chan struct{})
	together(2, func(i int) {
		if i == 0 {
			defer close(returned)
			call()
			return
		}
		within(5*patience, func() { <-returned })
		open()
	})
}

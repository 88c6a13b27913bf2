package conformance

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/sdk"
)

var streamCases = []Case{
	rule("backend.stream.idle", core, "A new stream is idle.", func(t *trial) {
		expect(get(t.QueryStream(t.stream())), "a new stream is busy")
	}),
	rule("backend.stream.distinct", core, "Live streams have different handles, and none is zero.", func(t *trial) {
		seen := map[sdk.Stream]bool{0: true}
		for range 40 {
			s := t.stream()
			expect(!seen[s], "the handle %d is zero or was given out twice", s)
			seen[s] = true
		}
	}),
	rule("backend.stream.gate", core, "Work behind a gate does not run until the gate is released.", func(t *trial) {
		s, side := t.stream(), t.stream()
		r := t.zeroed(s)
		open := t.hold(s)
		t.set(s, r, 1)
		t.blocked(s, "it is held")
		t.holds(side, "memory that only held work writes", r, repeat(small, 0))
		open()
		t.holds(s, "the buffer", r, repeat(small, 1))
	}),
	rule("backend.stream.gate-early", core, "Each gate holds on its own, and may be released before its stream reaches it.", func(t *trial) {
		s := t.stream()
		first, second := t.hold(s), t.hold(s)
		second()
		t.blocked(s, "its first gate is closed")
		first()
		t.sync(s)
	}),
	rule("backend.stream.fifo", core, "Work on one stream runs in the order in which it was queued.", func(t *trial) {
		s := t.stream()
		scratch, log := t.alloc(64), t.zeroed(s)
		open := t.hold(s)
		var want []byte
		for i := range int64(32) {
			t.set(s, scratch, byte(i+1))
			ok(t.Copy(s, log.Slice(64*i, 64), scratch))
			want = append(want, repeat(64, byte(i+1))...)
		}
		open()
		t.holds(s, "the record of the order", log.Slice(0, 64*32), want)
	}),
	rule("backend.stream.independent", core, "A held stream does not hold up another.", func(t *trial) {
		held, free := t.stream(), t.stream()
		a, b := t.zeroed(held), t.zeroed(free)
		t.hold(held)
		t.set(held, a, 1)
		t.set(free, b, 2)
		t.holds(free, "the other stream's buffer", b, repeat(small, 2))
	}),
	rule("backend.stream.query", core, "A query says not done while work is queued, and done once a wait has returned.", func(t *trial) {
		s, r := t.stream(), t.alloc(small)
		open := t.hold(s)
		t.set(s, r, 1)
		expect(!get(t.QueryStream(s)), "a held stream is reported as idle")
		open()
		t.sync(s)
		expect(get(t.QueryStream(s)), "a stream is reported as busy after a wait for it")
	}),
	rule("backend.stream.progress", core, "Queued work finishes without anybody waiting for it.", func(t *trial) {
		s := t.stream()
		t.set(s, t.alloc(small), 1)
		eventually(t.ctx, "the end of the work", func() bool { return get(t.QueryStream(s)) })
	}),
	rule("backend.stream.sync", core, "A wait with no deadline returns only when the work has finished.", func(t *trial) {
		s, side := t.stream(), t.stream()
		r := t.zeroed(s)
		open := t.hold(s)
		t.set(s, r, 1)
		whileHeld(open, func() {
			ok(t.SyncStream(context.WithoutCancel(t.ctx), s))
			t.holds(side, "the buffer, after the wait", r, repeat(small, 1))
		})
	}),
	rule("backend.stream.sync-canceled", core, "A wait returns its context's error when that ends, and the stream stays usable.", func(t *trial) {
		s, r := t.stream(), t.alloc(small)
		open := t.hold(s)
		t.set(s, r, 1)
		ctx, cancel := context.WithCancel(t.ctx)
		whileHeld(cancel, func() { refused("a canceled wait", t.SyncStream(ctx, s), context.Canceled) })
		open()
		t.holds(s, "the buffer", r, repeat(small, 1))
	}),
	rule("backend.stream.wait-blocks-nobody", core, "Goroutines that wait for one stream do not hold up calls on another.", func(t *trial) {
		held, free := t.stream(), t.stream()
		r := t.zeroed(free)
		open := t.hold(held)
		together(4, func(i int) {
			if i > 0 {
				t.sync(held)
				return
			}
			defer open()
			t.blocked(held, "it is held")
			t.set(free, r, 2)
			t.holds(free, "the other stream's buffer", r, repeat(small, 2))
		})
	}),
	rule("backend.stream.destroy-busy", core, "Destroying a stream returns at once, and its queued work still runs.", func(t *trial) {
		side, s := t.stream(), get(t.NewStream(sdk.StreamOptions{}))
		r := t.zeroed(side)
		open := t.hold(s)
		t.set(s, r, 1)
		e := t.recorded(s)
		ok(t.DestroyStream(s))
		open()
		ok(t.SyncEvent(t.ctx, e))
		t.holds(side, "the buffer", r, repeat(small, 1))
	}),
	rule("backend.stream.deep", core, "A stream takes thousands of operations with no wait between them, and loses none.", func(t *trial) {
		s := t.stream()
		r := t.zeroed(s)
		for i := range int64(small) {
			t.set(s, r.Slice(i, 1), byte(i%250+1))
		}
		want := make([]byte, small)
		for i := range want {
			want[i] = byte(i%250 + 1)
		}
		t.holds(s, "the buffer", r, want)
	}),
	rule("backend.stream.priorities", sdk.CapPriorities, "The range of priorities includes zero, and streams at both its ends run work.", func(t *trial) {
		lowest, highest, err := t.PriorityRange()
		ok(err)
		expect(lowest <= 0 && highest >= 0, "the range is %d to %d", lowest, highest)
		for _, priority := range []int{lowest, highest} {
			s, r := t.own(get(t.NewStream(sdk.StreamOptions{Priority: priority}))), t.alloc(small)
			t.set(s, r, 3)
			t.holds(s, "the buffer", r, repeat(small, 3))
		}
	}),
	rule("backend.stream.callback-waits", sdk.CapCallbacks, "A callback runs once, after the work queued before it.", func(t *trial) {
		s := t.stream()
		var calls atomic.Int32
		open := t.hold(s)
		ok(t.Callback(s, func() { calls.Add(1) }))
		t.blocked(s, "it is held")
		expect(calls.Load() == 0, "the callback ran while its stream was held")
		open()
		t.sync(s)
		expect(calls.Load() == 1, "the callback had run %d times when the stream was idle", calls.Load())
	}),
	rule("backend.stream.callback-holds", sdk.CapCallbacks, "Later work on a stream waits until a callback has returned.", func(t *trial) {
		s, entered, leave := t.stream(), make(chan struct{}), make(chan struct{})
		t.atEnd(unblock, func() { close(leave) })
		ok(t.Callback(s, sync.OnceFunc(func() { close(entered); <-leave })))
		expect(within(DefaultTimeout, func() { <-entered }), "the callback never ran")
		t.blocked(s, "its callback has not returned")
	}),
	rule("backend.stream.many-callbacks", sdk.CapCallbacks, "More callbacks than a process has callback slots all run, in order.", func(t *trial) {
		s := t.stream()
		var mu sync.Mutex
		var order []int
		for i := range 2100 {
			ok(t.Callback(s, func() { mu.Lock(); order = append(order, i); mu.Unlock() }))
		}
		t.sync(s)
		mu.Lock()
		defer mu.Unlock()
		expect(len(order) == 2100 && slices.IsSorted(order), "%d of 2100 ran; in order: %t", len(order), slices.IsSorted(order))
	}),
}

var quickStreamCases = except(streamCases, "backend.stream.many-callbacks", "backend.stream.deep")

// blockingCallback queues a callback that returns only after leave is called, and waits until it runs.
func (t *trial) blockingCallback(s sdk.Stream) (leave func()) {
	entered, left := make(chan struct{}), make(chan struct{})
	leave = t.atEnd(unblock, func() { close(left) })
	ok(t.Callback(s, sync.OnceFunc(func() { close(entered); <-left })))
	expect(within(t.timeout/2, func() { <-entered }), "the callback never ran")
	return leave
}

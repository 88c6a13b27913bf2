package conformance

import (
	"context"
	"fmt"
	"time"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// standstill is a held stream, and what the calls of [trial.promptCalls] work on.
type standstill struct {
	// behind waits for pending, which is recorded on held.
	held, behind, free sdk.Stream
	pending            sdk.Event
	buffer             sdk.Region
}

// promptCalls returns every call that must not wait. What they need is made now, before any gate closes.
func (t *trial) promptCalls(at *standstill) (calls []call) {
	add := func(needs sdk.Capabilities, name string, fn func()) {
		if t.has(needs) {
			calls = append(calls, call{name, fn})
		}
	}
	newEvent := func() sdk.Event { return get(t.NewEvent(t.eventOptions)) }
	newStream := func() sdk.Stream { return get(t.NewStream(t.streamOptions)) }
	add(core, "allocating", func() { t.alloc(small); t.alloc(8 << 20) })
	add(core, "making and destroying a stream", func() { ok(t.DestroyStream(newStream())) })
	add(core, "making and destroying an event", func() { ok(t.DestroyEvent(newEvent())) })
	add(core, "querying streams", func() { get(t.QueryStream(at.held)); get(t.QueryStream(at.behind)); get(t.QueryStream(at.free)) })
	add(core, "querying a pending event", func() { get(t.QueryEvent(at.pending)) })
	add(core, "recording an event", func() { t.recorded(at.held); t.recorded(at.free) })
	add(core, "recording a pending event again", func() { ok(t.RecordEvent(at.pending, at.held)) })
	add(core, "queuing a wait", func() { ok(t.WaitEvent(at.behind, at.pending)); ok(t.WaitEvent(at.held, t.recorded(at.free))) })
	add(core, "queuing a gate and releasing it", func() { t.hold(at.held)(); t.hold(at.free)() })
	add(core, "destroying an event that a stream waits for", func() {
		e := newEvent()
		ok(t.RecordEvent(e, at.held))
		ok(t.WaitEvent(at.behind, e))
		ok(t.DestroyEvent(e))
	})
	add(core, "destroying a stream that has work", func() {
		s := newStream()
		ok(t.WaitEvent(s, at.pending))
		ok(t.WaitEvent(at.behind, t.recorded(s)))
		ok(t.DestroyStream(s))
	})
	for _, size := range []int64{3, small, 5 << 20} {
		for _, j := range t.jobs(at.free, size) {
			add(core, j.name, func() { j.queue(at.held) })
		}
	}
	add(sdk.CapCallbacks, "queuing a callback", func() { ok(t.Callback(at.held, func() {})) })
	add(sdk.CapTiming, "timing pending events", func() {
		refused("the time to a pending event", errOf(t.Elapsed(t.timed(at.free), t.timed(at.held))), sdk.ErrNotReady)
	})
	add(sdk.CapPriorities, "asking for priorities", func() { _, _, err := t.PriorityRange(); ok(err) })
	add(sdk.CapMemoryInfo, "asking for free memory", func() { _, _, err := t.MemoryInfo(); ok(err) })
	add(sdk.CapPinnedMemory, "pinning, and a copy to pinned memory", func() {
		pinned, _ := t.pinned(small)
		ok(t.Copy(at.held, pinned, at.buffer))
	})
	add(sdk.CapCapture, "capturing, and destroying a graph", func() {
		ok(t.BeginCapture(at.behind))
		t.set(at.behind, at.buffer, 1)
		ok(t.DestroyGraph(get(t.EndCapture(at.behind))))
	})
	add(sdk.CapDLPack|sdk.CapStableAddresses, "lending and borrowing", func() {
		t.keep(get(t.Borrow(t.lend(at.buffer), small, sdk.AllocOptions{DType: dlpack.Uint8, Shape: []int64{small}})), small)
	})
	add(sdk.CapDLPack, "asking for a stream to import on", func() { _, _, err := t.ImportStream(at.held); ok(err) })
	add(sdk.CapNative, "wrapping a stream", func() { ok(t.DestroyStream(get(t.WrapStream(get(t.NativeStream(at.held)))))) })
	add(sdk.CapSharedEvents, "sharing an event", func() { get(t.ShareEvent(t.eventWith(sdk.EventOptions{Shareable: true}))) })
	if t.has(sdk.CapSharedMemory) {
		shareable := t.keep(get(t.Alloc(small, sdk.AllocOptions{Shareable: true})), small)
		add(core, "sharing memory", func() { t.set(at.held, shareable, 1); t.share(shareable) })
		add(sdk.CapDurableMemory, "opening memory", func() { t.keep(get(t.OpenMemory(t.share(shareable))), small) })
	}
	if t.has(sdk.CapKernels) {
		m := t.module()
		add(core, "asking for the probes", func() { get(t.Probes()) })
		add(core, "finding a kernel, and its first launch", func() { ok(t.Launch(at.held, over(t.kernelOf(m, "bp_empty")))) })
	}
	if t.has(sdk.CapPeer) && t.ordinal == 0 {
		other := t.peer()
		theirs, mine := other.stream(), other.alloc(small)
		add(core, "a peer's wait and copy", func() {
			ok(other.WaitPeerEvent(theirs, t.ordinal, at.pending))
			ok(other.CopyPeer(theirs, mine, t.ordinal, at.buffer))
		})
	}
	return calls
}

// checkPromptCalls holds a stream, starts the waiters that the case wants, and makes every call.
func (t *trial) checkPromptCalls(waiters func(at *standstill) []call) {
	at := &standstill{held: t.stream(), behind: t.stream(), free: t.stream(), pending: t.event()}
	at.buffer = t.zeroed(at.free)
	calls, issued := t.promptCalls(at), t.issued()
	t.hold(at.held)
	t.promptly("queuing work", func() {
		t.set(at.held, at.buffer, 1)
		ok(t.RecordEvent(at.pending, at.held))
		ok(t.WaitEvent(at.behind, at.pending))
		issued()
	})
	for _, w := range waiters(at) {
		t.inBackground(func() { during(w.name, w.make) })
	}
	time.Sleep(2 * patience) // They get into their calls.
	for _, c := range calls {
		t.promptly(c.name, func() { c.make(); issued() })
	}
}

var promptCases = []Case{
	rule("backend.prompt.held", core, "No call that takes no context waits for a held stream, also where it is posted to a plugin process.", func(t *trial) {
		t.checkPromptCalls(func(*standstill) []call { return nil })
	}),
	rule("backend.prompt.waiters", core, "No call that takes no context waits for other threads' waits, reads and writes.", func(t *trial) {
		big := t.alloc(1 << 20)
		var releases []call
		if !t.info.Accelerator { // A GPU's driver locks its context while these wait.
			unused := get(t.Alloc(small, sdk.AllocOptions{}))
			releases = append(releases, call{"freeing", func() { ok(t.Free(unused)) }})
			if t.has(sdk.CapKernels) {
				m := get(t.LoadModule(t.ctx, get(t.Probes())))
				releases = append(releases, call{"unloading", func() { ok(t.UnloadModule(m)) }})
			}
		}
		t.checkPromptCalls(func(at *standstill) (waiters []call) {
			for _, ctx := range []context.Context{t.ctx, context.WithoutCancel(t.ctx)} {
				waiters = append(waiters,
					call{"a wait for a stream", func() { ok(t.SyncStream(ctx, at.held)) }},
					call{"a wait for an event", func() { ok(t.SyncEvent(ctx, at.pending)) }},
					call{"a read", func() { ok(t.Read(ctx, at.held, make([]byte, small), at.buffer)) }},
					call{"a write", func() { ok(t.Write(ctx, at.held, big, make([]byte, big.Size))) }})
			}
			return append(waiters, releases...)
		})
	}),
	rule("backend.prompt.other-streams", core, "While threads wait, read and write on a held stream, all that works on another.", func(t *trial) {
		held, k := t.stream(), t.newKit()
		sizes := []int64{16, small, 1 << 20}
		stuck, mine := t.holding(held, make([]byte, 1<<20)), t.alloc(1<<20)
		t.hold(held)
		pending := t.recorded(held)
		t.inBackground(func() { t.sync(held) })
		t.inBackground(func() { ok(t.SyncEvent(t.ctx, pending)) })
		for _, size := range sizes {
			t.inBackground(func() { ok(t.Write(t.ctx, held, stuck.Slice(0, size), make([]byte, size))) })
			t.inBackground(func() { t.holds(held, "the held stream's buffer", stuck.Slice(0, size), make([]byte, size)) })
		}
		time.Sleep(2 * patience) // They get into their calls.
		for i, size := range sizes {
			t.promptly(fmt.Sprintf("moving %d bytes on another stream", size), func() {
				ok(t.Write(t.ctx, k.s, mine.Slice(0, size), noise(size, 1)))
				t.holds(k.s, "the buffer", mine.Slice(0, size), noise(size, 1))
				k.round(i)
			})
		}
	}),
	rule("backend.prompt.canceled", core, "Every wait returns soon after its context ends, with that context's error.", func(t *trial) {
		s, r := t.stream(), t.alloc(1<<20)
		t.hold(s)
		e := t.recorded(s)
		for name, wait := range t.waits(s, e, r) {
			t.promptly(name+" whose context ends", func() {
				ctx, cancel := context.WithCancel(context.WithoutCancel(t.ctx))
				time.AfterFunc(time.Millisecond, cancel)
				refused("being canceled", wait(ctx), context.Canceled)
				refused("a context that had ended", wait(ctx), context.Canceled)
				ctx, cancel = context.WithCancel(t.ctx) // This one has a deadline too, but far off.
				time.AfterFunc(time.Millisecond, cancel)
				refused("being canceled before the deadline", wait(ctx), context.Canceled)
				for _, limit := range []time.Duration{-time.Second, 50 * time.Microsecond, 2 * time.Millisecond} {
					ctx, cancel := context.WithTimeout(t.ctx, limit)
					refused(fmt.Sprintf("a time limit of %v", limit), wait(ctx), context.DeadlineExceeded)
					cancel()
				}
			})
		}
	}),
}

package streams

import (
	"cmp"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// Native checks the corners of working beside other libraries: their streams, their threads and their captures.
var Native = []harness.Case{
	harness.Rule("backend.native.unobtrusive", sdk.CapForeignCapture,
		"A function that is run unobtrusively runs once, before the call returns, and can use the device.", func(t *harness.Trial) {
			s, calls := t.Stream(), 0
			var err error
			t.Unobtrusively(func() { calls++; err = t.SyncStream(t.Ctx, s) })
			check.That(calls == 1, "the function ran %d times", calls)
			check.OK(err)
			t.Unobtrusively(func() { t.Unobtrusively(func() { calls++ }) })
			check.That(calls == 2, "a function inside another ran %d times", calls-1)

			// One caller's function may wait for work, which must hold up no other caller.
			open, entered := t.Gate(s), make(chan struct{})
			waiter := t.InBackground(func() { t.Unobtrusively(sync.OnceFunc(func() { close(entered); err = t.SyncStream(t.Ctx, s) })) })
			check.That(check.Within(t.Timeout/3, func() { <-entered }), "the function never ran")
			second := t.InBackground(func() { t.Unobtrusively(func() {}) })
			check.That(second.ReturnsIn(t.Timeout/3), "a function waited for that of another goroutine")
			open()
			waiter.Join()
			check.OK(err)
		}),
	harness.Rule("backend.native.capture-ids", sdk.CapForeignCapture|sdk.CapCapture,
		"All the streams of a capture have its id throughout, and no other stream has.", func(t *harness.Trial) {
			s, fork, other, r := t.Stream(), t.Stream(), t.Stream(), t.Memory(small)
			idOf := func(s sdk.Stream) uint64 { return check.Get(t.CaptureID(s)) }
			t.Capture(s, func() {
				id := idOf(s)
				check.That(idOf(fork) == 0, "a stream that has not joined has the id %d", idOf(fork))
				t.Follow(fork, s)
				t.Set(fork, r, 1)
				t.Capture(other, func() {
					check.That(idOf(other) != id && idOf(other) != 0, "two captures have the ids %d and %d", id, idOf(other))
				})
				check.That(idOf(s) == id && idOf(fork) == id, "the capture had the id %d, and then %d, and its fork %d", id, idOf(s), idOf(fork))
				wrapped := t.Own(check.Get(t.WrapStream(check.Get(t.NativeStream(s)))))
				check.That(idOf(wrapped) == id, "the capture has the id %d, and a handle that wraps its stream %d", id, idOf(wrapped))
				t.Follow(s, fork)
			})
			check.That(idOf(fork) == 0, "a fork has the id %d after its capture", idOf(fork))
			check.OK(t.BeginCapture(s))
			t.Follow(fork, s)
			t.Set(fork, r, 1)
			check.Refused("ending with a fork outstanding", check.ErrOf(t.EndCapture(s)), sdk.ErrCapture)
			check.That(idOf(s) == 0 && idOf(fork) == 0, "after a capture that failed, its streams have the ids %d and %d", idOf(s), idOf(fork))

			// The streams now change roles, and one is asked through a handle that is older than the capture.
			wrapped := t.Own(check.Get(t.WrapStream(check.Get(t.NativeStream(other)))))
			check.That(idOf(wrapped) == 0, "a wrapped stream has the id %d before a capture", idOf(wrapped))
			t.Capture(fork, func() {
				t.Follow(s, fork)
				t.Follow(other, s)
				t.Set(other, r, 1)
				t.Follow(s, other)
				t.Follow(fork, s)
				ids := []uint64{idOf(fork), idOf(s), idOf(other), idOf(wrapped)}
				check.That(ids[0] != 0 && slices.Min(ids) == slices.Max(ids), "a capture and its chain of forks have the ids %v", ids)
			})
			check.That(idOf(other) == 0 && idOf(wrapped) == 0, "a fork of a fork has the ids %d and %d afterwards", idOf(other), idOf(wrapped))
		}),
	harness.Rule("backend.native.graph-releases", sdk.CapForeignCapture|sdk.CapCapture,
		"Each function that waits for a graph's release is called once, for that graph alone, also if it was given on a fork.",
		func(t *harness.Trial) {
			r := t.Memory(small)
			var calls [3][3]atomic.Int32
			var destroy [3]func()
			var refusal error
			capture := func(i int, s, fork sdk.Stream, meanwhile func()) {
				check.OK(t.BeginCapture(s))
				t.Follow(fork, s)
				t.Set(fork, r, 1)
				for j, on := range []sdk.Stream{s, fork, s} {
					refusal = cmp.Or(refusal, t.OnGraphRelease(on, func() { calls[i][j].Add(1) }))
					if j == 0 {
						meanwhile()
					}
				}
				t.Follow(s, fork)
				g := check.Get(t.EndCapture(s))
				destroy[i] = t.AtEnd(harness.Release, func() { check.OK(t.DestroyGraph(g)) })
				if i == 0 {
					check.OK(errors.Join(t.LaunchGraph(s, g), t.LaunchGraph(s, g)))
					t.Sync(s)
				}
			}
			// The second capture has the streams of the first, and the third begins and ends inside the second.
			streams := t.Streams(4)
			capture(0, streams[0], streams[1], func() {})
			capture(1, streams[0], streams[1], func() { capture(2, streams[2], streams[3], func() {}) })
			if errors.Is(refusal, sdk.ErrUnsupported) {
				return
			}
			check.OK(refusal)
			counts := func(i int) [3]int32 { return [3]int32{calls[i][0].Load(), calls[i][1].Load(), calls[i][2].Load()} }
			for i := range calls {
				check.That(counts(i) == [3]int32{}, "the functions of a graph that is alive were called %v times", counts(i))
				destroy[i]()
				check.Eventually(t.Ctx, "the call of each function", func() bool { return !slices.Contains(new(counts(i))[:], 0) })
				time.Sleep(check.Patience)
			}
			for i := range calls {
				check.That(counts(i) == [3]int32{1, 1, 1}, "the functions of graph number %d were called %v times", i, counts(i))
			}
		}),
	harness.Rule("backend.native.one-queue", sdk.CapNative,
		"A stream and each handle that wraps it cover one another's work, and no other stream's.", func(t *harness.Trial) {
			s, other, e := t.Stream(), t.Stream(), t.Event()
			native := check.Get(t.NativeStream(s))
			check.That(native != check.Get(t.NativeStream(other)), "two streams have the native handle %#x", native)
			first, wrapped := check.Get(t.WrapStream(native)), t.Own(check.Get(t.WrapStream(native)))
			check.OK(t.DestroyStream(first))
			check.That(check.Get(t.NativeStream(wrapped)) == native, "a wrapped stream has another native handle")
			for _, pair := range [][2]sdk.Stream{{s, wrapped}, {wrapped, s}} {
				for _, w := range harness.Ways { // The handle has now seen its stream idle in every way.
					check.OK(w.Wait(t.Ctx, t, pair[1], e))
				}
				r, open := t.HeldFill(pair[0], 1)
				t.ExpectUnfinished(pair[1], e, "its other handle is held")
				t.Expect(other, "memory that only held work writes", r, make([]byte, small))
				harness.WhileBrieflyHeld(open, func() { t.Expect(pair[1], "what the other handle wrote", r, sample.Repeat(small, 1)) })
			}
		}),
	harness.Rule("backend.native.import-stream", sdk.CapNative|sdk.CapDLPack,
		"Once data is borrowed, a stream waits for what a producer has put on the stream to import on.", func(t *harness.Trial) {
			streams := t.Streams(2)
			address := t.Loan(t.Zeroed(streams[0]))
			for _, s := range streams {
				native, ok, err := t.ImportStream(s)
				check.OK(err)
				if ok {
					t.Apart("with a producer that is held", func(t *harness.Trial) {
						t.Gate(t.Own(check.Get(t.WrapStream(native))))
						t.Borrowed(address, small)
						t.ExpectBlocked(s, "the stream to import on is held")
					})
					t.Sync(s)
				}
			}
		}),
	harness.Rule("backend.native.thread-state", sdk.CapNative,
		"No call changes which device a thread has bound, and binds undo in their order on each thread.", func(t *harness.Trial) {
			last := t.AllDevices()[len(t.Subject.Devices)-1]
			s := t.Stream()
			jobs := t.Jobs(s, small)
			state := func() uintptr {
				previous := check.Get(t.Bind())
				t.Unbind(previous)
				return previous
			}
			check.OnFreshThread(func() {
				unbound := state()
				outer := check.Get(last.Bind())
				bound := state()
				check.OnFreshThread(func() { check.That(state() == unbound, "a bind on one thread shows on another") })
				for _, j := range jobs {
					j.Queue(s)
					t.Expect(s, "the result of "+j.Name, j.Dst, j.Want)
					check.That(state() == bound, "%s changed the thread's state", j.Name)
				}
				for _, b := range bystanders(t) {
					t.Apart(b.name, func(t *harness.Trial) { call := b.prepare(t, s); t.Sync(s); call() })
					check.That(state() == bound, "%s changed the thread's state", b.name)
				}
				last.Unbind(outer)
				check.That(state() == unbound, "unbinding left the thread's state at %#x, not %#x", state(), unbound)
			})
		}),
}

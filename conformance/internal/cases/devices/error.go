package devices

import (
	"context"
	"errors"
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// Errors checks that a call which fails, or whose context ends, leaves the device as it was.
var Errors = []harness.Case{
	// Drivers remember their last error, and a failed call may keep a lock or a slot. So each mistake is made once and
	// then many times, with a round of the common calls after each.
	harness.Rule("backend.error.leaves-nothing", harness.Core,
		"A call that fails does so each time, and leaves every handle and every later call as it was.", func(t *harness.Trial) {
			k := t.NewKit()
			kept := t.MemoryWith(k.Main, sample.Noise(small, 1))
			for i, mistake := range mistakesOf(t, k.Main, k.Side) {
				check.During("after "+mistake.Name, func() {
					mistake.Make()
					k.Round(i)
					for range t.CostlyRounds(1, 70) {
						mistake.Make()
					}
					k.Round(i + 10)
					t.Lifetime(i)
					t.Apart("with a new module", func(t *harness.Trial) { t.NewKit().Round(i) })
					t.Expect(k.Main, "an older buffer", kept, sample.Noise(small, 1))
				})
			}
		}),
	harness.Rule("backend.error.canceled-wait", harness.Core,
		"A wait that was given up changes nothing: the work stays held, and then runs.", func(t *harness.Trial) {
			s, behind, e := t.Stream(), t.Stream(), t.Event()
			r, copied := t.Zeroed(s), t.Zeroed(s)
			value := byte(0)
			for name, wait := range t.Waits(s, e, r) {
				value++
				open := t.Gate(s)
				t.Set(s, r, value)
				check.OK(t.RecordEvent(e, s))
				check.Refused(name, check.Briefly(t.Ctx, wait), context.DeadlineExceeded)
				check.That(!check.Get(t.QueryEvent(e)), "the event is complete after %s was given up", name)
				check.Refused(name+", again", check.Briefly(t.Ctx, wait), context.DeadlineExceeded)
				check.OK(t.WaitEvent(behind, e))
				check.OK(t.Copy(behind, copied, r))
				check.That(!check.Get(t.QueryStream(s)) && !check.Get(t.QueryStream(behind)), "a stream is idle after %s was given up", name)
				open()
				check.OK(wait(t.Ctx))
				t.Expect(behind, "the copy, after "+name+" was given up", copied, sample.Repeat(small, value))

				// The end of the work that was given up on must not wake the next wait.
				open = t.Gate(s)
				check.OK(t.RecordEvent(e, s))
				check.Refused(name+" for later work", check.Briefly(t.Ctx, wait), context.DeadlineExceeded)
				open()
			}
		}),
	// The case overwrites each slice as soon as its call has returned, and then opens the gate. A transfer that still
	// runs afterwards shows in the slice or in the memory.
	harness.Rule("backend.error.canceled-transfer", harness.Core,
		"A read or a write of any size that was given up never touches its slice afterwards.", func(t *harness.Trial) {
			s := t.Stream()
			for _, size := range sample.PathSizes {
				r, got, data := t.MemoryWith(s, sample.Repeat(size, 1)), make([]byte, size), sample.Repeat(size, 2)
				open := t.Gate(s)
				check.Refused("a read behind a gate", check.Briefly(t.Ctx, func(ctx context.Context) error { return t.Read(ctx, s, got, r) }),
					context.DeadlineExceeded)
				clear(got)
				var err error
				harness.WhileHeld(open, func() {
					err = check.Briefly(t.Ctx, func(ctx context.Context) error { return t.Write(ctx, s, r, data) })
					clear(data)
				})
				check.That(err == nil || errors.Is(err, context.DeadlineExceeded), "a write behind a gate gave %v", err)
				now := make([]byte, size)
				check.OK(t.Read(t.Ctx, s, now, r))
				if err == nil || now[0] != 1 { // One that was given up may have been done or not.
					check.Same(fmt.Sprintf("memory after a write of %d bytes that returned %v", size, err), now, sample.Repeat(size, 2))
				}
				check.Same(fmt.Sprintf("the slice of a read of %d bytes that was given up", size), got, make([]byte, size))
			}
		}),
	harness.Rule("backend.error.canceled-midway", harness.Core,
		"A read or a write whose context ends while it runs is done whole or gives the error, and then leaves its slice alone.",
		checkCanceledMidway),
	// A backend may give up a write whose copy from a staging buffer is still queued, and then use that buffer again.
	harness.Rule("backend.error.canceled-staging", harness.Core,
		"A transfer that was given up disturbs no later one, and brings no bytes but its own.", func(t *harness.Trial) {
			s, other := t.Stream(), t.Stream()
			for _, size := range sample.PathSizes[2:6] {
				r, theirs := t.MemoryWith(s, sample.Repeat(size, 1)), t.Memory(size)
				var err error
				open := t.Gate(s)
				check.Refused("a read behind a gate",
					check.Briefly(t.Ctx, func(ctx context.Context) error { return t.Read(ctx, s, make([]byte, size), r) }),
					context.DeadlineExceeded)
				harness.WhileHeld(open, func() {
					err = check.Briefly(t.Ctx, func(ctx context.Context) error { return t.Write(ctx, s, r, sample.Repeat(size, 2)) })
					t.Expect(other, "what another stream wrote meanwhile", t.Store(other, theirs, sample.Repeat(size, 3)), sample.Repeat(size, 3))
				})
				now := t.Contents(s, r)
				if err == nil || now[0] != 1 {
					check.Same(fmt.Sprintf("memory after a write of %d bytes that returned %v", size, err), now, sample.Repeat(size, 2))
				}
			}
		}),
	harness.Rule("backend.error.context-has-ended", harness.Core,
		"A call whose context has ended does its work or gives the context's error, and the next one works.", func(t *harness.Trial) {
			ended, cancel := context.WithCancel(t.Ctx)
			cancel()
			done := func(what string, err error) bool {
				check.That(err == nil || errors.Is(err, context.Canceled), "%s gave %v", what, err)
				return err == nil
			}
			t.Subject.Reopen(t.Ctx, t.Tracked, func() { // Nothing is cached in a device that was just opened.
				done("describing the backend", check.ErrOf(t.Subject.Backend.Describe(ended)))
				if d, err := t.Subject.Backend.Open(ended, t.RealOrdinal(t.Ordinal)); done("opening the device", err) {
					check.OK(d.Close())
				}
			})
			if t.Has(sdk.CapKernels) {
				if m, err := t.LoadModule(ended, check.Get(t.Probes())); done("loading a module", err) {
					check.OK(t.UnloadModule(m))
				}
			}
			checkOperationsWith(t, ended, done)
			k := t.NewKit()
			for _, size := range sample.PathSizes {
				r, got := t.MemoryWith(k.Main, sample.Repeat(size, 1)), make([]byte, size)
				if done("a read", t.Read(ended, k.Main, got, r)) {
					check.Same("what a read returned with no error", got, sample.Repeat(size, 1))
				}
				if done("a write", t.Write(ended, k.Main, r, sample.Repeat(size, 2))) {
					t.Expect(k.Main, "what a write wrote with no error", r, sample.Repeat(size, 2))
				}
			}
			k.Round(0)
		}),
	// A backend might tie a module, or a write that it has queued, to the context of the call that made it. The case
	// cancels that context, and then uses both.
	harness.Rule("backend.error.context-ends-later", harness.Core,
		"A context counts only during its call.", func(t *harness.Trial) {
			s, r := t.Stream(), t.Memory(small)
			ctx, cancel := context.WithCancel(t.Ctx)
			defer cancel()
			var k sdk.Kernel
			if t.Has(sdk.CapKernels) {
				m := check.Get(t.LoadModule(ctx, check.Get(t.Probes())))
				t.AtEnd(harness.Release, func() { check.OK(t.UnloadModule(m)) })
				k = t.ProbeOf(m, "bp_iota")
			}
			harness.WhileHeld(t.Gate(s), func() { check.OK(t.Write(ctx, s, r, sample.Noise(small, 1))); cancel() })
			t.Expect(s, "what was written", r, sample.Noise(small, 1))
			t.KitWith(k).Round(0)
		}),
}

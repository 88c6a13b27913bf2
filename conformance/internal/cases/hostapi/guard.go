package hostapi

import (
	"runtime"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// expectCurrent checks that want is the scope's current stream on its device. when starts the message of a failure.
func expectCurrent(scope *host.Scope, want *host.Stream, when string) {
	s := scope.StreamOn(want.Device())
	defer s.Close()
	check.That(s.ID() == want.ID(), "%s the current stream is %d, not %d", when, s.ID(), want.ID())
}

// Guards checks the guards that set a scope's current stream and device.
var Guards = []harness.Case{
	rule("guard.nest", harness.Core,
		"Stream guards nest, and each restores what it found.", func(h *hostTrial) {
			scope, a, b := h.NewScope(), h.stream(), h.stream()
			outer := check.Get(scope.UseStream(a))
			inner := check.Get(scope.UseStream(b))
			expectCurrent(scope, b, "inside both guards")
			inner.Restore()
			expectCurrent(scope, a, "after the inner guard")
			outer.Restore()
			expectCurrent(scope, h.DefaultStream(), "after both guards")
		}),
	rule("guard.device", harness.Core,
		"A device guard changes the current device, and each device keeps its own current stream.", func(h *hostTrial) {
			scope, s, other := h.NewScope(), h.stream(), h.stranger()
			defer check.Get(scope.UseStream(s)).Restore()
			g := check.Get(scope.UseDevice(other.Device))
			check.That(scope.Device() == other.Device && scope.Stream().ID() == other.DefaultStream().ID(), "the other device is not current")
			expectCurrent(scope, s, "under a guard of another device")
			g.Restore()
			check.That(scope.Device() == h.Device, "the device was not restored")
		}),
	rule("guard.multi-stream", harness.Core,
		"A multi-stream guard sets a stream on each device, and changes nothing if it fails.", func(h *hostTrial) {
			scope, a, b, closed := h.NewScope(), h.stream(), h.stranger().stream(), h.stream()
			check.OK(closed.Close())
			check.Refused("a guard over a closed stream", check.ErrOf(scope.UseStreams(a, closed)), sdk.ErrClosed)
			expectCurrent(scope, h.DefaultStream(), "after a guard that failed")
			defer check.Get(scope.UseStreams(a, b)).Restore()
			expectCurrent(scope, a, "inside the guard")
			expectCurrent(scope, b, "inside the guard")
			check.That(scope.Device() == h.Device, "the guard changed the current device")
		}),
	rule("guard.panic", harness.Core,
		"Restoring works in a panic, undoes guards left open inside, and does nothing the second time.", func(h *hostTrial) {
			scope, a := h.NewScope(), h.stream()
			var outer host.Guard
			check.Catch(func() {
				outer = check.Get(scope.UseStream(h.stream()))
				defer outer.Restore()
				check.Get(scope.UseStream(h.stream()))
				panic("on purpose")
			})
			expectCurrent(scope, h.DefaultStream(), "after the panic")
			defer check.Get(scope.UseStream(a)).Restore()
			outer.Restore()
			expectCurrent(scope, a, "after restoring an old guard again")
		}),
	rule("guard.retains", harness.Core,
		"The current stream stays usable when its owner closes it.", func(h *hostTrial) {
			scope, s := h.NewScope(), h.stream()
			g := check.Get(scope.UseStream(s))
			check.OK(s.Close())
			fetched := scope.Stream()
			g.Restore()
			h.expectUsable(fetched)
		}),
	rule("guard.goroutines", harness.Core,
		"Goroutines derive their own scopes from a context, and never see each other's guards.", func(h *hostTrial) {
			parent, inherited := h.NewScope(), h.stream()
			g := check.Get(parent.UseStream(inherited))
			ctx := parent.Context(h.ctx)
			g.Restore()
			check.Together(4, func(int) {
				scope, own := check.Get(host.ScopeFrom(ctx)), h.stream()
				defer scope.Close()
				for range 20 {
					g := check.Get(scope.UseStream(own))
					runtime.Gosched()
					expectCurrent(scope, own, "in a goroutine's guard")
					g.Restore()
					expectCurrent(scope, inherited, "after a goroutine's guard")
				}
			})
		}),
	// Bind returns what the thread had current before. The case uses that to read the thread's state before, inside and
	// after the guard.
	rule("guard.native", sdk.CapNative,
		"A native guard makes the device current on the thread until it is restored.", func(h *hostTrial) {
			t, scope := h.backend, h.NewScope()
			check.OnFreshThread(func() {
				before := check.Get(t.Bind())
				bound := check.Get(t.Bind())
				t.Unbind(before)
				g := check.Get(scope.UseNative(h.Device))
				check.Get(scope.UseNative(h.Device)).Restore()
				inside := check.Get(t.Bind())
				g.Restore()
				after := check.Get(t.Bind())
				t.Unbind(after)
				check.That(inside == bound && after == before, "the thread had %#x, %#x and %#x; the device is %#x", before, inside, after, bound)
			})
		}),
}

package conformance

import (
	"runtime"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

func current(scope *host.Scope, want *host.Stream, when string) {
	s := scope.StreamOn(want.Device())
	defer s.Close()
	expect(s.ID() == want.ID(), "%s the current stream is %d, not %d", when, s.ID(), want.ID())
}

var hostGuardCases = []Case{
	hostRule("guard.nest", core, "Stream guards nest, and each restores what it found.", func(h *hostTrial) {
		scope, a, b := h.NewScope(), h.stream(), h.stream()
		outer := get(scope.UseStream(a))
		inner := get(scope.UseStream(b))
		current(scope, b, "inside both guards")
		inner.Restore()
		current(scope, a, "after the inner guard")
		outer.Restore()
		current(scope, h.DefaultStream(), "after both guards")
	}),
	hostRule("guard.device", core, "A device guard changes the current device, and each device keeps its own current stream.", func(h *hostTrial) {
		scope, s, other := h.NewScope(), h.stream(), h.stranger()
		defer get(scope.UseStream(s)).Restore()
		g := get(scope.UseDevice(other.Device))
		expect(scope.Device() == other.Device && scope.Stream().ID() == other.DefaultStream().ID(), "the other device is not current")
		current(scope, s, "under a guard of another device")
		g.Restore()
		expect(scope.Device() == h.Device, "the device was not restored")
	}),
	hostRule("guard.multi-stream", core, "A multi-stream guard sets a stream on each device, and changes nothing if it fails.", func(h *hostTrial) {
		scope, a, b, closed := h.NewScope(), h.stream(), h.stranger().stream(), h.stream()
		ok(closed.Close())
		refused("a guard over a closed stream", errOf(scope.UseStreams(a, closed)), sdk.ErrClosed)
		current(scope, h.DefaultStream(), "after a guard that failed")
		defer get(scope.UseStreams(a, b)).Restore()
		current(scope, a, "inside the guard")
		current(scope, b, "inside the guard")
		expect(scope.Device() == h.Device, "the guard changed the current device")
	}),
	hostRule("guard.panic", core, "Restoring works in a panic, undoes guards left open inside, and does nothing the second time.", func(h *hostTrial) {
		scope, a := h.NewScope(), h.stream()
		var outer host.Guard
		catch(func() {
			outer = get(scope.UseStream(h.stream()))
			defer outer.Restore()
			get(scope.UseStream(h.stream()))
			panic("on purpose")
		})
		current(scope, h.DefaultStream(), "after the panic")
		defer get(scope.UseStream(a)).Restore()
		outer.Restore()
		current(scope, a, "after restoring an old guard again")
	}),
	hostRule("guard.retains", core, "The current stream stays usable when its owner closes it.", func(h *hostTrial) {
		scope, s := h.NewScope(), h.stream()
		g := get(scope.UseStream(s))
		ok(s.Close())
		fetched := scope.Stream()
		g.Restore()
		h.usable(fetched)
	}),
	hostRule("guard.goroutines", core, "Goroutines derive their own scopes from a context, and never see each other's guards.", func(h *hostTrial) {
		parent, inherited := h.NewScope(), h.stream()
		g := get(parent.UseStream(inherited))
		ctx := parent.Context(h.ctx)
		g.Restore()
		together(4, func(int) {
			scope, own := get(host.ScopeFrom(ctx)), h.stream()
			defer scope.Close()
			for range 20 {
				g := get(scope.UseStream(own))
				runtime.Gosched()
				current(scope, own, "in a goroutine's guard")
				g.Restore()
				current(scope, inherited, "after a goroutine's guard")
			}
		})
	}),
	hostRule("guard.native", sdk.CapNative, "A native guard makes the device current on the thread until it is restored.", func(h *hostTrial) {
		t, scope := h.backend, h.NewScope()
		onFreshThread(func() {
			before := get(t.Bind())
			bound := get(t.Bind())
			t.Unbind(before)
			g := get(scope.UseNative(h.Device))
			get(scope.UseNative(h.Device)).Restore()
			inside := get(t.Bind())
			g.Restore()
			after := get(t.Bind())
			t.Unbind(after)
			expect(inside == bound && after == before, "the thread had %#x, %#x and %#x; the device is %#x", before, inside, after, bound)
		})
	}),
}

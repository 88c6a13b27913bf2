package conformance

import (
	"fmt"
	"slices"
)

var repeatCases = []Case{
	rule("backend.repeat.calls", core, "Every common call is right each time, hundreds of times over.", func(t *trial) {
		k := t.newKit()
		for n := range t.rounds(120, 600) {
			during(fmt.Sprintf("in round %d", n), func() { k.round(n) })
		}
	}),
	rule("backend.repeat.lifetimes", core, "Each kind of handle can be made, used and released hundreds of times over.", func(t *trial) {
		for n := range t.rounds(60, many) {
			t.lifetime(n)
		}
	}),
	rule("backend.repeat.wakes", core, "A wait wakes every time, however close to it the work ends.", func(t *trial) {
		s, e, r := t.stream(), t.event(), t.alloc(small)
		for n := range t.rounds(120, 1000) {
			gate := get(t.Hold(s))
			t.set(s, r, byte(n))
			ok(t.RecordEvent(e, s))
			calls := []func(){func() { ok(t.Release(gate)) }, func() { t.sync(s) }, func() { ok(t.SyncEvent(t.ctx, e)) }}
			calls = slices.Concat(calls[n%3:], calls[:n%3])
			together(len(calls), func(i int) { calls[i]() })
		}
	}),
}

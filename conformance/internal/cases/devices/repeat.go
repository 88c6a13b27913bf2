package devices

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
)

// Repeats makes the same calls hundreds of times, for faults that show only now and then, or once a counter or a pool
// has gone round.
var Repeats = []harness.Case{
	harness.Rule("backend.repeat.calls", harness.Core,
		"Every common call is right each time, hundreds of times over.", func(t *harness.Trial) {
			k := t.NewKit()
			for n := range t.Rounds(120, 600) {
				check.During(fmt.Sprintf("in round %d", n), func() { k.Round(n) })
			}
		}),
	harness.Rule("backend.repeat.lifetimes", harness.Core,
		"Each kind of handle can be made, used and released hundreds of times over.", func(t *harness.Trial) {
			for n := range t.Rounds(60, harness.Many) {
				t.Lifetime(n)
			}
		}),
	// The release of a gate races with two waits, in a different order of starting each round. A backend that can lose a
	// wake-up between checking and sleeping hangs.
	harness.Rule("backend.repeat.wakes", harness.Core,
		"A wait wakes every time, however close to it the work ends.", func(t *harness.Trial) {
			s, e, r := t.Stream(), t.Event(), t.Memory(small)
			for n := range t.Rounds(120, 1000) {
				gate := check.Get(t.Hold(s))
				t.Set(s, r, byte(n))
				check.OK(t.RecordEvent(e, s))
				calls := []func(){func() { check.OK(t.Release(gate)) }, func() { t.Sync(s) }, func() { check.OK(t.SyncEvent(t.Ctx, e)) }}
				calls = slices.Concat(calls[n%3:], calls[:n%3])
				check.Together(len(calls), func(i int) { calls[i]() })
			}
		}),
}

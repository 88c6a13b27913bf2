package programs

import (
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/sdk"
)

// populate gives the program streams and events on a device.
func (p *orderProgram) populate(d *harness.Trial, streams, events int) {
	for range streams {
		p.Vary(p.chosen)
		s := &orderStream{device: d, handle: check.Get(d.NewStream(p.StreamOptions))}
		p.AtEnd(harness.Settle, func() { d.Sync(s.handle) })
		p.AtEnd(harness.Release, func() { check.OK(d.DestroyStream(s.handle)) })
		p.streams = append(p.streams, s)
	}
	for range events {
		p.Vary(p.chosen)
		e := &orderEvent{device: d, handle: check.Get(d.NewEvent(p.EventOptions))}
		p.AtEnd(harness.Release, func() { check.OK(d.DestroyEvent(e.handle)) })
		p.events = append(p.events, e)
	}
}

// Extra is what order programs have besides gates, records, waits and fills.
type Extra struct {
	// Fail queues work that fails.
	Fail func(sdk.Stream)
	// peers has the programs run on up to two other devices as well.
	peers     bool
	callbacks bool
}

// newOrderProgram returns a program that has no streams and events yet.
func newOrderProgram(t *harness.Trial, extra Extra) *orderProgram {
	p := &orderProgram{Trial: t, observer: t.Stream(), fail: extra.Fail, callbacks: extra.callbacks, waiters: map[*harness.Background]uint64{}}
	p.chosen, p.choices = t.Variant, randomChoices(t)
	p.cells = t.MemoryWith(p.observer, make([]byte, orderSteps))
	return p
}

// run makes all the steps of the program with that number, and finishes it.
func (p *orderProgram) run(number int) {
	explain(p.Trial, number, &p.log, func() {
		for n := range orderSteps {
			if !p.mixed || p.Rand.IntN(6) > 0 || !p.graphStep(n) {
				p.step(n)
			}
		}
		p.finish()
	})
}

// RunOrder runs order programs.
func RunOrder(t *harness.Trial, extra Extra) {
	t.OpenWindow(small)
	for number := range t.Rounds(6, map[bool]int{true: 300, false: 200}[extra.Fail != nil]) {
		t.Apart("wrong order", func(t *harness.Trial) {
			p := newOrderProgram(t, extra)
			if !extra.peers {
				p.populate(t, harness.Pick(t, 2, 3), harness.Pick(t, 1, 2, 2, 4))
			} else {
				for _, d := range t.Peers()[:min(len(t.Peers()), 2+number%2)] {
					p.populate(d, 2, 1)
				}
			}
			p.run(number)
		})
	}
}

// Order checks which streams and events can finish in random programs.
var Order = []harness.Case{
	harness.Rule("backend.program.order", harness.Core,
		"In random programs of gates, records and waits, exactly those streams and events finish that a model says.", func(t *harness.Trial) {
			RunOrder(t, Extra{})
		}),
	harness.Rule("backend.program.callbacks", sdk.CapCallbacks,
		"In such programs, each callback runs after all that comes before it, and holds up only what comes after it.", func(t *harness.Trial) {
			RunOrder(t, Extra{callbacks: true})
		}),
	harness.Rule("backend.program.waits", harness.Core,
		"After any three waits for the records of one or two streams, a stream goes on exactly when all those records are complete.",
		func(t *harness.Trial) { RunWaits(t, nil) }),
	harness.Rule("backend.program.peers", sdk.CapPeer,
		"In such programs across devices, exactly those streams and events finish that a model says.", func(t *harness.Trial) {
			RunOrder(t, Extra{peers: true})
		}),
	harness.Rule("backend.program.peer-waits", sdk.CapPeer,
		"After any three waits for the records of other devices, a stream goes on exactly when all those records are complete.", runPeerWaits),
	harness.Rule("backend.program.mixed", harness.Core,
		"The model of order also holds where callbacks, a peer, captures and graphs all use the same streams and events.",
		func(t *harness.Trial) { RunMixed(t, nil) }),
}

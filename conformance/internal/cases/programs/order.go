package programs

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// An order program makes random gates, records and waits. Its model knows at each step exactly
// which streams and events can finish, and asks the device about them.

// orderSteps keeps the gates and the marks of a program within the bits of a uint64.
const orderSteps = 64

// past is the model of a point in a stream: the gates, the marks and the failed work that the point comes after. A mark
// is a fill of one byte, which shows whether a stream has reached it. Each field is a set, with a bit for the step that
// made each member.
type past struct {
	gates, marks, failures uint64
}

// join adds all that other comes after.
func (p *past) join(other past) {
	p.gates, p.marks, p.failures = p.gates|other.gates, p.marks|other.marks, p.failures|other.failures
}

// orderStream is a stream, with the past of its end.
type orderStream struct {
	past
	device *harness.Trial
	handle sdk.Stream
	// awaited is set once a goroutine waits for the stream, which must then not be destroyed.
	awaited bool
}

// orderEvent is an event, with the past of its latest record.
type orderEvent struct {
	past
	device *harness.Trial
	handle sdk.Event
	// stream has the latest record that was made outside a capture. captured is set if a record in a capture has followed.
	stream   *orderStream
	captured bool
}

// orderProgram is the state of one order program, on the device and in the model.
type orderProgram struct {
	*harness.Trial
	streams []*orderStream
	events  []*orderEvent
	// waiters are goroutines that wait for a stream, with the gates that each is behind.
	waiters map[*harness.Background]uint64
	// observer reads the marks, which are bytes of cells.
	observer sdk.Stream
	cells    sdk.Region
	// behind has the gates that each mark waits for.
	behind [orderSteps]uint64
	// closed has the gates that are not open yet, and open has the function that opens each gate.
	closed uint64
	open   [orderSteps]func()
	// fail queues work that fails. It is nil in a program without failures.
	fail func(sdk.Stream)
	// callbacks is set in a program where some gates and marks are callbacks. called has the marks that those have made.
	callbacks bool
	called    atomic.Uint64
	// mixed is set in a mixed program. graphs has the graphs that it has yet to launch, and unlaunched the marks that were only
	// captured. failing, unless it is zero, is a kernel that fails, which the program launches with tickets.
	mixed      bool
	graphs     []orderGraph
	unlaunched uint64
	failing    sdk.Kernel
	// choices are the numbers that step picks from. Each program leaves out some kinds of step and repeats others, so that a
	// long pattern of a few kinds comes up often.
	choices []int
	// lastStream and lastChoice are those of the latest step.
	lastStream, lastChoice int
	// chosen has the options that the trial's variant has set.
	chosen harness.Variant
	log    []string
}

// logf adds a step to the log that a failure shows.
func (p *orderProgram) logf(format string, args ...any) {
	p.log = append(p.log, fmt.Sprintf(format, args...))
}

// step makes the random step with number n. A choice that is not possible just now falls to a later branch.
func (p *orderProgram) step(n int) {
	i, j := p.Rand.IntN(len(p.streams)), p.Rand.IntN(len(p.events))
	choice := harness.Pick(p.Trial, p.choices...)
	switch p.Rand.IntN(4) { // Shortcuts are for calls in a row on one stream, and most of all for calls of one kind.
	case 0:
		i, choice = p.lastStream, p.lastChoice
	case 1:
		i = p.lastStream
	}
	p.lastStream, p.lastChoice = i, choice
	s, e, bit := p.streams[i], p.events[j], uint64(1)<<n
	d := s.device
	switch {
	case choice < 4:
		p.logf("hold s%d with g%d", i, n)
		p.open[n], p.closed, s.gates = p.hold(s), p.closed|bit, s.gates|bit
	case choice < 8:
		if gates := p.closedGates(); len(gates) > 0 {
			p.release(gates[0])
		}
	case choice < 14 && e.device == d:
		p.record(j, i)
	case choice < 20:
		p.revive(j)
		p.logf("s%d waits for e%d", i, j)
		s.join(e.past)
		waitFor(d, s.handle, e.device, e.handle)
	case choice < 21:
		p.logf("replace e%d", j)
		check.OK(e.device.DestroyEvent(e.handle))
		p.Vary(p.chosen)
		e.handle, e.past, e.captured = check.Get(e.device.NewEvent(p.EventOptions)), past{}, false
	case choice < 22 && !s.awaited && p.IndependentStreams(harness.Many) == harness.Many:
		p.logf("replace s%d", i)
		end := d.Recorded(s.handle)
		p.AtEnd(harness.Settle, func() { _ = d.SyncEvent(p.Ctx, end) }) // It may have failed on purpose.
		check.OK(d.DestroyStream(s.handle))
		s.handle, s.past = check.Get(d.NewStream(p.StreamOptions)), past{}
	case choice < 24 && p.fail != nil && d == p.Trial:
		p.logf("fail on s%d", i)
		p.queueFailure(s.handle, n)
		s.failures |= bit
	case choice < 23 && p.fail == nil:
		p.logf("a goroutine waits for s%d", i)
		handle := s.handle
		p.waiters[p.InBackground(func() { d.Sync(handle) })], s.awaited = s.gates, true
	case choice < 27 && d == p.Trial:
		p.logf("mark %d on s%d", n, i)
		p.mark(s, n)
		s.marks, p.behind[n] = s.marks|bit, s.gates
	case choice < 31:
		p.observeStream(i)
	default:
		p.revive(j)
		// An event keeps its failure, so a second look must agree with the first.
		for range 2 {
			p.observe(fmt.Sprint("e", j), e.past, func() (bool, error) { return e.device.QueryEvent(e.handle) },
				func(ctx context.Context) error { return e.device.SyncEvent(ctx, e.handle) })
		}
	}
}

// record records event j on stream i.
func (p *orderProgram) record(j, i int) {
	s, e := p.streams[i], p.events[j]
	p.logf("record e%d on s%d", j, i)
	check.OK(s.device.RecordEvent(e.handle, s.handle))
	e.past, e.stream, e.captured = s.past, s, false
}

// byCallback reports whether the current step uses a callback, and logs that.
func (p *orderProgram) byCallback() bool {
	if !p.callbacks || p.Rand.IntN(3) == 0 {
		return false
	}
	p.log[len(p.log)-1] += ", as a callback"
	return true
}

// hold holds s with a gate or with a callback that does not return, until its result is called.
func (p *orderProgram) hold(s *orderStream) (open func()) {
	if s.device.Info.Accelerator || !s.device.Has(sdk.CapCallbacks) || !p.byCallback() { // A GPU's driver has one thread for all callbacks.
		return s.device.Gate(s.handle)
	}
	opened := make(chan struct{})
	open = p.AtEnd(harness.Unblock, func() { close(opened) })
	check.OK(s.device.Callback(s.handle, func() { <-opened }))
	return open
}

// mark queues the mark of step n on s.
func (p *orderProgram) mark(s *orderStream, n int) {
	if p.byCallback() {
		check.OK(p.Callback(s.handle, func() { p.called.Or(1 << n) }))
	} else {
		p.Set(s.handle, p.cells.Slice(int64(n), 1), 1)
	}
}

// randomChoices returns the choices of one program. The bounds are those between the kinds of step.
func randomChoices(t *harness.Trial) (choices []int) {
	bounds := []int{0, 8, 14, 20, 21, 22, 24, 27, 31, 34}
	for i, first := range bounds[:len(bounds)-1] {
		times := harness.Pick(t, 0, 1, 1, 2)
		if first == 8 || first == 14 || first == 27 { // Records, waits and looks at a stream are what every pattern is made of.
			times = 1
		}
		choices = append(choices, slices.Repeat(sample.List(bounds[i+1]-first, func(n int) int { return first + n }), times)...)
	}
	return choices
}

// closedGates returns the gates that are still closed, in random order.
func (p *orderProgram) closedGates() []int {
	return slices.DeleteFunc(p.Rand.Perm(orderSteps), func(g int) bool { return p.closed>>g&1 == 0 })
}

// release opens the gate that step g made.
func (p *orderProgram) release(g int) {
	p.logf("release g%d", g)
	p.open[g]()
	p.closed &^= 1 << g
}

// observeStream checks stream i against the model. A stream reports a failure once, so a stream that has finished has
// none left.
func (p *orderProgram) observeStream(i int) {
	s := p.streams[i]
	if p.observe(fmt.Sprint("s", i), s.past, func() (bool, error) { return s.device.QueryStream(s.handle) }, p.streamWait(s)) {
		s.failures = 0
	}
}

// observe checks a stream or an event against its past, and reports whether it has finished. If the past has a closed
// gate, the device must say that it is pending. Otherwise a wait must end, with an error exactly if work has failed.
func (p *orderProgram) observe(name string, at past, query func() (bool, error), wait func(context.Context) error) (finished bool) {
	if at.gates&p.closed != 0 {
		p.logf("find %s pending", name)
		p.checkMarks(0) // This also gives it time to finish wrongly.
		// A plugin process may still be in a wait that was given up, and the stream must not capture meanwhile.
		if p.Rand.IntN(8) == 0 && (!p.mixed || !p.IsIsolated()) {
			ctx, cancel := context.WithTimeout(p.Ctx, 100*time.Microsecond)
			defer cancel()
			check.Refused("a wait for "+name+", which is behind a gate,", wait(ctx), context.DeadlineExceeded)
		}
		check.That(!check.Get(query()), "%s is reported as finished, although it is behind a gate", name)
		return false
	}
	p.logf("wait for %s", name)
	ctx, cancel := context.WithTimeout(p.Ctx, p.Timeout/3)
	defer cancel()
	err := harness.Pick(p.Trial, wait, func(ctx context.Context) error { return check.Poll(ctx, query) })(ctx)
	if at.failures != 0 {
		check.Refused("waiting for "+name+", which comes after failed work,", err, sdk.ErrWorkFailed)
		p.checkBlame(err, at.failures)
	} else {
		check.That(err == nil, "waiting for %s, which nothing holds and where nothing failed, gave %v", name, err)
	}
	p.checkMarks(at.marks)
	return true
}

// checkMarks checks that the marks in done have been made, and that no mark has been made and no waiter has returned
// from behind a closed gate.
func (p *orderProgram) checkMarks(done uint64) {
	var cells [orderSteps]byte
	p.Look(p.observer, cells[:], p.cells)
	for n, cell := range cells {
		cell |= byte(p.called.Load() >> n & 1)
		check.That(cell == 1 || done>>n&1 == 0, "mark %d is missing after a wait that covers it", n)
		check.That(cell == 0 || p.unlaunched>>n&1 == 0, "mark %d was made although it was only captured", n)
		check.That(cell == 0 || p.behind[n]&p.closed == 0, "mark %d was made although it is behind a gate", n)
	}
	for waiter, gates := range p.waiters {
		check.That(gates&p.closed == 0 || !waiter.Returned(), "a goroutine's wait returned although its stream is behind a gate")
	}
}

// finish opens the gates one at a time, and looks at every stream after each.
func (p *orderProgram) finish() {
	for gates := p.closedGates(); ; gates = gates[1:] {
		for i := range p.streams {
			p.observeStream(i)
		}
		if len(gates) == 0 {
			return
		}
		p.release(gates[0])
	}
}

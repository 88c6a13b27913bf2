package programs

import (
	"fmt"
	"math/bits"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// A capture program forks and joins at random. Its model knows which operations each stream and each event come after, and
// so which cells an operation may read, and whether the capture may end.

// captureSteps keeps the steps of a program within the bits of a uint64.
const captureSteps = 40

// captureProgram is the state of one capture program.
type captureProgram struct {
	*harness.Trial
	// The first stream began the capture.
	streams []sdk.Stream
	events  []sdk.Event
	// streamPast and eventPast have a bit for each step that a stream's end, or an event's latest record, comes after. They
	// are zero for a stream that has not joined, and for an event that has not been recorded.
	streamPast, eventPast []uint64
	// cells has four bytes for each step, which only that step writes. work has the steps that do.
	cells harness.Arena
	work  uint64
	// repeats is set in a program that goes on waiting for old records after it has joined its forks.
	repeats bool
	// live is for the streams that have not joined.
	live sdk.Region
	log  []string
}

// cell returns the cell of a step.
func (p *captureProgram) cell(step int) harness.Arena { return p.cells.Part(4*int64(step), 4) }

// write has stream i fill the cell of step n, or copy into it the cell of a step that it comes after.
func (p *captureProgram) write(i, n int) {
	if known := p.streamPast[i] & p.work; known != 0 && p.Rand.IntN(4) > 0 {
		// The latest step of another stream is the one that a missing dependency would show in.
		from := harness.Pick(p.Trial, bits.Len64(known)-1, bits.Len64(known)-1, bits.TrailingZeros64(known))
		p.log = append(p.log, fmt.Sprintf("copy cell %d to cell %d on s%d", from, n, i))
		check.OK(p.Copy(p.streams[i], p.cell(n).Region, p.cell(from).Region))
		copy(p.cell(n).Mirror, p.cell(from).Mirror)
	} else {
		p.log = append(p.log, fmt.Sprintf("fill cell %d on s%d", n, i))
		p.Set(p.streams[i], p.cell(n).Region, byte(n+1))
		copy(p.cell(n).Mirror, sample.Repeat(4, byte(n+1)))
	}
	p.work, p.streamPast[i] = p.work|1<<n, p.streamPast[i]|1<<n
}

// record records event j on stream i.
func (p *captureProgram) record(j, i int) {
	p.log = append(p.log, fmt.Sprintf("record e%d on s%d", j, i))
	check.OK(p.RecordEvent(p.events[j], p.streams[i]))
	p.eventPast[j] = p.streamPast[i]
}

// wait has stream i wait for event j, as step n.
func (p *captureProgram) wait(i, j, n int) {
	p.log = append(p.log, fmt.Sprintf("s%d waits for e%d", i, j))
	check.OK(p.WaitEvent(p.streams[i], p.events[j]))
	p.streamPast[i] |= p.eventPast[j] | 1<<n
}

// runLive has stream i, which has not joined the capture, do ordinary work as step n. It may record event j, which is then no
// longer a part of the capture.
func (p *captureProgram) runLive(i, j, n int) {
	p.log = append(p.log, fmt.Sprintf("fill outside the capture on s%d", i))
	p.Set(p.streams[i], p.live, byte(n))
	if p.Rand.IntN(4) == 0 {
		p.record(j, i)
		check.OK(p.SyncEvent(p.Ctx, p.events[j]))
	}
	p.Expect(p.streams[i], "what a stream outside the capture wrote", p.live, sample.Repeat(p.live.Size, byte(n)))
}

// waitAgain has the first stream wait for each captured record that it already comes after. That must undo no join.
func (p *captureProgram) waitAgain() {
	for _, j := range p.Rand.Perm(len(p.events)) {
		if p.eventPast[j] != 0 && p.eventPast[j]&^p.streamPast[0] == 0 {
			p.wait(0, j, 63)
		}
	}
}

// run makes the capture. If it joins its forks, the graph must give the model's cells. If it leaves work unjoined, the capture
// must fail.
func (p *captureProgram) run(joins bool) {
	s, before := p.streams[0], slices.Clone(p.cells.Mirror)
	p.streamPast[0] = 1 << 63
	check.OK(p.BeginCapture(s))
	seen := check.Catch(func() {
		for n := range 4 + p.Rand.IntN(captureSteps-4) {
			switch i, j, choice := p.Rand.IntN(len(p.streams)), p.Rand.IntN(len(p.events)), p.Rand.IntN(3); {
			case choice == 0 && p.eventPast[j] != 0:
				p.wait(i, j, n)
			case p.streamPast[i] == 0:
				p.runLive(i, j, n)
			case choice == 1:
				p.record(j, i)
			default:
				p.write(i, n)
			}
		}
		for _, i := range p.Rand.Perm(len(p.streams)) {
			if p.streamPast[i]&^p.streamPast[0] != 0 && (joins || p.streamPast[i]&p.work&^p.streamPast[0] == 0 || p.Rand.IntN(2) == 0) {
				p.record(0, i)
				p.wait(0, 0, 63)
			}
		}
		if p.repeats {
			p.waitAgain()
		}
	})
	g, err := p.EndCapture(s)
	if err == nil {
		p.AtEnd(harness.Release, func() { check.OK(p.DestroyGraph(g)) })
	}
	check.That(seen == "", "%s", seen)
	p.Expect(p.streams[1], "the cells, after the capture,", p.cells.Region, before)
	if p.work&^p.streamPast[0] != 0 {
		check.Refused("ending the capture with work that its first stream has not waited for", err, sdk.ErrCapture)
		return
	}
	check.OK(err)
	for _, on := range p.streams[:2] {
		check.OK(p.LaunchGraph(on, g))
		p.Expect(on, "the cells, after a launch,", p.cells.Region, p.cells.Mirror)
		p.Store(on, p.cells.Region, before)
	}
}

// Captures checks the order within a graph, and which captures may end.
var Captures = []harness.Case{
	harness.Rule("backend.program.forks", sdk.CapCapture,
		"A capture that forks and joins at random ends exactly if all its work was joined, and its graph keeps that order.",
		func(t *harness.Trial) {
			// The streams and the events go from one capture to the next, and must bring nothing along.
			streams, chosen := t.Streams(4), t.Variant
			events := sample.List(3, func(int) sdk.Event { t.Vary(chosen); return t.Event() })
			for number := range t.Rounds(6, 400) {
				t.Apart("a wrong capture", func(t *harness.Trial) {
					t.Rand.Shuffle(len(streams), func(i, j int) { streams[i], streams[j] = streams[j], streams[i] })
					p := &captureProgram{
						Trial: t, streams: streams[:2+number%3], events: events[:1+number/3%3], cells: t.Arena(streams[0], 4*captureSteps, 1),
						live: t.Memory(4), streamPast: make([]uint64, len(streams)), eventPast: make([]uint64, len(events)),
						repeats: number >= 250,
					}
					explain(t, number, &p.log, func() { p.run(number%4 > 0) })
				})
			}
		}),
}

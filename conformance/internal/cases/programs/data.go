package programs

import (
	"fmt"
	"slices"
	"strings"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// A data program looks for shortcuts that are wrong in a corner: calls that are merged, dropped as
// redundant, or answered from a cache. Those need calls that resemble each other, so most of its
// operations are an earlier one with a thing or two changed.

// opKind is what an operation of a data program does. The kinds from opWrite on may block.
type opKind int

const (
	opFill opKind = iota
	opCopy
	opLaunch
	opExtension
	opWrite
	opRead
)

// The buffers of a data program.
const (
	dataBuffers = 3
	// pinnedBuffer is the index of one more buffer, in pinned memory, which only copies use.
	pinnedBuffer = dataBuffers
	dataSize     = 4 * small
)

// location is a byte in one of a program's buffers.
type location struct {
	buffer int
	offset int64
}

// dataOp is one operation of a data program. It has the fields of every kind, so that it can be turned into another
// kind that touches the same bytes.
type dataOp struct {
	kind     opKind
	stream   int
	dst, src location
	size     int64
	pattern  uint32
	width    int
	// step is set for opExtension, which uses no other field than stream.
	step *harness.Step
}

func (op dataOp) String() string {
	if op.kind == opExtension {
		return fmt.Sprintf("%s on s%d", op.step.Name, op.stream)
	}
	return fmt.Sprintf([...]string{
		opFill: "fill %[3]d bytes at %[1]v with %[5]d bytes of %#[4]x", opCopy: "copy %[3]d bytes from %[2]v to %[1]v",
		opLaunch: "count from %#[4]x at %[1]v", opWrite: "write %[3]d bytes of %#[4]x at %[1]v", opRead: "read %[3]d bytes at %[1]v",
	}[op.kind]+" on s%[6]d", op.dst, op.src, op.size, op.pattern, op.width, op.stream)
}

func (p location) String() string { return fmt.Sprintf("b%d+%d", p.buffer, p.offset) }

// dataProgram runs operations on the device, and on mirrors of its buffers. Each change of stream comes with a wait, so
// the order of the calls is the only right order of the work.
type dataProgram struct {
	*harness.Trial
	streams []sdk.Stream
	// current is the index of the stream that got the latest operation.
	current int
	// handoff is the event through which the next stream follows the current one.
	handoff sdk.Event
	buffers []harness.Arena
	iota    sdk.Kernel
	// nextStep is nil unless the trial's variant has the work of an extension.
	nextStep func([]harness.Arena) harness.Step
	// held is set while a gate holds the program's streams.
	held bool
	// aliased is set if the first two buffers are two handles for the same bytes.
	aliased bool
	history []dataOp
	log     []string
}

// randomLocation returns one of a few locations, so that operations often meet.
func (p *dataProgram) randomLocation() location {
	return location{p.Rand.IntN(len(p.buffers)), harness.Pick[int64](p.Trial, 0, 0, 1, 4, 64, 256, small, small+2, 2*small)}
}

// randomSize returns one of a few sizes.
func (p *dataProgram) randomSize() int64 {
	return harness.Pick[int64](p.Trial, 1, 4, 12, 64, 256, small, small, dataSize)
}

// randomKind returns a kind, and favours those that are queued.
func (p *dataProgram) randomKind() opKind {
	return harness.Pick(p.Trial, opFill, opFill, opFill, opCopy, opCopy, opCopy, opLaunch, opLaunch, opWrite, opRead)
}

// echo returns op with a small change, or with none. The result need not be valid.
func (p *dataProgram) echo(op dataOp) dataOp {
	harness.Pick(p.Trial,
		func() {},
		func() {},
		func() { op.dst.offset += op.size },
		func() { op.dst.offset += op.size; op.src.offset += op.size },
		func() { op.dst.offset += op.size; op.pattern = p.Pattern() },
		func() { op.dst.offset += op.size; op.width = 1 << p.Rand.IntN(3) },
		func() {
			op.dst.offset += op.size
			op.src.offset += op.size
			op.src.buffer = p.Rand.IntN(len(p.buffers))
		},
		func() { op.dst.offset += op.size; op.dst.buffer = p.Rand.IntN(len(p.buffers)) },
		func() { op.dst.offset -= op.size },
		func() { op.dst.offset += op.size / 2 },
		func() { op.dst.buffer = p.Rand.IntN(len(p.buffers)) },
		func() { op.src.buffer = p.Rand.IntN(len(p.buffers)) },
		func() { op.dst, op.src = op.src, op.dst },
		func() { op.kind, op.dst, op.src = opCopy, p.randomLocation(), op.dst },
		func() { op.kind, op.dst, op.src = opCopy, location{op.dst.buffer, op.dst.offset + op.size}, op.dst },
		func() { op.kind, op.dst = p.randomKind(), op.src },
		func() { op.kind = p.randomKind() },
		func() { op.kind = p.randomKind() },
		func() { op.kind, op.size = p.randomKind(), p.randomSize() },
		func() { op.kind, op.size, op.src = opCopy, p.randomSize(), p.randomLocation() },
		func() { op.kind = opRead },
		func() { op.size = p.randomSize() },
		func() { op.pattern = p.Pattern() },
		func() { op.width = 1 << p.Rand.IntN(3) },
		func() { op.stream = p.Rand.IntN(len(p.streams)) },
	)()
	return op
}

// valid reports whether a host could send op to a backend: it is in range and aligned, and a copy does not overlap
// itself.
func (p *dataProgram) valid(op dataOp) bool {
	inside := func(at location) bool { return at.offset >= 0 && at.offset+op.size <= dataSize }
	if op.kind == opCopy {
		apart := (op.dst.buffer != op.src.buffer && (!p.aliased || op.dst.buffer+op.src.buffer != 1)) ||
			(op.dst.buffer != pinnedBuffer && max(op.dst.offset-op.src.offset, op.src.offset-op.dst.offset) >= op.size)
		return inside(op.dst) && inside(op.src) && apart
	}
	return inside(op.dst) && op.dst.buffer != pinnedBuffer &&
		(op.kind != opFill || (op.dst.offset|op.size)%int64(op.width) == 0) &&
		(op.kind != opLaunch || (p.iota != 0 && op.size == small && p.Aligned(op.dst.offset) == op.dst.offset))
}

// next returns a valid operation, usually an echo of a recent one. It is a write or a read only if mayBlock is set.
func (p *dataProgram) next(mayBlock bool) dataOp {
	if p.nextStep != nil && p.Rand.IntN(3) > 0 && (!p.held || !p.Work.LoadsLazily || !p.Info.Accelerator) {
		stream := harness.Pick(p.Trial, p.current, p.current, p.Rand.IntN(len(p.streams)))
		return dataOp{kind: opExtension, stream: stream, step: new(p.nextStep(p.buffers[:dataBuffers]))}
	}
	for {
		op := dataOp{p.randomKind(), p.current, p.randomLocation(), p.randomLocation(), p.randomSize(), p.Pattern(), 1 << p.Rand.IntN(3), nil}
		if len(p.history) > 0 && p.Rand.IntN(5) > 0 {
			op = p.echo(p.history[max(len(p.history)-harness.Pick(p.Trial, 1, 1, 1, 1, 2, 2, 3, 6), 0)])
			if p.Rand.IntN(4) == 0 {
				op = p.echo(op)
			}
		}
		if p.valid(op) && (mayBlock || op.kind < opWrite) {
			p.history = append(p.history, op)
			return op
		}
	}
}

// moveTo makes the stream with that index the current one, after making it follow the stream that was current.
func (p *dataProgram) moveTo(stream int) sdk.Stream {
	if stream != p.current {
		p.FollowThrough(p.streams[stream], p.streams[p.current], p.handoff)
		p.current = stream
	}
	return p.streams[stream]
}

// at returns size bytes of a buffer, and their mirror.
func (p *dataProgram) at(where location, size int64) harness.Arena {
	return p.buffers[where.buffer].Part(where.offset, size)
}

// issue runs op on the device. A read is compared with the mirror at once.
func (p *dataProgram) issue(op dataOp) {
	p.log = append(p.log, op.String())
	s, dst := p.moveTo(op.stream), p.at(op.dst, op.size)
	switch op.kind {
	case opFill:
		check.OK(p.Fill(s, dst.Region, op.pattern, op.width))
	case opCopy:
		check.OK(p.Copy(s, dst.Region, p.at(op.src, op.size).Region))
	case opLaunch:
		check.OK(p.Launch(s, probes.Iota(p.iota, dst.Region, op.pattern)))
	case opExtension:
		op.step.Queue(s)
	case opWrite:
		check.OK(p.Write(p.Ctx, s, dst.Region, sample.Noise(op.size, byte(op.pattern))))
	case opRead:
		got := sample.Unlike(dst.Mirror)
		check.OK(p.Read(p.Ctx, s, got, dst.Region))
		check.Same("what was read", got, dst.Mirror)
	}
}

// mirror runs op on the mirrors.
func (p *dataProgram) mirror(op dataOp) {
	switch dst := p.at(op.dst, op.size).Mirror; op.kind {
	case opFill:
		copy(dst, sample.Filled(op.size, op.pattern, op.width))
	case opCopy:
		copy(dst, p.at(op.src, op.size).Mirror)
	case opLaunch:
		copy(dst, probes.Counting(op.pattern))
	case opExtension:
		op.step.Mirror()
	case opWrite:
		copy(dst, sample.Noise(op.size, byte(op.pattern)))
	case opRead:
	}
}

// graph is a captured part of a data program. Its launch also applies its operations to the mirrors.
type graph struct{ launch, destroy func() }

// captureSome captures a few operations.
func (p *dataProgram) captureSome() graph {
	origin, ops, name := p.current, make([]dataOp, 1+p.Rand.IntN(8)), fmt.Sprint("graph ", len(p.log))
	p.log = append(p.log, "begin "+name)
	g, destroy := p.CaptureBriefly(p.streams[origin], func() {
		for i := range ops {
			ops[i] = p.next(false)
			p.issue(ops[i])
		}
		p.moveTo(origin)
	})
	p.log = append(p.log, "end "+name)
	launch := func() {
		p.log = append(p.log, fmt.Sprintf("launch %s on s%d", name, p.current))
		check.OK(p.LaunchGraph(p.streams[p.current], g))
		for _, op := range ops {
			p.mirror(op)
		}
	}
	return graph{launch, func() { p.log = append(p.log, "destroy "+name); destroy() }}
}

// run makes a few batches of operations, some of them behind a gate, and checks every buffer after most.
func (p *dataProgram) run(graphs bool) {
	var launchers []graph
	var pinned []byte
	p.buffers = sample.List(dataBuffers, func(i int) harness.Arena { return p.Arena(p.streams[0], dataSize, byte(i)) })
	if p.Has(sdk.CapDLPack|sdk.CapStableAddresses) && p.Work == nil && p.Allocate == nil && p.Rand.IntN(4) == 0 {
		p.log = append(p.log, "borrow b0 as b1")
		p.aliased, p.buffers[1] = true, harness.Arena{Region: p.Borrowed(p.Loan(p.buffers[0].Region), dataSize), Mirror: p.buffers[0].Mirror}
	}
	// A GPU need not keep two mappings of one memory in order within a batch of work.
	if p.Has(sdk.CapDurableMemory) && !p.Info.Accelerator && !p.aliased && p.Work == nil && p.Allocate == nil && p.Rand.IntN(4) == 0 {
		p.log = append(p.log, "open the file of b0 as b1")
		p.buffers[0].Region = p.Shareable(p.streams[0], p.buffers[0].Mirror)
		p.aliased, p.buffers[1] = true, harness.Arena{Region: p.Opened(p.Share(p.buffers[0].Region), dataSize), Mirror: p.buffers[0].Mirror}
	}
	if p.Has(sdk.CapPinnedMemory) {
		var r sdk.Region
		r, pinned = p.Pinned(dataSize)
		p.buffers = append(p.buffers, harness.Arena{Region: r, Mirror: slices.Clone(pinned)})
	}
	for batch := range 10 {
		if graphs && p.Rand.IntN(2) == 0 {
			launchers = append(launchers, p.captureSome())
			launchers[len(launchers)-1].launch()
		}
		open := func() {}
		p.held = p.Rand.IntN(2) == 0
		if p.held {
			p.log = append(p.log, "hold until the next check")
			open = p.Gate(p.streams[p.current])
		}
		for range 1 + p.Rand.IntN(10) {
			if len(launchers) > 0 && p.Rand.IntN(4) == 0 {
				harness.Pick(p.Trial, launchers...).launch()
				continue
			}
			op := p.next(!p.held)
			p.issue(op)
			p.mirror(op)
		}
		open()
		p.held = false
		if batch%3 == 1 {
			continue
		}
		p.log = append(p.log, "check")
		for i, b := range p.buffers[:dataBuffers] {
			p.Expect(p.streams[p.current], fmt.Sprint("b", i), b.Region, b.Mirror)
		}
		if i := p.Rand.IntN(4); i < len(launchers) {
			launchers[i].destroy()
			launchers = slices.Delete(launchers, i, i+1)
		}
		if pinned != nil {
			check.Same(fmt.Sprint("the pinned b", pinnedBuffer), pinned, p.buffers[pinnedBuffer].Mirror)
			copy(pinned, p.Scramble(p.buffers[pinnedBuffer].Mirror))
		}
	}
}

// explain calls run, which runs the program with that number. If it fails, the message gets the seed and the last steps
// in log.
func explain(t *harness.Trial, number int, log *[]string, run func()) {
	seen := check.Catch(run)
	check.That(seen == "", "%s, in program %d of seed %d, which ended:\n%s",
		seen, number, t.Seed, strings.Join((*log)[max(len(*log)-25, 0):], "\n"))
}

// runData runs data programs, with or without graphs.
func runData(t *harness.Trial, graphs bool) {
	t.OpenWindow(dataSize)
	iota := t.OptionalIota()
	var nextStep func([]harness.Arena) harness.Step
	if t.Work != nil {
		nextStep = t.Work.Steps(t, t.Stream())
	}
	for number := range t.Rounds(6, map[bool]int{true: 160, false: 60}[t.Work == nil]) {
		t.Apart("wrong data", func(t *harness.Trial) {
			chosen := t.Variant
			streams := sample.List(3, func(int) sdk.Stream { t.Vary(chosen); return t.Stream() })
			p := &dataProgram{Trial: t, streams: streams, handoff: t.Event(), iota: iota, nextStep: nextStep}
			explain(t, number, &p.log, func() { p.run(graphs) })
		})
	}
}

// runBacklog queues hundreds of operations before any can run, behind a gate and then in a graph. Each has buffers of its
// own, so none hides what another did. A backend that keeps their arguments in a ring runs some with those of others.
func runBacklog(t *harness.Trial) {
	const stride = (dataBuffers + 1) * dataSize
	s, count := t.Stream(), min(t.Length(20, 280), t.QueueDepth(4*280)/4-1)
	p := &dataProgram{Trial: t, streams: []sdk.Stream{s}, iota: t.OptionalIota()}
	if t.Work != nil {
		p.nextStep = t.Work.Steps(t, s)
	}
	all := t.Arena(s, int64(count)*stride, 1)
	pinned := all
	if t.Has(sdk.CapPinnedMemory) {
		r, bytes := t.Pinned(all.Size)
		copy(bytes, all.Mirror)
		pinned = harness.Arena{Region: r, Mirror: slices.Clone(bytes)}
	}
	queue := func() {
		for i := range int64(count) {
			p.buffers = sample.List(dataBuffers, func(b int) harness.Arena { return all.Part(i*stride+int64(b)*dataSize, dataSize) })
			p.buffers = append(p.buffers, pinned.Part(i*stride+dataBuffers*dataSize, dataSize))
			op := p.next(false)
			p.issue(op)
			p.mirror(op)
		}
	}
	expect := func(what string) {
		t.Expect(s, what, all.Region, all.Mirror)
		t.Apart("in pinned memory", func(t *harness.Trial) {
			copied := t.Memory(pinned.Size)
			check.OK(t.Copy(s, copied, pinned.Region))
			t.Expect(s, what, copied, pinned.Mirror)
		})
	}
	open := t.Gate(s)
	p.held = true
	queue()
	p.held = false
	open()
	expect("the memory after a backlog")
	if t.Has(sdk.CapCapture) {
		t.RunAsGraph(s, queue)
		expect("the memory after a long graph")
	}
}

// Data checks the bytes that random operations leave.
var Data = []harness.Case{
	harness.Rule("backend.program.data", harness.Core,
		"Random programs of operations that resemble each other leave every byte as a model says.", func(t *harness.Trial) {
			runData(t, false)
		}),
	harness.Rule("backend.program.backlog", harness.Core,
		"Hundreds of random operations that wait behind a gate, or in a graph, each run with their own arguments.", runBacklog),
	harness.Rule("backend.program.graphs", sdk.CapCapture,
		"Random programs that capture and launch graphs leave every byte as a model says.", func(t *harness.Trial) {
			runData(t, true)
		}),
}

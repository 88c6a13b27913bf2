package model_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// worker is one goroutine's part of a program. All its work is in one order, on whichever stream is current.
type worker struct {
	*program
	*rand.Rand
	t      *testing.T
	number uint64
	log    []string

	// A loss ends these.
	device       *host.Device
	stream, side *host.Stream
	kernels      map[string]*host.Kernel
	pool         *host.GraphPool
	memories     []*memory
	graphs       []graph

	// The durable memory outlasts losses. unconfirmed has the streams whose writes to it have not been seen to finish.
	durable     *host.Durable
	lasting     memory
	unconfirmed map[*host.Stream]bool
}

type graph struct {
	*host.Graph
	operations []operation
}

// lost is what a worker panics with to leave its step when the device is lost.
type lost struct{}

func newWorker(t *testing.T, p *program, seed, number uint64) *worker {
	return &worker{program: p, Rand: rand.New(rand.NewPCG(seed, number)), t: t, number: number}
}

func (w *worker) note(format string, args ...any) {
	w.log = append(w.log, fmt.Sprintf(format, args...))
}

func (w *worker) fatal(format string, args ...any) {
	w.t.Errorf("worker %d: %s, after:\n%s", w.number, fmt.Sprintf(format, args...), strings.Join(w.log[max(len(w.log)-25, 0):], "\n"))
	runtime.Goexit()
}

// check reports whether a call has succeeded. It ends the worker at an error that is not excused.
func (w *worker) check(err error, excused bool) bool {
	switch {
	case err != nil && w.loses && errors.Is(err, sdk.ErrDeviceLost):
		panic(lost{})
	case err != nil && (!excused || !errors.Is(err, sdk.ErrWorkFailed)):
		w.fatal("%v", err)
	}
	return err == nil
}

func (w *worker) ok(err error) { w.check(err, false) }

func get[T any](v T, err error) func(*worker) T { return func(w *worker) T { w.ok(err); return v } }

func (w *worker) run() {
	for step := 0; step < steps; {
		w.untilLost(func() {
			for w.open(); step < steps; step++ {
				w.step()
			}
			for _, m := range w.memories {
				w.read(m.whole())
			}
		})
	}
	w.ok(w.durable.Close())
}

func (w *worker) untilLost(life func()) {
	defer func() {
		if cause := recover(); cause != nil && cause != (lost{}) {
			panic(cause)
		}
	}()
	life()
}

// open begins a life of the device.
func (w *worker) open() {
	w.note("open")
	for i := 0; len(w.unconfirmed) > 0 && i < len(w.lasting.words); i++ {
		w.lasting.words[i].fate = max(w.lasting.words[i].fate, suspect)
	}
	w.unconfirmed = map[*host.Stream]bool{}
	w.device = get(w.runtime.Device(w.t.Context(), "cpu"))(w)
	w.stream, w.side, w.pool = get(w.device.NewStream(nil))(w), get(w.device.NewStream(nil))(w), w.device.NewGraphPool()
	module := get(w.device.LoadModule(w.t.Context(), sdk.Source{Format: sdk.FormatBuiltin, Code: []byte("model")}))(w)
	w.kernels, w.graphs = map[string]*host.Kernel{}, nil
	for name, params := range map[string][]sdk.Param{
		"increment": {sdk.InOut(dlpack.Uint32)}, "mark": {sdk.Out(dlpack.Uint32)}, "spoil": {sdk.Out(dlpack.Uint32)}, "fault": nil,
	} {
		w.kernels[name] = get(module.Kernel(name, params...))(w)
	}
	if w.durable == nil {
		w.durable, w.lasting.words = get(w.device.AllocDurable(4*8))(w), slices.Repeat([]word{{fate: unknown}}, 8)
	}
	w.lasting.buffer, w.memories = get(w.durable.Attach(w.device))(w), []*memory{&w.lasting}
	w.read(w.lasting.whole())
	for range 3 {
		w.adopt(w.allocate(w.stream.Alloc))
	}
}

func (w *worker) step() {
	switch w.IntN(20) {
	case 0:
		w.switchStream()
	case 1:
		w.adopt(w.allocate(w.device.Alloc))
	case 2:
		w.resize(w.pick())
	case 3, 4:
		w.capture()
	case 5, 6, 7, 8:
		w.replay()
	case 9:
		w.note("synchronize the device")
		w.check(w.device.Synchronize(w.t.Context()), w.fails) // It may take another worker's failure.
	case 10, 11, 12, 13:
		w.read(w.part(w.pick()))
	case 14:
		if w.loses && w.IntN(4) == 0 && w.losses.Add(1) <= 2 {
			w.note("fault")
			w.ok(w.stream.Launch(w.kernels["fault"], host.Threads(1)))
		}
	default:
		w.do(w.operation(w.pick(), w.pick()))
	}
}

func (w *worker) pick() *memory { return w.memories[w.IntN(len(w.memories))] }

func (w *worker) part(m *memory) span {
	first := w.IntN(len(m.words))
	return []span{m.whole(), {m, first, 1 + w.IntN(len(m.words)-first)}}[w.IntN(2)]
}

// allocate returns a memory whose words are not written yet. Few sizes make the allocator reuse its blocks.
func (w *worker) allocate(alloc func(int64) (*host.Buffer, error)) *memory {
	count := 4 << w.IntN(2)
	return &memory{buffer: get(alloc(4 * int64(count)))(w), words: slices.Repeat([]word{{fate: unknown}}, count)}
}

// adopt fills a new memory, and closes an old one if there are many. A graph keeps what it uses.
func (w *worker) adopt(m *memory) {
	w.do(w.fill(m.whole()))
	if w.memories = append(w.memories, m); len(w.memories) > 6 {
		w.ok(w.memories[1].buffer.Close())
		w.memories = slices.Delete(w.memories, 1, 2)
	}
}

func (w *worker) fill(out span) operation {
	value := w.Uint32() >> 8
	queue := func(s *host.Stream) error {
		return s.Fill(out.bytes(), binary.NativeEndian.AppendUint32(nil, value)...)
	}
	return operation{name: "fill", queue: queue, out: out, result: func(int) word { return word{value: value} }}
}

func (w *worker) copy(to, from *memory) operation {
	out, in := w.part(to), w.part(from)
	out.count = min(out.count, in.count)
	in.count = out.count
	return operation{"copy", func(s *host.Stream) error { return s.Copy(out.bytes(), in.bytes()) }, in, out,
		func(i int) word { return in.cells()[i] }}
}

func (w *worker) launch(name string, in, out span, result func(i int) word) operation {
	arg := out.bytes().Arg()
	return operation{name, func(s *host.Stream) error { return s.Launch(w.kernels[name], host.Threads(1), arg) }, in, out, result}
}

// operation draws work that writes a, and may read b.
func (w *worker) operation(a, b *memory) operation {
	switch out, kind := w.part(a), w.IntN(8); {
	case kind < 3 && a != b:
		return w.copy(a, b)
	case kind < 5:
		return w.launch("increment", out, out, func(i int) word { return word{out.cells()[i].value + 1, out.cells()[i].fate} })
	case kind == 5 && w.fails:
		return w.launch("spoil", span{}, out, func(int) word { return word{fate: spoiled} })
	default:
		return w.fill(out)
	}
}

func (w *worker) do(op operation) {
	w.note("%s %p[%d:+%d] from %p[%d:]", op.name, op.out.memory, op.out.first, op.out.count, op.in.memory, op.in.first)
	w.submit(func() error { return op.queue(w.stream) }, op)
}

// submit calls queue, which queues the operations as one, and applies them to the model unless they are refused.
func (w *worker) submit(queue func() error, operations ...operation) {
	mayBeRefused := slices.ContainsFunc(operations, func(op operation) bool { return op.reads() != sound })
	err := queue()
	for _, op := range operations {
		if op.out.memory == &w.lasting {
			w.unconfirmed[w.stream] = true
		}
		for i := 0; errors.Is(err, sdk.ErrDeviceLost) && i < op.out.count; i++ {
			op.out.cells()[i].fate = unknown
		}
	}
	if !w.check(err, mayBeRefused && (w.fails || w.loses)) {
		w.note("refused: %v", err)
		return
	}
	for _, op := range operations {
		op.apply()
	}
}

// switchStream goes on in another stream, and closes the old one, perhaps with a failure that nobody has heard of.
// The first worker also uses the default stream, which the calls that name no stream would otherwise take.
func (w *worker) switchStream() {
	old, next := w.stream, w.device.DefaultStream()
	if w.number > 0 || old == next {
		next = get(w.device.NewStream(nil))(w)
	}
	w.note("switch streams")
	w.ok(next.WaitStream(old))
	if w.stream = next; old != w.device.DefaultStream() {
		w.check(old.Close(), w.fails)
	}
}

func (w *worker) resize(m *memory) {
	if m == &w.lasting {
		return
	}
	count := 1 + w.IntN(len(m.words))
	w.note("resize %p to %d", m, count)
	resized, err := m.buffer.Resize(4 * int64(count))
	if w.check(err, m.whole().worst() != sound) {
		next := &memory{buffer: resized, words: make([]word, count)}
		operation{in: span{m, 0, count}, out: next.whole(), result: func(i int) word { return m.words[i] }}.apply()
		m.moved, w.memories[slices.Index(w.memories, m)] = true, next
		w.note("it is %p", next)
	}
}

// capture makes a graph, with temporaries and with buffers that stay open. Meanwhile it makes calls that name no stream.
func (w *worker) capture() {
	w.note("capture")
	if w.IntN(2) == 0 {
		w.ok(w.stream.BeginCapture())
	} else {
		w.ok(w.stream.BeginCaptureIn(w.pool))
	}
	var g graph
	var kept, beside []*memory
	add := func(operations ...operation) {
		for _, op := range operations {
			w.note("  %s %p[%d:+%d] from %p[%d:]", op.name, op.out.memory, op.out.first, op.out.count, op.in.memory, op.in.first)
			w.ok(op.queue(w.stream))
			g.operations = append(g.operations, op)
		}
	}
	for range 1 + w.IntN(6) {
		switch m := w.pick(); w.IntN(7) {
		case 0, 1:
			temporary := w.allocate(w.stream.Alloc)
			add(w.fill(temporary.whole()), w.operation(temporary, w.pick()), w.copy(m, temporary))
			w.ok(temporary.buffer.Close())
		case 2:
			input := w.allocate(w.stream.Alloc)
			kept = append(kept, input)
			add(w.copy(m, input))
		case 3:
			kept = append(kept, w.partlyWritten(add))
		case 4:
			fresh := w.allocate(w.device.Alloc)
			fill := w.fill(fresh.whole())
			w.submit(func() error { return fill.queue(w.side) }, fill)
			w.check(w.side.Synchronize(w.t.Context()), w.fails)
			beside = append(beside, fresh)
		case 5:
			if !g.uses(func(used *memory) bool { return used == m }) {
				w.resize(m)
			}
		default:
			add(w.operation(m, w.pick()))
		}
	}
	g.Graph = get(w.stream.EndCapture())(w)
	w.memories = append(w.memories, beside...)
	for _, m := range kept {
		w.adopt(m)
	}
	if w.graphs = append(w.graphs, g); len(w.graphs) > 3 {
		w.ok(w.graphs[0].Close())
		w.graphs = w.graphs[1:]
	}
}

// partlyWritten returns a memory of which the graph writes one word, through an argument that claims all of it.
// The host takes that claim for an overwrite, so the other words can no longer be known as spoiled.
func (w *worker) partlyWritten(add func(...operation)) *memory {
	m := w.allocate(w.stream.Alloc)
	add(w.launch("mark", span{}, m.whole(), func(i int) word {
		if i == 0 {
			return word{value: mark}
		} else if m.words[i].fate != sound {
			return word{fate: unknown}
		}
		return m.words[i]
	}))
	return m
}

func (g graph) uses(match func(*memory) bool) bool {
	return slices.ContainsFunc(g.operations,
		func(op operation) bool { return match(op.out.memory) || (op.in.memory != nil && match(op.in.memory)) })
}

func (w *worker) replay() {
	if len(w.graphs) == 0 {
		return
	}
	i := w.IntN(len(w.graphs))
	g := w.graphs[i]
	if w.note("replay %d of %d", i, len(w.graphs)); !g.uses(func(m *memory) bool { return m.moved }) {
		w.submit(func() error { return w.stream.Replay(g.Graph) }, g.operations...)
	} else if err := w.stream.Replay(g.Graph); err == nil {
		w.fatal("a graph whose buffer has moved was replayed")
	} else if !strings.Contains(err.Error(), "Resize") {
		w.check(err, w.fails)
	}
}

// read checks a download. A stream reports a failure once, also one that it has only waited for. So sound words may be
// refused at first, and must come at the second try.
func (w *worker) read(s span) {
	w.note("read %p[%d:+%d]", s.memory, s.first, s.count)
	if w.IntN(2) == 0 && w.check(w.stream.Synchronize(w.t.Context()), w.fails) {
		delete(w.unconfirmed, w.stream)
	}
	got := make([]byte, 4*s.count)
	download := func(excused bool) bool { return w.check(w.stream.Download(w.t.Context(), got, s.bytes()), excused) }
	damaged := s.worst() != sound && (w.fails || w.loses)
	shared := w.fails && w.stream == w.device.DefaultStream() // It stands in for other workers' closed streams at any time.
	if !download(w.fails || damaged) && !download(damaged || shared) {
		w.reads.refused.Add(1)
		return
	}
	for i, want := range s.cells() {
		if value := binary.NativeEndian.Uint32(got[4*i:]); want.fate == spoiled || (want.fate != unknown && value != want.value) {
			w.fatal("word %d is %#x, and the model has %+v", s.first+i, value, want)
		}
	}
	w.reads.right.Add(1)
}

package hostapi

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

const (
	programStreams = 3
	programBuffers = 4
	programLength  = 60
	programCount   = 6
)

type action int

const (
	doFill action = iota
	doCopy
	doRealloc
	doHold
	doRelease
	doCheck
	doGraph
)

// step is one intent. The model adds the waits that it needs, so any part of a
// program is a correct program too, which makes shrinking simple.
type step struct {
	action           action
	stream, dst, src int
	value            byte
}

func (s step) String() string {
	return fmt.Sprintf([...]string{
		doFill: "fill b%[2]d with %[4]d on s%[1]d", doCopy: "copy b%[3]d to b%[2]d on s%[1]d",
		doRealloc: "replace b%[2]d and fill it with %[4]d on s%[1]d",
		doHold:    "hold s%[1]d", doRelease: "release s%[1]d", doCheck: "check b%[2]d on s%[1]d",
		doGraph: "capture a copy of b%[3]d to b%[2]d and replay it on s%[1]d",
	}[s.action], s.stream, s.dst, s.src, s.value)
}

func randomProgram(rng *rand.Rand, graphs bool) []step {
	menu := []action{doFill, doFill, doCopy, doCopy, doCopy, doCopy, doRealloc, doHold, doHold, doRelease, doCheck}
	if graphs {
		menu = append(menu, doGraph, doGraph)
	}
	program := make([]step, programLength)
	for i := range program {
		dst := rng.IntN(programBuffers)
		program[i] = step{
			menu[rng.IntN(len(menu))], rng.IntN(programStreams), dst, (dst + 1 + rng.IntN(programBuffers-1)) % programBuffers, byte(i + 1),
		}
	}
	return program
}

// vector counts, for each stream, the operations that something comes after.
type vector [programStreams]int

// model runs a program with only the waits that happens-before demands. Every
// legal order then gives the values of running it step by step.
type model struct {
	*hostTrial
	streams [programStreams]*host.Stream
	clocks  [programStreams]vector
	gates   [programStreams][]func()
	event   *host.Event
	buffers [programBuffers]modelBuffer
}

type modelBuffer struct {
	*host.Buffer
	value         byte
	written, read vector
}

func (m *model) follow(s int, needed vector) {
	for other, n := range needed {
		if n > m.clocks[s][other] {
			check.OK(m.event.Record(m.streams[other]))
			check.OK(m.streams[s].Wait(m.event))
			for i, n := range m.clocks[other] {
				m.clocks[s][i] = max(m.clocks[s][i], n)
			}
		}
	}
}

// use orders the next operation of stream s, which writes dst and reads src.
func (m *model) use(s int, dst, src *modelBuffer) {
	m.clocks[s][s]++
	if src != nil {
		m.follow(s, src.written)
		src.read[s] = m.clocks[s][s]
	}
	if dst != nil {
		m.follow(s, dst.written)
		m.follow(s, dst.read)
		dst.written, dst.read = vector{}, vector{}
		dst.written[s] = m.clocks[s][s]
	}
}

func (m *model) release(s int) {
	for _, open := range m.gates[s] {
		open()
	}
	m.gates[s] = nil
}

func (m *model) do(st step) {
	s, dst, src := m.streams[st.stream], &m.buffers[st.dst], &m.buffers[st.src]
	switch st.action {
	case doRealloc:
		if dst.Buffer != nil {
			check.OK(dst.Close())
		}
		// It comes from another stream's cache, so the allocator must order it.
		*dst = modelBuffer{Buffer: m.buffer(m.streams[st.src%programStreams], small)}
		fallthrough
	case doFill:
		m.use(st.stream, dst, nil)
		check.OK(s.Fill(dst.Buffer, st.value))
		dst.value = st.value
	case doCopy, doGraph:
		m.use(st.stream, dst, src)
		dst.value = src.value
		if st.action == doCopy {
			check.OK(s.Copy(dst.Buffer, src.Buffer))
			return
		}
		g := m.capture(s, func() { check.OK(s.Copy(dst.Buffer, src.Buffer)) })
		check.OK(s.Replay(g))
	case doHold:
		m.gates[st.stream] = append(m.gates[st.stream], m.gate(s))
	case doRelease:
		m.release(st.stream)
	case doCheck:
		// The checked stream goes first, to run ahead of the others if it can.
		m.use(st.stream, nil, dst)
		for i := range programStreams {
			m.release((st.stream + i) % programStreams)
		}
		m.expect(s, fmt.Sprintf("b%d", st.dst), dst.Buffer, sample.Repeat(small, dst.value))
	}
}

// runProgram returns what went wrong, or "".
func runProgram(t *harness.Trial, program []step) string {
	return t.Child().Run(func(t *harness.Trial) {
		m := &model{hostTrial: onHost(t)}
		m.event = m.hostTrial.event()
		for i := range m.streams {
			m.streams[i] = m.stream()
		}
		var first, last []step
		for i := range programBuffers {
			first, last = append(first, step{action: doRealloc, dst: i}), append(last, step{action: doCheck, dst: i})
		}
		for _, st := range slices.Concat(first, program, last) {
			m.do(st)
		}
	})
}

// shrink drops runs of steps, ever shorter ones, for as long as the program still fails.
func shrink(t *harness.Trial, program []step, seen string) ([]step, string) {
	for size := len(program) / 2; size > 0; size /= 2 {
		for at := 0; at < len(program); {
			shorter := slices.Delete(slices.Clone(program), at, min(at+size, len(program)))
			failure := runProgram(t, shorter)
			switch {
			case t.Ctx.Err() != nil:
				return program, seen
			case failure != "":
				program, seen = shorter, failure
			default:
				at += size
			}
		}
	}
	return program, seen
}

func randomPrograms(graphs bool) func(*harness.Trial) {
	return func(t *harness.Trial) {
		for n := range uint64(programCount) {
			program := randomProgram(rand.New(rand.NewPCG(t.Seed, n)), graphs)
			if seen := runProgram(t, program); seen != "" {
				program, seen = shrink(t, program, seen)
				var listing strings.Builder
				for _, st := range program {
					listing.WriteString("\n  " + st.String())
				}
				check.Failf("%s\nprogram %d of seed %d, shrunk to %d steps:%s", seen, n, t.Seed, len(program), listing.String())
			}
		}
	}
}

var Programs = []harness.Case{
	harness.Rule("host.program.streams", harness.Core,
		"Random programs of streams, events, copies and frees give what happens-before says.", randomPrograms(false)),
	harness.Rule("host.program.graphs", sdk.CapCapture,
		"Random programs that also capture and replay graphs give what happens-before says.", randomPrograms(true)),
}

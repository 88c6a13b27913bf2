package model_test

import "github.com/backplane/backplane/host"

// fate says what reading a word may give. A later one is worse, and work passes the worst that it reads on.
type fate int

const (
	// sound words must be read as their value.
	sound fate = iota
	// suspect words may be refused as well. The host does not know which input of an operation went to which output.
	suspect
	// unknown words may be anything. Their write met a loss at its very call.
	unknown
	// spoiled words must be refused.
	spoiled
)

// mark is what the kernel of that name writes to the first word alone.
const mark = 0x3A4C

type word struct {
	value uint32
	fate  fate
}

// memory is a buffer with the words that it must hold.
type memory struct {
	buffer *host.Buffer
	words  []word
	// moved is set once Resize has replaced the buffer.
	moved bool
}

// span is some words of a memory.
type span struct {
	*memory
	first, count int
}

func (m *memory) whole() span { return span{m, 0, len(m.words)} }

func (s span) cells() []word { return s.words[s.first:][:s.count] }

func (s span) bytes() host.Span { return s.buffer.Span(4*int64(s.first), 4*int64(s.count)) }

func (s span) worst() (worst fate) {
	for _, w := range s.cells() {
		worst = max(worst, w.fate)
	}
	return worst
}

// operation is queued work, together with its effect on the model.
type operation struct {
	name  string
	queue func(*host.Stream) error
	// It reads in, which may be empty, and writes out. result returns word i of out.
	in, out span
	result  func(i int) word
}

func (op operation) reads() fate {
	if op.in.memory == nil {
		return sound
	}
	return op.in.worst()
}

func (op operation) apply() {
	least := min(op.reads(), suspect)
	for i := range op.out.count {
		w := op.result(i)
		op.out.cells()[i] = word{w.value, max(w.fate, least)}
	}
}

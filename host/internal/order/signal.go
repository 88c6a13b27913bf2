package order

import (
	"maps"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/lock"
)

// signals has the positions of one device that a callback has shown the program to be passed.
//
// A program may take a callback as its sign that some memory is written, and go on to use that memory with no wait.
// The host must then find out whether the work before the callback has failed. A storage knows which streams have
// written it, but not which streams have written the same bytes through another import. So a use of memory that other
// libraries know polls the signals of every device that has that memory.
type signals struct {
	// any is set while latest has an entry.
	any atomic.Bool
	// mu guards latest, which has the number of each stream's latest signal that has not been polled yet.
	mu     lock.Mutex[lock.Leaf]
	latest map[*Stream]uint64
}

// signal says that a callback is about to show the program that the stream has passed p. It does not block.
func (p Position) signal() {
	if p.Finished() {
		return
	}
	l := &p.Stream.Device.signals
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.latest == nil {
		l.latest = map[*Stream]uint64{}
	}
	l.latest[p.Stream] = max(l.latest[p.Stream], p.Seq)
	l.any.Store(true)
}

// dropUpTo forgets the signal of p's stream, unless that signal is for a later position than p.
func (l *signals) dropUpTo(p Position) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.latest[p.Stream] <= p.Seq {
		delete(l.latest, p.Stream)
		l.any.Store(len(l.latest) > 0)
	}
}

// poll lets the device's journal learn of any failure before a signal. A signal stays listed until it has been
// polled, so that a second caller cannot get ahead of the first.
func (l *signals) poll() {
	if !l.any.Load() {
		return
	}
	l.mu.Lock()
	all := maps.Clone(l.latest)
	l.mu.Unlock()
	for s, seq := range all {
		p := Position{s, seq}
		if !p.Finished() {
			p.poll()
		}
		l.dropUpTo(p)
	}
}

package order

import (
	"maps"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/lock"
)

// A program may take a callback as its sign that some memory is written, and go on to read that memory with no wait.
// The host must then find out whether the work before the callback has failed. A storage knows which streams have
// written it, but not which have written the same bytes through another import. So the callbacks that have run are
// listed here, for the whole process, and a read of memory that other libraries know looks into all of them.
var signals struct {
	// any is set while latest has an entry.
	any atomic.Bool
	// mu guards latest, which has for each stream the position before its latest callback that has run.
	mu     lock.Mutex[lock.Leaf]
	latest map[*Stream]uint64
}

// signal says that a callback is about to show the program that the stream has passed p. It does not block.
func (p Position) signal() {
	signals.mu.Lock()
	defer signals.mu.Unlock()
	if p.Stream.Device.Instance.Err() != nil {
		return // Nothing would take the entry out again.
	}
	if signals.latest == nil {
		signals.latest = map[*Stream]uint64{}
	}
	signals.latest[p.Stream] = p.Seq
	signals.any.Store(true)
}

// dropSignalsUpTo forgets the signal of p's stream, unless that signal is for a later position than p.
func (p Position) dropSignalsUpTo() {
	signals.mu.Lock()
	defer signals.mu.Unlock()
	if signals.latest[p.Stream] <= p.Seq {
		delete(signals.latest, p.Stream)
		signals.any.Store(len(signals.latest) > 0)
	}
}

// hearOfSignals lets the journals learn of any failure before a callback that has run. It does nothing unless the bytes
// of r may have a second storage.
func (r *Resource) hearOfSignals() {
	if !signals.any.Load() || !r.Ledger.Published() {
		return
	}
	signals.mu.Lock()
	all := maps.Clone(signals.latest)
	signals.mu.Unlock()
	for s, seq := range all {
		p := Position{s, seq}
		if !p.Finished() {
			p.poll()
		}
		p.dropSignalsUpTo()
	}
}

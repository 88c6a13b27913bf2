package order

import (
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/ref"
)

// resource is something that queued work uses: memory, a module or a graph. It is destroyed
// only when its last reference is gone and that work has finished.
type resource struct {
	refs ref.Count
	// inherited is the work of the memory's previous owners, on the stream that it was cached
	// for. Any other stream must wait for that work before its first use.
	inherited position
	// strayed is set once a stream other than that one has used it.
	strayed atomic.Bool
	// producer is the stream that wrote last, in a capture or not.
	producer atomic.Pointer[Stream]
	// access is an [access].
	access atomic.Uint32

	// mu guards uses and index.
	mu   lock.Mutex[lock.Leaf]
	uses []use
	// index finds a stream's entry in uses. It is nil while there are few.
	index map[*Stream]int
}

// use is one stream's latest operation on a resource, and the number of its latest write.
type use struct {
	position
	wrote uint64
}

// Retain adds a reference for a caller that has one.
func (r *resource) Retain() { r.refs.Retain() }

// TryRetain adds a reference, unless the handle is closed.
func (r *resource) TryRetain() bool { return r.refs.TryRetain() }

func (r *resource) setProducer(s *Stream) {
	if r.producer.Load() != s { // Looking first spares an atomic store, which is slow.
		r.producer.Store(s)
	}
}

// onlyOn reports whether all work on r, its previous owners' too, is on s.
func (r *resource) onlyOn(s *Stream) bool { return r.inherited.stream == s && !r.strayed.Load() }

// note remembers that the operation at p uses r.
func (r *resource) note(p position, writes bool) {
	if p.stream != r.inherited.stream && !r.strayed.Load() {
		r.strayed.Store(true)
	}
	r.mu.Lock()
	u := r.useLocked(p.stream)
	u.seq = max(u.seq, p.seq)
	if writes {
		u.wrote = max(u.wrote, p.seq)
		r.setProducer(p.stream)
	}
	r.mu.Unlock()
}

func (r *resource) useLocked(s *Stream) *use {
	if r.index == nil {
		for i := range r.uses {
			if r.uses[i].stream == s {
				return &r.uses[i]
			}
		}
	} else if i, ok := r.index[s]; ok {
		return &r.uses[i]
	}
	if len(r.uses) == cap(r.uses) {
		r.compactLocked()
	}
	if r.index != nil {
		r.index[s] = len(r.uses)
	}
	r.uses = append(r.uses, use{position: position{stream: s}})
	return &r.uses[len(r.uses)-1]
}

// compactLocked drops finished uses, so that the list is about as long as the streams at work. It
// leaves room for as many again, which keeps the cost of adding one flat.
func (r *resource) compactLocked() {
	const few = 8
	r.uses = slices.DeleteFunc(r.uses, use.needsNoWait)
	r.uses, r.index = slices.Grow(r.uses, len(r.uses)), nil
	if len(r.uses) >= few {
		r.index = make(map[*Stream]int, cap(r.uses))
		for i, u := range r.uses {
			r.index[u.stream] = i
		}
	}
}

// pending appends to dst the positions of the work on r that is not over.
func (r *resource) pending(dst []position, over func(position) bool) []position {
	if !r.inherited.finished() {
		dst = append(dst, r.inherited)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, u := range r.uses {
		if !over(u.position) {
			dst = append(dst, u.position)
		}
	}
	return dst
}

// pendingWrites appends to dst the positions of the writes to r that are not known to have finished.
func (r *resource) pendingWrites(dst []position) []position {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, u := range r.uses {
		if p := (position{u.stream, u.wrote}); !p.finished() {
			dst = append(dst, p)
		}
	}
	return dst
}

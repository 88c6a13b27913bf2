package host

import (
	"sync"
	"sync/atomic"
)

// resource is something that queued work uses: memory, a module or a graph. It
// is released only when its last reference is gone and that work has finished.
type resource struct {
	refs atomic.Int32
	// inherited is the work of the memory's previous owners, on the stream that it
	// was cached for. Any other stream must wait for that work before its first use.
	inherited position

	// producer is the stream that wrote last, in a capture or not.
	producer atomic.Pointer[queue]
	// strayed is set once a stream other than the inherited one has used it.
	strayed atomic.Bool

	mu   sync.Mutex
	uses []use
}

func (r *resource) setProducer(q *queue) {
	if r.producer.Load() != q { // A store costs as much as a lock.
		r.producer.Store(q)
	}
}

// onlyOn reports whether all work on r, its previous owners' too, is on q.
func (r *resource) onlyOn(q *queue) bool { return r.inherited.q == q && !r.strayed.Load() }

// use is one stream's latest operation on a resource, and its latest write.
type use struct {
	position
	wrote uint64
}

// holder is a reference to a resource that knows how to give it up.
type holder interface {
	release()
}

// access is one resource of an operation.
type access struct {
	resource *resource
	holder   holder
	writes   bool
}

func (r *resource) note(q *queue, seq uint64, writes bool) {
	if q != r.inherited.q && !r.strayed.Load() {
		r.strayed.Store(true)
	}
	r.mu.Lock()
	u := r.useOf(q)
	u.seq = max(u.seq, seq)
	if writes {
		u.wrote = max(u.wrote, seq)
		r.setProducer(q)
	}
	r.mu.Unlock()
}

func (r *resource) useOf(q *queue) *use {
	for i := range r.uses {
		if r.uses[i].q == q {
			return &r.uses[i]
		}
	}
	// Reusing a finished entry keeps the list as short as the streams at work.
	for i := range r.uses {
		if u := &r.uses[i]; u.done() {
			*u = use{position: position{q: q}}
			return u
		}
	}
	r.uses = append(r.uses, use{position: position{q: q}})
	return &r.uses[len(r.uses)-1]
}

func (p position) done() bool { return p.q == nil || p.seq <= p.q.finished.Load() }

// unfinished appends the positions of the work that may still use r.
func (r *resource) unfinished(dst []position) []position {
	if !r.inherited.done() {
		dst = append(dst, r.inherited)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, u := range r.uses {
		if !u.done() {
			dst = append(dst, u.position)
		}
	}
	return dst
}

// fence orders q after the previous owners of the memory that it is about to use.
func (q *queue) fence(accesses []access) error {
	for _, a := range accesses {
		if p := a.resource.inherited; p.q != q && !p.done() {
			if err := q.fenceSlow(p); err != nil {
				return err
			}
		}
	}
	return nil
}

func (q *queue) fenceSlow(p position) error {
	if err := q.dev.enter(); err != nil {
		return err
	}
	defer q.dev.exit()
	switch c, err := q.capturing(); {
	case err != nil:
		return err
	case c == nil:
		return q.follow(p.q, p.seq)
	case c.foreign == 0 || p.q.capture.Load() == c:
		return nil // Each replay is fenced, or the graph's owner orders its own streams.
	}
	return p.q.await(q.dev.inst.ctx, p.seq) // A foreign graph is replayed without us.
}

// whenIdle calls done once the work that uses r has finished, which may be now.
// r has no references left.
func (d *Device) whenIdle(r *resource, done func()) {
	var buf [4]position
	d.after(r.unfinished(buf[:0]), done)
}

// after calls done once the streams have passed the positions and no capture is
// in progress.
func (d *Device) after(positions []position, done func()) {
	c := newCountdown(func() {
		if d.captures.Load() > 0 {
			d.reclaimer.postOutsideCapture(done)
		} else {
			done()
		}
	})
	for _, p := range positions {
		c.left.Add(1)
		p.q.dev.reclaimer.watch(p.q, p.seq, c)
	}
	c.tick()
}

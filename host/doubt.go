package host

import (
	"cmp"
	"sync"
)

// doubt is an operation whose failure the backend would not know of: a callback,
// a wait through the host, or a wait for either. Each links to those before it,
// so that an event need only remember the latest.
type doubt struct {
	seq uint64

	mu      sync.Mutex
	settled bool
	err     error
	// earlier is on the same stream, and awaited on another.
	earlier, awaited *doubt
}

// addDoubt is for the operation that is being issued. It needs q's lock.
func (q *queue) addDoubt(awaited *doubt) *doubt {
	for {
		d := &doubt{seq: q.issued.Load() + 1, earlier: q.doubt.Load(), awaited: awaited}
		if q.doubt.CompareAndSwap(d.earlier, d) {
			return d
		}
	}
}

// fail may come before the stream has reached the operation.
func (d *doubt) fail(err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.err = err
}

// outcome returns the first failure up to d, which its stream has passed.
func (d *doubt) outcome() error {
	if d == nil {
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.settled {
		d.settled, d.err = true, cmp.Or(d.earlier.outcome(), d.awaited.outcome(), d.err)
		d.earlier, d.awaited = nil, nil
	}
	return d.err
}

// harmless reports whether d is known to have passed with no failure.
func (d *doubt) harmless() bool {
	if d == nil {
		return true
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.settled && d.err == nil
}

// upTo returns the latest doubt that is decided once the stream has passed seq.
func (d *doubt) upTo(seq uint64) *doubt {
	for d != nil && d.seq > seq {
		d.mu.Lock()
		settled, earlier := d.settled, d.earlier
		d.mu.Unlock()
		if settled {
			break
		}
		d = earlier
	}
	return d
}

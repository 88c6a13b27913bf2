// Package ref counts references, so that a thing is destroyed once, after its last use.
package ref

import "sync/atomic"

// Count is the number of references to something. The zero Count has one: its owner's.
//
// Whoever gives up the last reference is told so, and destroys the thing. An owner that
// calls Close in place of Release also turns away everyone who has no reference yet. That is
// how a handle can be closed while calls are using it: each of them holds a reference.
type Count struct {
	// state is twice the references beyond the first, plus one once it is closed. It is
	// negative when none is left. 32 bits hold a billion references, and let a handle keep its flags in the same word.
	state atomic.Int32
}

const (
	closed = 1
	one    = 2
)

// Retain adds a reference for a caller that has one.
func (c *Count) Retain() { c.state.Add(one) }

// TryRetain adds a reference, unless none is left or the count is closed.
func (c *Count) TryRetain() bool { return c.retainUnless(closed) }

// retainUnless adds a reference, unless none is left or one of flags is set.
func (c *Count) retainUnless(flags int32) bool {
	for {
		old := c.state.Load()
		if old < 0 || old&flags != 0 {
			return false
		}
		if c.state.CompareAndSwap(old, old+one) {
			return true
		}
	}
}

// Release gives up a reference, and reports whether that was the last.
func (c *Count) Release() (last bool) { return c.state.Add(-one) < 0 }

// Close gives up the owner's reference and makes TryRetain fail. Only the first call does anything.
func (c *Count) Close() (first, last bool) {
	for {
		old := c.state.Load()
		if old&closed != 0 {
			return false, false
		}
		if c.state.CompareAndSwap(old, old+closed-one) {
			return true, old == 0
		}
	}
}

// Open reports whether TryRetain would succeed now.
func (c *Count) Open() bool {
	state := c.state.Load()
	return state >= 0 && state&closed == 0
}

// Sole reports whether there is exactly one reference.
func (c *Count) Sole() bool { return c.state.Load()>>1 == 0 }

// Reset makes it the zero Count again, for a thing that is recycled.
func (c *Count) Reset() { c.state.Store(0) }

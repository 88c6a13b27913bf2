package host

import "sync/atomic"

// life counts the calls that are using a handle, so that a Close that races with
// them releases the handle only when the last has returned.
type life struct {
	state atomic.Int64
}

const closedBit = 1 << 62

func (l *life) enter() bool {
	for {
		old := l.state.Load()
		if old&closedBit != 0 {
			return false
		}
		if l.state.CompareAndSwap(old, old+1) {
			return true
		}
	}
}

func (l *life) closed() bool { return l.state.Load()&closedBit != 0 }

// exit reports whether the caller must release the handle.
func (l *life) exit() bool { return l.state.Add(-1) == closedBit }

// close reports whether this was the first close, and whether the caller must
// release the handle.
func (l *life) close() (first, release bool) {
	old := l.state.Or(closedBit)
	return old&closedBit == 0, old == 0
}

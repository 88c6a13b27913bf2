package alloc

import (
	"github.com/tidwall/btree"
)

// Addresses hands out ranges of a window of addresses, so that no two overlap. It goes round the window, so a range
// that was given back is not soon used again. It is not safe for concurrent use.
type Addresses struct {
	// Start and End bound the window, and Next is where to look first.
	Start, End, Next uint64
	// taken has the end of each range by its start.
	taken btree.Map[uint64, uint64]
}

// Take returns the start of a free range, or zero if there is none of that size.
func (a *Addresses) Take(size uint64) uint64 {
	for _, at := range []uint64{a.Next, a.Start} {
		for size <= a.End-min(at, a.End) {
			if end := a.obstacle(at, size); end != 0 {
				at = end
				continue
			}
			a.taken.Set(at, at+size)
			a.Next = at + size
			return at
		}
	}
	return 0
}

// TakeAt takes that very range, and reports whether it was free. It need not lie in the window.
func (a *Addresses) TakeAt(start, size uint64) bool {
	if a.obstacle(start, size) != 0 {
		return false
	}
	a.taken.Set(start, start+size)
	return true
}

// obstacle returns the end of the last range that overlaps the given one, or zero.
func (a *Addresses) obstacle(start, size uint64) (end uint64) {
	a.taken.Descend(start+size-1, func(_, lastEnd uint64) bool {
		if lastEnd > start {
			end = lastEnd
		}
		return false
	})
	return end
}

// Put gives back the range that begins at start.
func (a *Addresses) Put(start uint64) { a.taken.Delete(start) }

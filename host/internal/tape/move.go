package tape

import (
	"cmp"
	"slices"
	"sort"

	"github.com/backplane/backplane/sdk"
)

// Move says that a buffer has left the region From for the region To, which has the same size. The buffer had From only
// in the calls from the index Since on. Earlier calls used that region for other buffers. No two moves share a byte of
// From.
type Move struct {
	From, To sdk.Region
	Since    int
}

// player translates the calls of a tape for the second capture. The zero player changes nothing, and serves for the
// first.
type player struct {
	// moves are in the order of their From.
	moves []Move
	// index is that of the call which is being made.
	index int
	// events has the second capture's event for each of the first's.
	events map[sdk.Event]sdk.Event
}

func compare(a, b sdk.Region) int {
	return cmp.Or(cmp.Compare(a.Memory, b.Memory), cmp.Compare(a.Offset, b.Offset))
}

func newPlayer(moves []Move) *player {
	sorted := slices.SortedFunc(slices.Values(moves), func(a, b Move) int { return compare(a.From, b.From) })
	return &player{moves: sorted, events: map[sdk.Event]sdk.Event{}}
}

// region returns where the bytes of r are now.
func (p *player) region(r sdk.Region) sdk.Region {
	after := sort.Search(len(p.moves), func(i int) bool { return compare(p.moves[i].From, r) > 0 })
	if after == 0 {
		return r
	}
	m := p.moves[after-1]
	if offset := r.Offset - m.From.Offset; m.From.Memory == r.Memory && offset < m.From.Size && p.index >= m.Since {
		return m.To.Slice(offset, r.Size)
	}
	return r
}

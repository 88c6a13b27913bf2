package alloc

import (
	"math/rand/v2"
	"slices"
	"testing"
)

// The model remembers, for every granule, its owner and the last work on it.
type granule struct {
	owned bool
	used  uint64
}

func TestRandomUse(t *testing.T) {
	for seed := range uint64(20) {
		rng := rand.New(rand.NewPCG(seed, 0))
		var heap Heap[[]granule]
		var pools [2]Pool[[]granule]
		var live []*Block[[]granule]
		segments := 0
		cells := func(b *Block[[]granule]) []granule { return b.Segment.Data[b.Offset/Granule:][:b.Size/Granule] }
		free := func(i int, clock uint64) {
			for j := range cells(live[i]) {
				cells(live[i])[j] = granule{used: clock}
			}
			[]func(*Block[[]granule], uint64){heap.Put, heap.Park}[rng.IntN(2)](live[i], clock)
			live = slices.Delete(live, i, i+1)
		}
		for clock := range uint64(2000) {
			if len(live) > 0 && rng.IntN(100) < 48 {
				free(rng.IntN(len(live)), clock)
				continue
			}
			pool, size := &pools[rng.IntN(2)], 1+rng.Int64N(1<<rng.IntN(25))
			b := heap.Take(pool, size)
			if b == nil {
				b = heap.Grow(pool, make([]granule, SegmentSize(size)/Granule), SegmentSize(size), size)
				segments++
			}
			if b.Size < size || b.Offset%Granule != 0 || b.Segment.Pool() != pool {
				t.Fatalf("seed %d: %d bytes got %d at %d", seed, size, b.Size, b.Offset)
			}
			for j, cell := range cells(b) {
				if cell.owned || cell.used > b.After {
					t.Fatalf("seed %d: a block has %+v, and claims to be free after %d", seed, cell, b.After)
				}
				cells(b)[j].owned = true
			}
			live = append(live, b)
		}
		for len(live) > 0 {
			free(0, 5000)
		}
		if early, busy := heap.Evict(&pools[0], 0); len(early) > 0 || busy == 0 {
			t.Fatalf("seed %d: %d segments were evicted before their work finished", seed, len(early))
		}
		heap.Merge(&pools[0], &pools[1])
		if all, _ := heap.Evict(&pools[0], 5000); len(all) != segments {
			t.Fatalf("seed %d: %d of %d segments came back", seed, len(all), segments)
		}
	}
}

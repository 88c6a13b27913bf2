//go:build backplane_lockrank

package lock

import (
	"fmt"
	"reflect"
	"slices"
	"sync"

	"github.com/petermattis/goid"
)

// Mutex is a mutex of lock rank R. The goroutine that locks it unlocks it.
type Mutex[R Rank] struct {
	mu     sync.Mutex
	holder holder[R]
}

// Lock panics if the goroutine holds a mutex that does not come before this one.
func (m *Mutex[R]) Lock() {
	checkOrder[R]()
	m.mu.Lock()
	m.holder.set()
}

// TryLock may be called in any order, since it cannot wait.
func (m *Mutex[R]) TryLock() bool {
	locked := m.mu.TryLock()
	if locked {
		m.holder.set()
	}
	return locked
}

// Unlock unlocks m.
func (m *Mutex[R]) Unlock() {
	m.holder.clear()
	m.mu.Unlock()
}

// held has the lock ranks of the mutexes that each goroutine holds.
var held = struct {
	// The mutex guards the map.
	sync.Mutex
	ranks map[int64][]Rank
}{ranks: map[int64][]Rank{}}

// checkOrder panics if this goroutine must not wait for a mutex of lock rank R.
func checkOrder[R Rank]() {
	var wanted R
	me := goid.Get()
	held.Lock()
	defer held.Unlock()
	for _, other := range held.ranks[me] {
		nests := other == Stream{} || other == Prepare{}
		if other.position() > wanted.position() || (other == Rank(wanted) && !nests) {
			panic(fmt.Sprintf("a lock of rank %s is taken under one of rank %s", reflect.TypeOf(wanted).Name(), reflect.TypeOf(other).Name()))
		}
	}
}

// holder remembers which goroutine holds one mutex. That mutex guards it.
type holder[R Rank] struct{ goroutine int64 }

func (h *holder[R]) set() {
	var r R
	h.goroutine = goid.Get()
	held.Lock()
	defer held.Unlock()
	held.ranks[h.goroutine] = append(held.ranks[h.goroutine], r)
}

func (h *holder[R]) clear() {
	var r R
	held.Lock()
	defer held.Unlock()
	ranks := held.ranks[h.goroutine]
	i := slices.Index(ranks, Rank(r))
	held.ranks[h.goroutine] = slices.Delete(ranks, i, i+1)
	if len(ranks) == 1 {
		delete(held.ranks, h.goroutine)
	}
}

package durable

import (
	"math/rand/v2"

	"github.com/backplane/backplane/host/internal/alloc"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/sdk"
)

// Durable memory keeps its address in every later plugin, so that pointers into it stay valid. Its addresses must
// therefore be free in processes that do not exist yet. On amd64 nothing lies between Go's heap, which starts at a
// random address below 2^46, and a position-independent program. Durable memory takes its addresses from that window.
const windowStart, windowEnd = 0x4400_0000_0000, 0x5400_0000_0000

// window knows which of those addresses this process has given out.
var window struct {
	// The mutex guards the addresses.
	lock.Mutex[lock.Leaf]
	alloc.Addresses
}

func init() {
	// Each program starts at a random address, so that a third program can probably import the memory of both.
	next := windowStart + rand.Uint64N((windowEnd-windowStart)/sdk.AddressUnit)*sdk.AddressUnit
	window.Addresses = alloc.Addresses{Start: windowStart, End: windowEnd, Next: next}
}

// takeAddresses takes the addresses of capacity bytes from wanted on, or from anywhere if wanted is zero. It returns
// the first address, or zero if the addresses are not free.
func takeAddresses(wanted uint64, capacity int64) uint64 {
	window.Lock()
	defer window.Unlock()
	size := uint64(alloc.RoundUp(capacity, sdk.AddressUnit))
	switch {
	case wanted == 0:
		return window.Take(size)
	case window.TakeAt(wanted, size):
		return wanted
	}
	return 0
}

func putAddresses(start uint64) {
	window.Lock()
	defer window.Unlock()
	window.Put(start)
}

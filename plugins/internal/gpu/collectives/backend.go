package collectives

import (
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/sdk"
)

// Backend is the state of collectives that all devices of one GPU backend share. Set Vendor and Path before the first
// use.
type Backend struct {
	Vendor *Vendor
	// Path is the library that the program has named. If it is empty, the environment or a search decides.
	Path     string
	Outcomes Outcomes

	// library is nil until a device first needs it.
	library atomic.Pointer[nccl]
	// handles has the groups that the program has not left, by the program's handle.
	handles handle.Table[sdk.Group, *group]
	// alive has the groups whose watchdog still runs. A group that was left stays here while a graph uses it, and until
	// the library has freed it.
	alive handle.Table[uint64, *group]
	// joining is held while a rank is checked against handles and added to it, so that a rank cannot be added twice.
	joining sync.Mutex
}

// loadNCCL returns the library, and loads it on first use. It does not remember a failure, so a program can try again
// once the library has been installed.
func (d *Device) loadNCCL() (*nccl, error) {
	all := d.backend
	if all.library.Load() == nil {
		lib, err := d.backend.findNCCL(d.calls.Driver)
		if err != nil {
			return nil, err
		}
		all.library.CompareAndSwap(nil, lib)
		d.backend.Outcomes.needed.Store(true)
	}
	return all.library.Load(), nil
}

// matching returns the groups of a table for which match reports true.
func matching[H ~uint64](table *handle.Table[H, *group], match func(*group) bool) (found []*group) {
	for _, h := range table.Handles() {
		if g, ok := table.Get(h); ok && match(g) {
			found = append(found, g)
		}
	}
	return found
}

// localRanks returns the ranks of the group with that id which are in this backend, and have not left.
func (b *Backend) localRanks(id sdk.GroupID) []*group {
	return matching(&b.handles, func(g *group) bool { return g.member.ID == id })
}

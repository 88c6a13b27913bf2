package collectives

import (
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/sdk"
)

// groups has what a backend knows of collectives.
type Backend struct {
	Vendor   *Vendor
	Path     string
	Outcomes Outcomes

	library atomic.Pointer[nccl]
	// handles has the groups that have not been left, and alive those that the library still has.
	handles handle.Table[sdk.Group, *group]
	alive   handle.Table[uint64, *group]
	// joining makes the check for a rank that is given twice one step with adding it.
	joining sync.Mutex
}

// loadNCCL remembers only success, so that a program can try again once the library is installed.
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

func matching[H ~uint64](table *handle.Table[H, *group], match func(*group) bool) (found []*group) {
	for _, h := range table.Handles() {
		if g, ok := table.Get(h); ok && match(g) {
			found = append(found, g)
		}
	}
	return found
}

// localRanks returns the ranks of a group that are in this backend, and have not left.
func (b *Backend) localRanks(id sdk.GroupID) []*group {
	return matching(&b.handles, func(g *group) bool { return g.member.ID == id })
}

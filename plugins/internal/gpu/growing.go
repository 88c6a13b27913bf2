package gpu

import (
	"cmp"
	"context"
	"errors"
	"sort"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/backplane/backplane/sdk"
)

// growing is a range of addresses, whose start is backed by pieces of memory that lie side by side.
type growing struct {
	// reserved is a multiple of unit, as every piece is.
	reserved, unit int64
	// readOnly is set if a piece may be.
	readOnly atomic.Bool

	// mu guards the fields below, and is held while the memory grows.
	mu     sync.Mutex
	pieces []piece
	mapped int64
}

// piece is one mapping, at address, in the range of addresses that begins at start.
type piece struct {
	start, address uintptr
	sharedMemory
}

// canGrow needs no descriptors, so it holds on more devices than durable memory does.
func (b *backend) canGrow(device int32) bool {
	api := &b.api
	return b.traits.VirtualMemory && b.supports(device, b.vendor.Attributes.VirtualMemory) && have(&api.MemGranularity, &api.MemCreate,
		&api.MemRelease, &api.AddressReserve, &api.AddressFree, &api.MemMap, &api.MemUnmap, &api.MemSetAccess)
}

func (d *device) allocGrowing(capacity int64, wanted uintptr) (sdk.Memory, error) {
	unit, err := d.granularity(&AllocationProp{Type: allocationPinned, Location: d.location()})
	if err != nil {
		return 0, err
	}
	g := &growing{reserved: roundUp(capacity, unit), unit: unit}
	if wanted != 0 {
		g.reserved = roundUp(g.reserved, sdk.AddressUnit)
	}
	var addr uintptr
	if err := d.call(&d.api.AddressReserve, uintptr(unsafe.Pointer(&addr)), uintptr(g.reserved), 0, wanted, 0); err != nil {
		return 0, err
	}
	if wanted != 0 && addr != wanted { // To the driver it is only a hint.
		err := d.call(&d.api.AddressFree, addr, uintptr(g.reserved))
		return 0, cmp.Or(err, sdk.Errorf(sdk.ErrOutOfRange, "%d bytes at %#x: the addresses are not free", capacity, wanted))
	}
	d.growing.Put(addr, g)
	return sdk.Memory(addr) | growingMemory, nil
}

func (d *device) grow(_ context.Context, c *sdk.Call, none struct{}) (struct{}, error) {
	r := c.Regions[0]
	g, ok := d.growing.Get(address(r))
	if !ok {
		return none, sdk.Errorf(sdk.ErrInvalidArgument, "the region does not start an allocation that can grow")
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	p := piece{address(r), address(r) + uintptr(g.mapped), sharedMemory{size: roundUp(r.Size, g.unit) - g.mapped, access: new(access)}}
	if p.size <= 0 {
		return none, nil
	}
	prop := &AllocationProp{Type: allocationPinned, Location: d.location()}
	if err := d.call(&d.api.MemCreate, uintptr(unsafe.Pointer(&p.physical)), uintptr(p.size), uintptr(unsafe.Pointer(prop)), 0); err != nil {
		return none, err
	}
	return none, d.appendLocked(g, p)
}

// appendLocked maps p at the end of g's pieces. It takes over p's physical memory.
func (d *device) appendLocked(g *growing, p piece) error {
	if err := d.mapAt(p); err != nil {
		return err
	}
	g.pieces, g.mapped = append(g.pieces, p), g.mapped+p.size
	return nil
}

func (d *device) freeGrowing(addr uintptr) (err error) {
	g, _ := d.growing.Remove(addr)
	for _, p := range g.pieces {
		err = cmp.Or(err, d.unmapAt(p.address, p.sharedMemory))
	}
	return cmp.Or(err, d.call(&d.api.AddressFree, addr, uintptr(g.reserved)))
}

// grantGrowing lets peer access every piece that the memory at addr has so far.
func (d *device) grantGrowing(addr uintptr, peer *device) (err error) {
	g, _ := d.growing.Get(addr)
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, p := range g.pieces {
		err = errors.Join(err, d.grant(p, peer.handle))
	}
	return err
}

// inPieces calls queue for parts of a copy or a fill that together cover its regions, which have one size. That is
// one part, unless the driver needs each part to lie in one piece of growing memory.
func (d *device) inPieces(queue func(offset, size int64) error, regions ...sdk.Region) error {
	for offset, total := int64(0), regions[0].Size; offset < total; {
		size := total - offset
		for _, r := range regions {
			if d.backend.traits.CopiesStayInPieces && r.Memory&kindMask == growingMemory {
				size = min(size, d.restOfPiece(r.Slice(offset, size)))
			}
		}
		if err := queue(offset, size); err != nil {
			return err
		}
		offset += size
	}
	return nil
}

// restOfPiece returns how many bytes lie between the start of r and the end of the piece that has it.
func (d *device) restOfPiece(r sdk.Region) int64 {
	g, _ := d.growing.Get(base(r.Memory))
	g.mu.Lock()
	defer g.mu.Unlock()
	end := func(i int) uintptr { return g.pieces[i].address + uintptr(g.pieces[i].size) }
	if i := sort.Search(len(g.pieces), func(i int) bool { return end(i) > address(r) }); i < len(g.pieces) {
		return int64(end(i) - address(r))
	}
	return r.Size
}

func (*device) address(_ context.Context, c *sdk.Call, _ struct{}) (uint64, error) {
	return uint64(address(c.Regions[0])), nil
}

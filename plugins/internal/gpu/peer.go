package gpu

import (
	"cmp"
	"errors"
	"sync"
	"unsafe"

	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// peers remembers which other devices' memory a device reaches directly. Without that the
// driver copies through the host, at a fraction of the speed.
type peers struct {
	// mu guards direct, and is held while access is enabled.
	mu sync.Mutex
	// direct is by open device, since a device that is opened again may have a new context.
	direct map[*device]bool
}

func (d *device) peer(ordinal int) (*device, error) {
	peer, ok := d.backend.open.Get(uint64(ordinal))
	if !ok || peer == d {
		return nil, sdk.Errorf(sdk.ErrUnsupported, "device %d is no open peer", ordinal)
	}
	return peer, nil
}

func (d *device) WaitPeerEvent(s sdk.Stream, ordinal int, e sdk.Event) error {
	if _, err := d.peer(ordinal); err != nil {
		return err
	}
	return d.WaitEvent(s, e)
}

func (d *device) CopyPeer(s sdk.Stream, dst sdk.Region, ordinal int, src sdk.Region) error {
	peer, err := d.peer(ordinal)
	if err != nil {
		return err
	}
	// The driver chooses which of the two devices does the copy.
	if err := cmp.Or(d.reach(peer, src.Memory), peer.reach(d, dst.Memory)); err != nil {
		return err
	}
	return d.inPieces(func(outer, size int64) error {
		dst, src := dst.Slice(outer, size), src.Slice(outer, size)
		return peer.inPieces(func(at, size int64) error {
			return d.Call(&d.API.MemcpyPeer, address(dst)+uintptr(at), d.DriverContext,
				address(src)+uintptr(at), peer.DriverContext, uintptr(size), native(s))
		}, src)
	}, dst)
}

// reach lets d access m, which belongs to owner, if the hardware allows it.
func (d *device) reach(owner *device, m sdk.Memory) error {
	direct, err := d.enablePeerAccess(owner)
	// Memory that was mapped by hand is not covered by that, and is granted range by range.
	switch kind := m & kindMask; {
	case direct && kind == growingMemory:
		return owner.grantGrowing(base(m), d)
	case direct && kind == virtualMemory:
		shared, ok := owner.shared.Get(base(m))
		if !ok {
			return sdk.Errorf(sdk.ErrInvalidArgument, "no memory has the handle %d", m)
		}
		return owner.grant(piece{base(m), base(m), shared}, d.handle)
	}
	return err
}

// enablePeerAccess waits for the first copy, since from then on each of owner's
// allocations is mapped into d as well, which makes it slower.
func (d *device) enablePeerAccess(owner *device) (direct bool, err error) {
	d.peers.mu.Lock()
	defer d.peers.mu.Unlock()
	direct, known := d.peers.direct[owner]
	if known || !driverapi.Have(&d.API.CanAccessPeer, &d.API.EnablePeerAccess) {
		return direct, nil
	}
	var can int32
	if err := d.Call(&d.API.CanAccessPeer, uintptr(unsafe.Pointer(&can)), uintptr(d.handle), uintptr(owner.handle)); err != nil {
		return false, err
	}
	if can != 0 {
		// It may refuse, as with too many peers, and the copy then goes through the host.
		err := d.Call(&d.API.EnablePeerAccess, owner.DriverContext, 0)
		if errors.Is(err, sdk.ErrDeviceLost) {
			return false, err
		}
		direct = err == nil || sdk.AsError(err).VendorCode == driverapi.CodePeerEnabled // Another library may have been first.
	}
	if d.peers.direct == nil {
		d.peers.direct = map[*device]bool{}
	}
	d.peers.direct[owner] = direct
	return direct, nil
}

package exchange

import (
	"context"
	"errors"

	"github.com/backplane/backplane/host/internal/durable"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// Locate returns the address of st in this process. st is not empty. A device without stable addresses holds the memory
// still from now on, until the caller has the backend reclaim it. The caller has entered the device.
func (p *Port) Locate(ctx context.Context, st *memory.Storage) (address uintptr, err error) {
	d, seg := p.Device, st.Segment
	address = seg.Address.Load()
	switch {
	case address != 0:
	case seg.Pages != nil:
		address = ffi.Address(seg.Pages)
	case d.Mapped:
		address, err = p.mapSegment(ctx, seg)
	default:
		address, err = d.Driver.Lend(ctx, seg.Memory)
		if err == nil && d.Has(sdk.CapStableAddresses) {
			seg.Address.Store(address)
		}
	}
	return address + uintptr(st.Offset), err
}

// mapSegment maps a plugin's segment in this process, unless that has been done. The mapping lasts as long as the
// segment.
func (p *Port) mapSegment(ctx context.Context, seg *memory.Segment) (address uintptr, err error) {
	var importer *order.Device
	if !p.Device.Info.DLPack.Type.IsHost() {
		// It may take long, so it comes before the lock, whose waiters cannot give up.
		if importer, err = p.OpenImporter(ctx); err != nil {
			return 0, err
		}
	}
	seg.Mapping.Lock()
	defer seg.Mapping.Unlock()
	address = seg.Address.Load()
	if address != 0 {
		return address, nil
	}
	shared, err := seg.Backing.Share(seg)
	if err != nil {
		return 0, err
	}
	if importer == nil {
		address, err = mapOnHost(seg, shared)
	} else {
		address, err = mapOnImporter(ctx, importer, seg, shared)
		err = importer.Fail("open shared memory", err)
	}
	if err == nil && seg.Mapping.Protection != sdk.ReadWrite {
		if err = seg.Mapping.Protect(seg.Mapping.Protection); err != nil {
			err = errors.Join(err, seg.Mapping.Unmap())
			address, seg.Mapping.Unmap, seg.Mapping.Protect = 0, nil, nil
		}
	}
	seg.Address.Store(address)
	return address, err
}

// mapOnHost maps a plugin's host memory from its file. The caller holds the mutex of the segment's Mapping.
func mapOnHost(seg *memory.Segment, shared sdk.SharedMemory) (uintptr, error) {
	if shared.File == nil {
		return 0, sdk.Errorf(sdk.ErrInternal, "the plugin shared host memory without a file")
	}
	pages, err := shm.Adopt(shared.File, seg.Size)
	if err != nil {
		return 0, err
	}
	pages.CloseFile()
	seg.Mapping.Unmap = pages.Close
	seg.Mapping.Protect = func(p sdk.Protection) error { return shm.Protect(pages.Bytes, p == sdk.ReadWrite) }
	return ffi.Address(pages.Bytes), nil
}

// mapOnImporter has d, a GPU in this process, open a plugin's GPU memory. The caller holds the mutex of the segment's
// Mapping.
func mapOnImporter(ctx context.Context, d *order.Device, seg *memory.Segment, shared sdk.SharedMemory) (uintptr, error) {
	if shared.File != nil {
		defer shared.File.Close()
	}
	if err := d.Enter(); err != nil {
		return 0, err
	}
	defer d.Exit()
	allocation, err := d.Driver.OpenMemory(shared)
	if err != nil {
		return 0, err
	}
	mapping := d.Objects.Add(func() error { return d.Driver.Free(allocation) })
	address, err := d.Driver.Lend(ctx, allocation)
	if err != nil {
		mapping.Close()
		return 0, err
	}
	mapping.TryRetain() // It must outlast the importer's runtime, as the segment may.
	seg.Mapping.Local = allocation
	seg.Mapping.Protect = func(p sdk.Protection) error {
		if d.Enter() != nil {
			return nil // No work can reach the mapping through a device that is gone.
		}
		defer d.Exit()
		return d.Fail("protect shared memory", durable.Protect(d.Instance.Context(), d, allocation, p))
	}
	seg.Mapping.Unmap = func() error {
		d.OutsideCapture(func() {
			mapping.Close()
			mapping.Release()
		})
		return nil
	}
	return address, nil
}

package exchange

import (
	"context"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// CheckImport returns an error if memory that lies at where can reach the device neither by sharing nor by a copy.
func (p *Port) CheckImport(where dlpack.Device) error {
	d := p.Device
	switch err := where.Validate(); {
	case err != nil || where.Type.IsHost():
		return err
	case !SameMemory(d.Info.DLPack, where):
		return sdk.Errorf(sdk.ErrWrongDevice, "the tensor lies on %v, and the stream on %v", where, d.Info.DLPack)
	case !d.Has(sdk.CapDLPack) && !d.Mapped:
		return driver.Unsupported(sdk.CapDLPack)
	}
	return nil
}

// Request asks a producer for its tensor, and has the producer order its work before s. If the device has no stream
// that a producer could order, Request calls finish, which must wait for the producer's work. The caller owns the
// result, and has entered the device.
func (p *Port) Request(ctx context.Context, s *order.Stream, from dlpack.Producer, policy dlpack.CopyPolicy,
	finish func() error) (*dlpack.Managed, error) {
	where := from.DLPackDevice()
	if err := p.CheckImport(where); err != nil {
		return nil, err
	}
	req := dlpack.Request{Stream: dlpack.DefaultStream()}
	if policy == dlpack.CopyNever {
		req.Copy = policy
	}
	if where.Type.IsHost() {
		return ask(ctx, from, req)
	}
	local, err := p.Local(ctx, s)
	if err != nil {
		return nil, err
	}
	native, ok, err := local.Device.Driver.ImportStream(local.Handle)
	if err != nil {
		return nil, local.Device.Fail("import", err)
	}
	if ok {
		req.Stream = dlpack.NativeStream(where.Type, native)
	} else if err := finish(); err != nil {
		return nil, err
	}
	m, err := ask(ctx, from, req)
	if err == nil {
		local.NoticeForeignCapture()
	}
	return m, err
}

func ask(ctx context.Context, from dlpack.Producer, req dlpack.Request) (*dlpack.Managed, error) {
	m, err := from.DLPack(ctx, req)
	if err == nil && m == nil {
		err = sdk.Errorf(sdk.ErrInvalidArgument, "the producer's tensor is nil or a zero value")
	}
	return m, err
}

// Extent is the bytes that the elements of another library's tensor touch.
type Extent struct {
	Start uintptr
	Size  int64
	// Handle is the tensor's data pointer on a device where that is an opaque handle, such as OpenCL's. Start is then
	// the handle plus an offset. Handle is zero on other devices.
	Handle uintptr
}

// ExtentOf returns the extent of view, which has size bytes. The first element lies first bytes into the extent.
func ExtentOf(view *dlpack.View, first, size int64) (Extent, error) {
	e := Extent{Start: view.Data - uintptr(first), Size: size}
	if view.Device.Type.HasHandles() {
		e.Handle = view.Data - view.HandleOffset
		if e.Start < e.Handle {
			return e, sdk.Errorf(sdk.ErrInvalidArgument, "the strides lead %d bytes before the start of the tensor's handle", e.Handle-e.Start)
		}
	}
	return e, nil
}

// CheckDamage returns an error if failed work should have written any byte of e, which is memory on the device where.
// That can be so if e is our own memory, or has been imported before. The caller has entered the device.
func (p *Port) CheckDamage(ctx context.Context, where dlpack.Device, e Extent) error {
	if memory.CheckForeign(where, e.Handle, e.Start, e.Size) == nil {
		return nil
	}
	// The damage may be that of an import which is closed, and whose work is over. Its owner may have written the memory since.
	if err := p.Device.CatchUp(ctx); err != nil {
		return err
	}
	return memory.CheckForeign(where, e.Handle, e.Start, e.Size)
}

// Borrow returns a span for e, which is the memory of m, ready for work on s. The caller gets a reference to the span's
// storage, and has entered the device. If Borrow succeeds, m has been consumed.
func (p *Port) Borrow(ctx context.Context, s *order.Stream, m *dlpack.Managed, e Extent, opts sdk.AllocOptions) (memory.Span, error) {
	d, start, size := s.Device, e.Start, e.Size
	// Offsets are checked for alignment, so they count from an aligned address, or from the handle.
	lead := int64(start % uintptr(max(d.Info.ImportAlignment, 16)))
	if e.Handle != 0 {
		lead = int64(start - e.Handle)
	}
	if lead != 0 {
		opts = sdk.AllocOptions{}
	}
	allocation, err := d.Driver.Borrow(start-uintptr(lead), size+lead, opts)
	if err != nil {
		return memory.Span{}, err
	}
	kept, err := m.DLPack(ctx, dlpack.Request{})
	if err != nil {
		d.Log("free", d.Driver.Free(allocation))
		return memory.Span{}, err
	}
	span := p.Heap.Borrow(s, allocation, start-uintptr(lead), lead, size, kept.Release)
	if d.Info.DLPack.Type.IsHost() {
		return span, nil
	}
	// The producer's work is now ahead on s, as if it were a write of our own.
	if err := s.CountWork(ctx, span.Access(damage.Writes)); err != nil {
		span.Storage.Release()
		return memory.Span{}, err
	}
	return span, nil
}

// CopyAcross copies src, which the importer has borrowed in this process, into dst, which is the plugin's memory. The
// copy runs on the device, in the importer's stream local, and CopyAcross blocks until it has finished.
func (p *Port) CopyAcross(ctx context.Context, local *order.Stream, dst, src memory.Span) error {
	if _, err := p.Locate(ctx, dst.Storage); err != nil {
		return err
	}
	if err := dst.Storage.Wait(ctx); err != nil {
		return err
	}
	to := dst.Region()
	to.Memory = dst.Storage.Segment.Mapping.Local
	// dst counts as read, or the importer's stream would become its producer.
	err := local.Submit(ctx, order.Operation{}, []order.Access{dst.Access(damage.Reads), src.Access(damage.Reads)}, func() error {
		return local.Device.Driver.Copy(local.Handle, to, src.Region())
	})
	if err == nil {
		err = local.Synchronize(ctx)
	}
	return local.Device.Fail("import", err)
}

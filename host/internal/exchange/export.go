package exchange

import (
	"cmp"
	"context"
	"sync"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// export is the owner of one exported DLPack struct. It keeps the memory until the struct's deleter runs.
type export struct {
	memory.Loan
	// offset and size are the exported bytes within the storage, and start is the address of the first of them.
	offset, size int64
	start        uintptr
}

func (e *export) span() memory.Span {
	return memory.Span{Storage: e.Storage, Offset: e.offset, Size: e.size}
}

var exports = sync.Pool{New: func() any { return new(export) }}

// Release implements [dlpack.Owner].
func (e *export) Release() {
	if e.Storage != nil { // Or else the struct came back, and its loan was cancelled.
		e.End()
	}
	*e = export{}
	exports.Put(e)
}

// Export lends span to another library, and returns the DLPack struct, which the caller owns. The caller has a
// reference to the span's storage. view describes the tensor. Its Data comes in as the offset of the first element in
// the span, and Export makes an address of that.
func (p *Port) Export(ctx context.Context, span memory.Span, view *dlpack.View, req dlpack.Request) (m *dlpack.Managed, err error) {
	native, ordered, err := req.Stream.Resolve(view.Device.Type)
	if err != nil {
		return nil, err
	}
	if err := span.Check(); err != nil {
		return nil, err
	}
	e := exports.Get().(*export) // The pool holds nothing else.
	if err := e.Begin(span.Storage); err != nil {
		return nil, err
	}
	e.offset, e.size = span.Offset, span.Size
	stable := span.Storage.Pinned() || p.Device.Has(sdk.CapStableAddresses)
	view.ReadOnly = view.ReadOnly || !stable
	// A consumer on the host has no stream, nor has one that passes None on a device with no default
	// stream. And a write may move an array with no stable address.
	finished := view.Device.Type.IsHost() || (!ordered && req.Stream == dlpack.DefaultStream()) || !stable
	if span.Size > 0 && (ordered || finished || !p.tryHandOver(e)) {
		err = p.handOver(ctx, e, native, ordered, finished)
		e.Reclaim = err == nil && !stable
	}
	if err == nil {
		if stable && span.Size > 0 {
			span.Storage.Publish(e.start)
		}
		e.start += uintptr(span.Offset)
		if view.Device.Type.HasHandles() {
			view.HandleOffset = view.Data + uintptr(span.Storage.Offset+span.Offset)
		}
		view.Data += e.start
		m, err = dlpack.Export(view, req.Legacy, e)
	}
	if err != nil {
		e.Cancel().Release()
	}
	return m, err
}

// tryHandOver is handOver for the usual case, which needs no call to the backend. That is the case if the address is
// known already, and the consumer carries on in the stream that the memory was allocated on.
func (p *Port) tryHandOver(e *export) bool {
	st := e.Storage
	address := st.Segment.Address.Load()
	if address == 0 || !p.Device.Has(sdk.CapNative) {
		return false
	}
	e.Consumer, e.start = st.TryProducer(), address+uintptr(st.Offset)
	return e.Consumer != nil
}

// handOver makes the data ready for the consumer, and finds its address. If ordered is set, the consumer has named the
// stream native, which must follow the work on the data. If finished is set, that work must be over.
func (p *Port) handOver(ctx context.Context, e *export, native uintptr, ordered, finished bool) (err error) {
	if err := p.Device.Enter(); err != nil {
		return err
	}
	defer p.Device.Exit()
	d, st := p.Device, e.Storage
	if ordered && !d.Has(sdk.CapNative) {
		if d, err = p.nativeDevice(ctx); err != nil {
			return err
		}
		finished = finished || !p.Device.Mapped
	}
	if d.Has(sdk.CapNative) {
		if err := e.orderConsumer(ctx, d, native, ordered, finished); err != nil {
			return d.Fail("export", err)
		}
	}
	if finished || !d.Has(sdk.CapNative) {
		if err := st.Wait(ctx); err != nil {
			return err
		}
		if err := e.span().Verify(ctx); err != nil {
			return err
		}
	}
	e.start, err = p.Locate(ctx, st)
	return err
}

// nativeDevice returns the device that can wrap a consumer's stream, or the port's own device if there is none.
func (p *Port) nativeDevice(ctx context.Context) (*order.Device, error) {
	if p.Device.Mapped {
		return p.OpenImporter(ctx)
	}
	d, err := p.FindNative(ctx)
	return cmp.Or(d, p.Device), err
}

// orderConsumer finds the consumer's stream on d. It makes that stream follow the work on the data, unless the host is
// going to wait for that work.
func (e *export) orderConsumer(ctx context.Context, d *order.Device, native uintptr, ordered, finished bool) (err error) {
	if err := d.Enter(); err != nil {
		return err
	}
	defer d.Exit()
	if ordered {
		e.Consumer, err = d.WrapStream(native)
	} else if !finished {
		e.Consumer, err = e.Storage.Device().ProducerOf(ctx, &e.Storage.Resource)
	}
	if err != nil || finished {
		return err
	}
	return e.Consumer.Receive(ctx, e.span().Access(damage.Reads), ordered)
}

// TakeBack recognizes m if it is an export of the port's own device, and returns its memory with no call to the
// backend. It then releases m, and the caller gets a reference to the storage. view describes m, and lo and hi are the
// extent of view.
func (p *Port) TakeBack(m *dlpack.Managed, view *dlpack.View, lo, hi int64) (span memory.Span, ok bool) {
	e, ok := m.Owner().(*export)
	if !ok || e.Storage.Device() != p.Device || e.Storage.Pinned() {
		return span, false
	}
	var offset int64
	if hi > 0 {
		offset = int64(view.Data-e.start) + lo
	}
	if offset < 0 || hi-lo > e.size-offset {
		return span, false // A holder has pointed the struct at other memory.
	}
	span = memory.Span{Storage: e.Cancel(), Offset: e.offset + offset, Size: hi - lo}
	e.Storage = nil
	m.Release()
	return span, true
}

// hostCopy is the owner of an exported struct whose memory is a copy on the host.
type hostCopy struct{ pages *shm.Mapping }

func (h hostCopy) Release() { _ = h.pages.Close() } // Unmapping a whole mapping cannot fail.

// ExportCopy returns a DLPack struct for a copy of data, which has the elements of layout in row-major order. The
// caller owns the result.
func ExportCopy(data []byte, layout dlpack.Layout, legacy bool) (*dlpack.Managed, error) {
	pages, err := shm.Private(int64(max(len(data), 1)))
	if err != nil {
		return nil, &sdk.Error{Code: sdk.ErrOutOfMemory, Err: err}
	}
	copy(pages.Bytes, data)
	layout.Strides = nil
	m, err := dlpack.Export(&dlpack.View{Data: ffi.Address(pages.Bytes), Device: HostMemory, Layout: layout, Copied: true}, legacy,
		hostCopy{pages})
	if err != nil {
		hostCopy{pages}.Release()
	}
	return m, err
}

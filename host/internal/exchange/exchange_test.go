package exchange_test

import (
	"testing"
	"time"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host/internal/core/coretest"
	"github.com/backplane/backplane/host/internal/exchange"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/sys/ffi"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/sdk"
)

// lend exports bytes 8 to 12 of a new storage, which only the export then keeps.
func lend(t *testing.T, legacy, readOnly bool) (port *exchange.Port, stop func(), m *dlpack.Managed, err error) {
	d, stop := coretest.Open(t, cpu.Provider(), func(*sdk.DeviceInfo) {})
	port, span := &exchange.Port{Heap: &d.Memory, Device: d.Device}, coretest.Alloc(d.Default, 16).Slice(8, 4)
	defer span.Storage.Release()
	OK(t, memory.Fill(t.Context(), d.Default, span, 7, 1))
	view := dlpack.View{Device: exchange.HostMemory, Layout: dlpack.Layout{DType: dlpack.Uint8, Shape: []int64{4}}, ReadOnly: readOnly}
	m, err = port.Export(t.Context(), span, &view, dlpack.Request{Legacy: legacy})
	return port, stop, m, err
}

func allocated(t *testing.T, d *order.Device) bool {
	OK(t, d.Synchronize(t.Context()))
	return coretest.DeviceOf(d.Default).Memory.Stats().Allocated > 0
}

func TestALoanOutlivesItsDevice(t *testing.T) {
	port, stop, m, err := lend(t, false, false)
	OK(t, err)
	stop()
	if got := ffi.Bytes(Must(m.View()).Data, 4); got[0] != 7 || got[3] != 7 || port.Heap.Stats().Reserved == 0 {
		t.Errorf("got %v", got)
	}
	m.Release()
	Eventually(t, time.Minute, "the free", func() bool { return port.Heap.Stats().Reserved == 0 })
}

func TestALoanThatComesBackKeepsOneReference(t *testing.T) {
	port, _, m, err := lend(t, false, false)
	OK(t, err)
	view := Must(m.View())
	view.Data++
	if _, ok := port.TakeBack(m, &view, 0, 4); ok {
		t.Fatal("it took back bytes that were not lent")
	}
	span, ok := port.TakeBack(m, &view, 0, 3)
	if !ok || span.Offset != 9 || span.Size != 3 || !allocated(t, port.Device) {
		t.Fatalf("got %+v", span)
	}
	if span.Storage.Release(); allocated(t, port.Device) {
		t.Error("a reference is left")
	}
}

func TestAnExportThatFailsKeepsNothing(t *testing.T) {
	port, stop, _, err := lend(t, true, true)
	if Fails(t, err, dlpack.ErrUnsupported); allocated(t, port.Device) {
		t.Error("the storage is still in use")
	}
	if stop(); port.Heap.Stats().Reserved != 0 {
		t.Error("the segment is still kept")
	}
}

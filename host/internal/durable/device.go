package durable

import (
	"errors"

	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/internal/base/lock"
)

// Device is what this package keeps for one open device.
type Device struct {
	// Heap is the device's heap, in whose statistics and limit durable memory counts.
	Heap *memory.Heap

	// mu guards standingBy. It is held while memory is attached to the device, so that no attaching races with TakeOver.
	mu lock.Mutex[lock.Attach]
	// standingBy has the memory that was attached while the device belonged to a spare.
	standingBy []*Memory
}

// TakeOver makes the device the owner of all the memory that it attached as a spare. The plugin that served until now
// is lost. TakeOver blocks until that plugin can write nothing more, and while the backend makes the memory writable.
func (d *Device) TakeOver() error {
	device := d.Heap.Device
	if err := device.Enter(); err != nil {
		return err
	}
	defer device.Exit()
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, m := range d.standingBy {
		m.mu.Lock()
		err := m.moveLocked(d.Heap)
		m.mu.Unlock()
		if err != nil && !errors.Is(err, errClosed) {
			return device.Fail("attach durable", err)
		}
	}
	d.standingBy = nil
	return nil
}

// Close lets the garbage collector have a device that was destroyed. The list and the memory's storages point at each
// other, and the collector never frees a cycle that has a finalizer in it.
func (d *Device) Close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.standingBy = nil
}

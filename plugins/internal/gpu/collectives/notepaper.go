package collectives

import (
	"cmp"
	"math/bits"
	"sync"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/agreement"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// paperBytes is how much host memory is pinned for notes at a time.
const paperBytes = 1 << 20

// paper is a device's pool of pinned host memory for the notes of its groups. Notes lie in host memory so that the
// watchdog can read and withdraw them even while the driver is stuck.
type paper struct {
	// mu guards free, uncut and cleanup. It is never held across a call to the driver.
	mu sync.Mutex
	// free has the strips that were given back, indexed by their stripClass.
	free [bits.UintSize][]strip
	// uncut is the part of the newest pinned memory that has not been handed out yet.
	uncut strip
	// cleanup has the functions that give the pinned memory back.
	cleanup []func() error
}

// strip is an array of notes that both the host and the device can reach. The strips that the pool hands out have a
// length that is a power of two.
type strip struct {
	notes []agreement.Note
	// device is the address of the first note on the device.
	device uintptr
}

// at returns the device's address of note i.
func (s strip) at(i int) uintptr { return s.device + uintptr(i*agreement.NoteSize) }

// region returns the first n notes as a region of the device's memory.
func (s strip) region(n int) sdk.Region {
	return sdk.Region{Memory: sdk.Memory(s.device), Size: int64(n * agreement.NoteSize)}
}

// stripClass returns the exponent of the smallest power of two that is at least notes.
func stripClass(notes int) int { return bits.Len(uint(max(notes, 1) - 1)) }

// takeStrip returns a zeroed strip of at least n notes, which the caller gives back with paper.put. If the pool is
// empty it pins more memory, and the driver may first wait for the device's work. That is why a group takes its first
// strip while it joins.
func (d *Device) takeStrip(n int) (strip, error) {
	class := stripClass(n)
	for {
		if s, ok := d.paper.take(class); ok {
			clear(s.notes)
			return s, nil
		}
		if err := d.pinPaper(max(paperBytes, agreement.NoteSize<<class)); err != nil {
			return strip{}, err
		}
	}
}

// pinPaper pins size more bytes, and makes them the pool's uncut memory.
func (d *Device) pinPaper(size int) error {
	host, free, err := d.pinned.Pages(int64(size))
	if err != nil {
		return err
	}
	fresh := strip{notes: unsafe.Slice(ffi.Pointer[agreement.Note](host), size/agreement.NoteSize), device: host}
	if driverapi.Have(&d.calls.API.HostDevicePointer) { // Otherwise the device has the host's addresses.
		if err := d.calls.Call(&d.calls.API.HostDevicePointer, uintptr(unsafe.Pointer(&fresh.device)), host, 0); err != nil {
			return cmp.Or(err, free())
		}
	}
	p := &d.paper
	p.mu.Lock()
	defer p.mu.Unlock()
	p.uncut, p.cleanup = fresh, append(p.cleanup, free)
	return nil
}

// take returns a strip of 2^class notes if the pool has the room, without calling the driver.
func (p *paper) take(class int) (s strip, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch last, n := len(p.free[class])-1, 1<<class; {
	case last >= 0:
		s, p.free[class] = p.free[class][last], p.free[class][:last]
	case len(p.uncut.notes) >= n:
		s, p.uncut = strip{p.uncut.notes[:n], p.uncut.device}, strip{p.uncut.notes[n:], p.uncut.at(n)}
	}
	return s, s.notes != nil
}

func (p *paper) put(strips ...strip) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, s := range strips {
		class := stripClass(len(s.notes))
		p.free[class] = append(p.free[class], s)
	}
}

// FreeNotes frees the memory of the device's notes. It must come after [Device.EndGroups].
func (d *Device) FreeNotes() (err error) {
	for _, cleanup := range d.paper.cleanup {
		err = cmp.Or(err, cleanup())
	}
	return err
}

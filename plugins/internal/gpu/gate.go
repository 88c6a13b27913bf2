package gpu

import (
	"cmp"
	"math"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

const (
	cacheLine    = 64
	signalsAhead = 16
	// gateBytes is how much host memory is pinned at a time. It has room for 1,024 gates.
	gateBytes = 64 << 10
)

// gates makes streams wait for a word of host memory to reach a value. Opening
// one is a plain store, so it works whatever the driver is doing. A word only
// grows, so it can be used again before its stream has seen it open.
type gates struct {
	closed handle.Table[sdk.Gate, gateWord]

	// mu guards the two lists. Release takes it, so it is never held across a call to the driver.
	mu      sync.Mutex
	free    []gateWord
	cleanup []func() error
}

type gateWord struct {
	host   *atomic.Uint32
	device uintptr
}

// growGates adds free words. The driver may wait for the device before it gives the memory.
func (d *device) growGates() error {
	var words []gateWord
	var cleanup []func() error
	defer func() {
		g := &d.gates
		g.mu.Lock()
		defer g.mu.Unlock()
		g.free, g.cleanup = append(g.free, words...), append(g.cleanup, cleanup...)
	}()
	if have(&d.api.SignalAlloc) {
		for range signalsAhead {
			var addr uintptr
			if err := d.call(&d.api.SignalAlloc, uintptr(unsafe.Pointer(&addr)), 8, signalMemory); err != nil {
				return err
			}
			ffi.Pointer[atomic.Uint64](addr).Store(0)
			words = append(words, gateWord{ffi.Pointer[atomic.Uint32](addr), addr})
			cleanup = append(cleanup, func() error { return d.call(&d.api.MemFree, addr) })
		}
		return nil
	}
	host, free, err := d.pinnedPages(gateBytes)
	if err != nil {
		return err
	}
	cleanup = append(cleanup, free)
	var mapped uintptr
	if err := d.call(&d.api.HostDevicePointer, uintptr(unsafe.Pointer(&mapped)), host, 0); err != nil {
		return err
	}
	for at := uintptr(0); at < gateBytes; at += cacheLine {
		words = append(words, gateWord{ffi.Pointer[atomic.Uint32](host + at), mapped + at})
	}
	return nil
}

// pinnedPages returns zeroed host memory that the device can read. It is our own
// where it can be, since the driver's goes away with its context, and Release writes to it.
func (d *device) pinnedPages(size int64) (host uintptr, free func() error, err error) {
	if !d.caps.Has(sdk.CapPinnedMemory) {
		if err := d.call(&d.api.HostAlloc, uintptr(unsafe.Pointer(&host)), uintptr(size), hostPortable|hostMapped); err != nil {
			return 0, nil, err
		}
		clear(ffi.Bytes(host, size))
		return host, func() error { return d.call(&d.api.HostFree, host) }, nil
	}
	page, err := shm.Private(size)
	if err != nil {
		return 0, nil, err
	}
	m, err := d.Pin(page.Bytes)
	if err != nil {
		return 0, nil, cmp.Or(err, page.Close())
	}
	return ffi.Address(page.Bytes), func() error { return cmp.Or(d.Free(m), page.Close()) }, nil
}

func (g *gates) take() (word gateWord, ok bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if n := len(g.free); n > 0 {
		word, g.free = g.free[n-1], g.free[:n-1]
	}
	return word, word.host != nil
}

func (g *gates) put(word gateWord) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.free = append(g.free, word)
}

func (d *device) takeWord() (gateWord, error) {
	word, ok := d.gates.take()
	for ; !ok; word, ok = d.gates.take() {
		if err := d.growGates(); err != nil {
			return word, err
		}
	}
	return word, nil
}

func (d *device) Hold(s sdk.Stream) (sdk.Gate, error) {
	word, err := d.takeWord()
	if err != nil {
		return 0, err
	}
	gate := d.gates.closed.Add(word)
	args := []uintptr{native(s), word.device, uintptr(word.host.Load() + 1), waitAtLeast, math.MaxUint32}
	if err := d.call(&d.api.WaitValue, args[:d.api.WaitValue.arity]...); err != nil {
		return 0, cmp.Or(err, d.Release(gate))
	}
	return gate, nil
}

func (d *device) Release(gate sdk.Gate) error {
	g := &d.gates
	word, ok := g.closed.Remove(gate)
	if !ok {
		return sdk.Errorf(sdk.ErrInvalidArgument, "no gate has the handle %d", gate)
	}
	word.host.Add(1)
	g.put(word)
	return nil
}

func (d *device) freeGates() (err error) {
	for _, word := range d.gates.closed.Drain() {
		word.host.Add(1)
	}
	for _, cleanup := range d.gates.cleanup {
		err = cmp.Or(err, cleanup())
	}
	return err
}

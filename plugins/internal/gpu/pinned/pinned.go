package pinned

import (
	"cmp"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
)

const (
	cacheLine    = 64
	signalsAhead = 16
	// wordBytes is how much host memory is pinned at a time. It has room for 1,024 gates.
	wordBytes = 64 << 10
)

type Memory struct {
	calls       *driverapi.Caller
	canRegister bool

	mu      sync.Mutex
	free    []Word
	cleanup []func() error
}

type Word struct {
	Host   *atomic.Uint32
	Device uintptr
}

func New(calls *driverapi.Caller, canRegister bool) *Memory {
	return &Memory{calls: calls, canRegister: canRegister}
}

// Pages returns zeroed host memory that the device can read. It is our own
// where it can be, since the driver's goes away with its context, and Release writes to it.
func (m *Memory) Pages(size int64) (host uintptr, free func() error, err error) {
	if !m.canRegister {
		if err := m.calls.Call(&m.calls.API.HostAlloc, uintptr(unsafe.Pointer(&host)), uintptr(size), driverapi.PinFlags); err != nil {
			return 0, nil, err
		}
		clear(ffi.Bytes(host, size))
		return host, func() error { return m.calls.Call(&m.calls.API.HostFree, host) }, nil
	}
	page, err := shm.Private(size)
	if err != nil {
		return 0, nil, err
	}
	host = ffi.Address(page.Bytes)
	if err := m.calls.Call(&m.calls.API.HostRegister, host, uintptr(len(page.Bytes)), driverapi.PinFlags); err != nil {
		return 0, nil, cmp.Or(err, page.Close())
	}
	return host, func() error { return cmp.Or(m.calls.Call(&m.calls.API.HostUnregister, host), page.Close()) }, nil
}

// GrowWords adds free words. The driver may wait for the device before it gives the memory.
func (m *Memory) GrowWords() error {
	var words []Word
	var cleanup []func() error
	defer func() {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.free, m.cleanup = append(m.free, words...), append(m.cleanup, cleanup...)
	}()
	if driverapi.Have(&m.calls.API.SignalAlloc) {
		for range signalsAhead {
			var addr uintptr
			if err := m.calls.Call(&m.calls.API.SignalAlloc, uintptr(unsafe.Pointer(&addr)), 8, driverapi.SignalMemory); err != nil {
				return err
			}
			ffi.Pointer[atomic.Uint64](addr).Store(0)
			words = append(words, Word{Host: ffi.Pointer[atomic.Uint32](addr), Device: addr})
			cleanup = append(cleanup, func() error { return m.calls.Call(&m.calls.API.MemFree, addr) })
		}
		return nil
	}
	host, free, err := m.Pages(wordBytes)
	if err != nil {
		return err
	}
	cleanup = append(cleanup, free)
	var mapped uintptr
	if err := m.calls.Call(&m.calls.API.HostDevicePointer, uintptr(unsafe.Pointer(&mapped)), host, 0); err != nil {
		return err
	}
	for at := uintptr(0); at < wordBytes; at += cacheLine {
		words = append(words, Word{Host: ffi.Pointer[atomic.Uint32](host + at), Device: mapped + at})
	}
	return nil
}

func (m *Memory) TakeWord() (Word, error) {
	word, ok := m.take()
	for ; !ok; word, ok = m.take() {
		if err := m.GrowWords(); err != nil {
			return word, err
		}
	}
	return word, nil
}

func (m *Memory) take() (word Word, ok bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if n := len(m.free); n > 0 {
		word, m.free = m.free[n-1], m.free[:n-1]
	}
	return word, word.Host != nil
}

func (m *Memory) PutWord(word Word) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.free = append(m.free, word)
}

func (m *Memory) Close() (err error) {
	for _, cleanup := range m.cleanup {
		err = cmp.Or(err, cleanup())
	}
	return err
}

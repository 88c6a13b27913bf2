// Package pinned provides host memory that a GPU can read and write while the host uses it too.
//
// Its main use is a pool of 32-bit words through which a stream and the host signal each other. A stream waits behind a
// gate until the host raises a word, and a collective's stream raises a word to show how far it has come. The host's
// side of both is a plain load or store, so it works even while the driver is stuck.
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
	// cacheLine is the distance between words, so that each has a cache line of its own.
	cacheLine = 64
	// signalsAhead is how many words are allocated at a time where each needs an allocation of its own.
	signalsAhead = 16
	// wordBytes is how much host memory is pinned for words at a time. It has room for 1,024 of them.
	wordBytes = 64 << 10
)

// Memory is one device's source of pinned host memory, with its pool of words. It is safe for concurrent use.
type Memory struct {
	calls *driverapi.Caller
	// canRegister is set if the driver can pin pages that this process has mapped itself.
	canRegister bool

	// mu guards free and cleanup. Opening a gate takes mu, so it is never held across a call to the driver.
	mu   sync.Mutex
	free []Word
	// cleanup has the functions that give the words' memory back.
	cleanup []func() error
}

// Word is a counter that both the host and the device can reach. Its value only grows, and is not reset between users.
// So a word can be used again even before the stream that last waited on it has seen it rise.
type Word struct {
	Host *atomic.Uint32
	// Device is the word's address on the device.
	Device uintptr
}

// New returns the source of pinned memory for the device of calls. It allocates nothing yet.
func New(calls *driverapi.Caller, canRegister bool) *Memory {
	return &Memory{calls: calls, canRegister: canRegister}
}

// Pages returns the host's address of zeroed memory that the device can reach. The caller owns the memory, and gives it
// back with free. The driver may wait for the device's work before it pins memory.
//
// Where the driver allows it, the pages are this process's own and the driver only pins them. Memory that the driver
// allocates goes away with its driver context, and the host still writes to a word when it opens a gate.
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

// GrowWords adds words to the pool. The driver may wait for the device's work before it gives the memory.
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

// TakeWord takes a word out of the pool. If the pool is empty it calls [Memory.GrowWords], and so may block.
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

// PutWord returns a word to the pool. It never calls the driver.
func (m *Memory) PutWord(word Word) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.free = append(m.free, word)
}

// Close frees the memory of all words, which nobody may use any longer. It does not free what [Memory.Pages] gave to
// others.
func (m *Memory) Close() (err error) {
	for _, cleanup := range m.cleanup {
		err = cmp.Or(err, cleanup())
	}
	return err
}

package durable

import (
	"os"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/internal/sys/parcel"
	"github.com/backplane/backplane/sdk"
)

// Memory is one allocation of durable memory. After [Memory.CountIn], either [Memory.Alloc] or [Memory.Import]
// fills in the zero Memory.
type Memory struct {
	layout
	// imported is set if another process allocated the memory.
	imported bool
	// ownAddress is set if the memory's addresses are taken in this process's window, and must be given back.
	ownAddress bool
	// files counts who needs the pieces' descriptors: the program's handle, and each spare that is mapping them.
	files ref.Count
	// size is how many bytes are usable. It changes only under mu.
	size atomic.Int64
	// record knows the damaged bytes. The storages on all devices share it, so damage survives a loss.
	record *damage.Record
	tally  *tally

	// mu guards the fields below. It is held across calls to the owner's backend. It is not held across a call to a
	// spare, because a spare that is stuck must not hold up the device that serves. The exception is the takeover, when
	// no device serves.
	mu lock.Mutex[lock.Durable]
	// pieces are the allocations that lie side by side in the memory. The list only grows.
	pieces []sdk.SharedMemory
	// owner is the memory as a storage of the device that may write it. That device may be lost by now. owner is nil
	// once the memory is closed.
	owner *memory.Storage
	// spare is the memory as a storage of a spare's device, or nil.
	spare *memory.Storage
	// leftBehind has the mappings of earlier owners. This process may still be able to write through them.
	leftBehind []leftMapping
	// sealing is set from the first call of Seal on, and sealed once a call has succeeded.
	sealing, sealed bool
}

// layout is what never changes about durable memory.
type layout struct {
	hardware
	// Address is where kernels see the memory. It is zero if the address may differ from one plugin to the next.
	Address  uint64
	Capacity int64
	Growing  bool
}

// hardware names a device in a way that holds across restarts and processes.
type hardware struct{ Backend, UUID string }

func hardwareOf(d *order.Device) hardware {
	return hardware{d.Instance.Backend.Source.Name, d.Info.UUID}
}

// contents is how far the memory had grown at some moment. A spare maps from such a snapshot, without the mutex.
type contents struct {
	size   int64
	pieces []sdk.SharedMemory
}

func (m *Memory) contentsLocked() contents { return contents{m.size.Load(), m.pieces} }

var errClosed = order.ErrClosed("durable memory")

// Size returns how many bytes are usable.
func (m *Memory) Size() int64 { return m.size.Load() }

// Torn reports whether a device was lost while a write to the memory had not been seen to finish.
func (m *Memory) Torn() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.noticeEndLocked()
	return m.record.Torn()
}

// ClearTorn takes the bytes that losses have torn so far for whole.
func (m *Memory) ClearTorn() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.noticeEndLocked()
	m.record.ClearTorn()
}

// IgnoreDamage takes all the bytes for whole, now and after any later failure or loss.
func (m *Memory) IgnoreDamage() { m.record.Ignore() }

// noticeEndLocked marks as torn what the owner was still writing, if the owner's instance has ended. A loss has done
// that already, but the closing of a runtime has not.
func (m *Memory) noticeEndLocked() {
	if m.owner != nil && m.owner.Device().Instance.Err() != nil {
		m.owner.Device().Journal.Abandon()
	}
}

// Close gives up the descriptors, and the memory's own references to its storages. Buffers keep theirs.
func (m *Memory) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.owner == nil {
		return errClosed
	}
	m.owner.Release()
	if m.spare != nil {
		m.spare.Release()
	}
	m.owner, m.spare, m.leftBehind = nil, nil, nil
	if !m.files.Release() {
		return nil
	}
	return m.free()
}

// releaseFiles gives up a spare's reference to the descriptors. d is the spare's device.
func (m *Memory) releaseFiles(d *order.Device) {
	if m.files.Release() {
		d.Log("close durable", m.free())
	}
}

// free closes the descriptors and gives the addresses back, once nobody else can reach the pieces.
func (m *Memory) free() error {
	m.tally.clear()
	if m.ownAddress {
		putAddresses(m.Address)
	}
	return parcel.CloseAll(m.pieceFiles())
}

// keep adds a piece, whose descriptor the memory now owns.
func (m *Memory) keep(piece sdk.SharedMemory) {
	m.pieces = append(m.pieces, piece)
	m.tally.add(piece.Size)
}

func (m *Memory) pieceFiles() (files []*os.File) {
	for _, piece := range m.pieces {
		files = append(files, piece.File)
	}
	return files
}

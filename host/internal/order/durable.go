package order

import (
	"cmp"
	"errors"
	"os"
	"sync/atomic"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/sdk"
)

// Durable is device memory for which this process holds descriptors, so that it outlives its plugin.
//
// One device owns it at a time, and only that one may write it. A spare can have it mapped as well,
// read-only, and becomes the owner when it takes over.
type Durable struct {
	layout
	// imported is set if another process made it.
	imported bool
	// ownAddress is set if its addresses were taken from this process's window.
	ownAddress bool
	// files has the handle's reference to the descriptors, and one for each spare that is mapping them.
	files ref.Count
	// size changes only under mu.
	size atomic.Int64
	// record knows the damaged bytes, whichever device has them.
	record *damage.Record

	// mu guards the fields below. It is held across calls to the owner, and never across one to a
	// spare, which must not be able to hold the owner up.
	mu lock.Mutex[lock.Durable]
	// pieces lie side by side. The list only grows.
	pieces []sdk.SharedMemory
	// owner is the memory on the device that it was last attached to. It is nil once closed.
	owner *Storage
	// spare is the memory on a device that stands by, or nil.
	spare *Storage
	// leftBehind has the mappings of earlier owners, which this process may still be able to write.
	leftBehind []leftMapping
	// sealing is set from a call of Seal on, and sealed once one has succeeded.
	sealing, sealed bool
}

// layout is what never changes about durable memory.
type layout struct {
	hardware
	// Address is where kernels see it, or zero if that may differ from one plugin to the next.
	Address  uint64
	Capacity int64
	Growing  bool
}

// hardware names a device in a way that holds across restarts and processes.
type hardware struct{ Backend, UUID string }

func (d *Device) hardware() hardware { return hardware{d.Instance.Backend.Source.Name, d.Info.UUID} }

// contents is how far durable memory had grown at some moment.
type contents struct {
	size   int64
	pieces []sdk.SharedMemory
}

func (m *Durable) contentsLocked() contents { return contents{m.size.Load(), m.pieces} }

var errDurableClosed = ErrClosed("durable memory")

// Size returns how many bytes are usable.
func (m *Durable) Size() int64 { return m.size.Load() }

// standbyList has the durable memory that is attached to a spare.
type standbyList struct {
	// mu guards waiting, and is held while memory is attached to the device.
	mu      lock.Mutex[lock.Attach]
	waiting []*Durable
}

// Attach returns the memory on d, which the caller releases, and how much of it is usable there.
func (m *Durable) Attach(d *Device) (st *Storage, size int64, err error) {
	if st, err = m.attach(d); err != nil {
		return nil, 0, err
	}
	if !m.Growing {
		return st, m.Size(), nil
	}
	st.Segment.Mapping.Lock()
	defer st.Segment.Mapping.Unlock()
	return st, st.Segment.grown, nil
}

func (m *Durable) attach(d *Device) (*Storage, error) {
	if err := d.Enter(); err != nil {
		return nil, err
	}
	defer d.Exit()
	d.standby.mu.Lock()
	defer d.standby.mu.Unlock()
	if d.Instance.IsSpare() {
		return m.attachSpareLocked(d)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.moveLocked(d); err != nil {
		return nil, err
	}
	m.owner.Retain()
	return m.owner, nil
}

// moveLocked makes d the owner, unless it is already.
func (m *Durable) moveLocked(d *Device) (err error) {
	if m.owner == nil {
		return errDurableClosed
	}
	old := m.owner.Device()
	if old == d {
		return nil
	}
	if old.Instance.Err() == nil || d.hardware() != m.hardware {
		return m.errElsewhereLocked(d)
	}
	select { // A restart has seen to this. The device of another runtime has not.
	case <-old.Instance.Harmless():
	case <-d.Instance.Context().Done():
		return d.Instance.Err()
	}
	old.journal.Abandon() // The new owner's work must see what was torn.
	a := m.accessLocked()
	st := m.spare
	if st == nil || st.Device() != d {
		st, err = m.mapOn(d, m.contentsLocked(), a)
	} else if err = st.catchUp(m.contentsLocked()); err == nil {
		err = st.protect(a)
	}
	if err != nil {
		return err
	}
	if st == m.spare {
		m.spare = nil
	}
	m.leaveBehindLocked()
	m.owner.Release()
	m.owner = st
	return nil
}

func (m *Durable) errElsewhereLocked(d *Device) error {
	return sdk.Errorf(sdk.ErrWrongDevice, "the memory is attached to %s of another runtime or hardware, not to %s", m.owner.Device().Name, d.Name)
}

// attachSpareLocked maps the memory read-only. It needs the mutex of d's standby list.
func (m *Durable) attachSpareLocked(d *Device) (*Storage, error) {
	st, known, err := m.findOnSpare(d)
	if st != nil || err != nil {
		return st, err
	}
	defer m.releaseFiles(d)
	if st, err = m.mapOn(d, known, standingBy); err != nil {
		return nil, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.owner == nil || d.Instance.Err() != nil { // A spare that is gone must not displace the next.
		st.Release()
		return nil, cmp.Or(d.Instance.Err(), errDurableClosed)
	}
	if m.sealed {
		st.access.Store(uint32(sealed))
	}
	if m.spare != nil {
		m.spare.Release()
	}
	m.spare, d.standby.waiting = st, append(d.standby.waiting, m)
	m.updateSpareLocked() // It may have grown meanwhile.
	st.Retain()
	return st, nil
}

// findOnSpare returns a reference to the memory on d if that is there already. Otherwise it returns what
// to map, and a reference to the files.
func (m *Durable) findOnSpare(d *Device) (_ *Storage, known contents, _ error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.owner == nil {
		return nil, known, errDurableClosed
	}
	for _, st := range []*Storage{m.owner, m.spare} {
		if st != nil && st.Device() == d {
			st.Retain()
			return st, known, nil
		}
	}
	if owner := m.owner.Device().Instance; d.hardware() != m.hardware || (owner.Backend != d.Instance.Backend && owner.Err() == nil) {
		return nil, known, m.errElsewhereLocked(d)
	}
	m.files.Retain()
	return nil, m.contentsLocked(), nil
}

// updateSpareLocked has the spare map what the memory has grown by, so that taking over need not.
func (m *Durable) updateSpareLocked() {
	st, known := m.spare, m.contentsLocked()
	if st == nil || !m.Growing || st.Device().Enter() != nil {
		return
	}
	d := st.Device()
	st.Retain()
	m.files.Retain()
	go func() {
		defer d.Exit()
		defer m.releaseFiles(d)
		defer st.Release()
		d.Note("grow durable", st.catchUp(known)) // Taking over tries again.
	}()
}

// TakeOver implements [supervise.Device].
func (d *Device) TakeOver() error {
	if err := d.Enter(); err != nil {
		return err
	}
	defer d.Exit()
	d.standby.mu.Lock()
	defer d.standby.mu.Unlock()
	for _, m := range d.standby.waiting {
		m.mu.Lock()
		err := m.moveLocked(d)
		m.mu.Unlock()
		if err != nil && !errors.Is(err, errDurableClosed) {
			return d.Fail("attach durable", err)
		}
	}
	d.standby.waiting = nil
	return nil
}

// drop lets the device be collected, since the list and the memory point at each other.
func (l *standbyList) drop() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.waiting = nil
}

// Torn reports whether a device was lost while a write had not been seen to finish.
func (m *Durable) Torn() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.noticeLossLocked()
	return m.record.Torn()
}

// noticeLossLocked tears what the owner was writing, if that is gone.
func (m *Durable) noticeLossLocked() {
	if m.owner != nil && m.owner.Device().Instance.Err() != nil {
		m.owner.Device().journal.Abandon()
	}
}

// ClearTorn forgets the losses so far.
func (m *Durable) ClearTorn() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.noticeLossLocked()
	m.record.ClearTorn()
}

// Close gives up the descriptors, and the memory's own references to its storage.
func (m *Durable) Close() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.owner == nil {
		return errDurableClosed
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

func (m *Durable) releaseFiles(d *Device) {
	if m.files.Release() {
		d.Note("close durable", m.free())
	}
}

// free runs when nobody else can reach the pieces.
func (m *Durable) free() error {
	if m.ownAddress {
		putAddresses(m.Address)
	}
	var err error
	for _, f := range filesOf(m.pieces) {
		err = errors.Join(err, f.Close())
	}
	return err
}

func filesOf(pieces []sdk.SharedMemory) (files []*os.File) {
	for _, piece := range pieces {
		files = append(files, piece.File)
	}
	return files
}

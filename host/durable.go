package host

import (
	"slices"
	"sync"

	"github.com/backplane/backplane/sdk"
)

// Durable is device memory that outlives its plugin. This process holds a
// descriptor for it, and a restarted plugin maps it again.
//
// Backplane knows which queued work writes it, but a wild kernel can damage any
// memory without a trace.
type Durable struct {
	size int64

	mu     sync.Mutex
	shared sdk.SharedMemory
	// storage is the latest attachment. It is nil once the memory is closed.
	storage *storage
	torn    bool
}

// AllocDurable returns size bytes of durable memory with undefined contents,
// which the caller closes. It bypasses the cache, and needs [sdk.CapDurableMemory].
func (d *Device) AllocDurable(size int64) (*Durable, error) {
	m, err := d.allocDurable(size)
	return m, d.fail("allocate durable", err)
}

func (d *Device) allocDurable(size int64) (*Durable, error) {
	if err := d.need(sdk.CapDurableMemory); err != nil {
		return nil, err
	}
	if size <= 0 {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "the size %d is not positive", size)
	}
	if size > d.memory.capacity() {
		return nil, d.memory.errFull(size, nil)
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.exit()
	st, err := d.memory.insist(size, func() (*storage, error) {
		return d.memory.whole(nil, size, sdk.AllocOptions{Shareable: true})
	})
	if err != nil {
		return nil, err
	}
	shared, err := d.drv.ShareMemory(st.segment.memory)
	if err == nil && shared.File == nil {
		err = sdk.Errorf(sdk.ErrInternal, "the backend shared durable memory without a file")
	}
	if err != nil {
		st.release()
		return nil, err
	}
	return &Durable{size: size, shared: shared, storage: st}, nil
}

// Size returns the size in bytes.
func (m *Durable) Size() int64 { return m.size }

// Attach returns a reference to the memory on d, which the caller closes. d is
// the device that it is attached to, or the same hardware after that was lost.
// Check [Durable.Torn] before trusting the contents.
func (m *Durable) Attach(d *Device) (*Buffer, error) {
	const op = "attach durable"
	if d == nil || d.inst == nil {
		return nil, errNil("device")
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.attach(d); err != nil {
		return nil, d.fail(op, err)
	}
	m.storage.refs.Add(1)
	return &Buffer{dev: d, storage: m.storage, size: m.size}, nil
}

func (m *Durable) attach(d *Device) error {
	if m.storage == nil {
		return errClosed("durable memory")
	}
	if err := d.enter(); err != nil {
		return err
	}
	defer d.exit()
	old := m.storage.heap.dev
	if old == d {
		return nil
	}
	if old.Err() == nil || old.info.Backend != d.info.Backend || old.info.UUID != d.info.UUID {
		return sdk.Errorf(sdk.ErrWrongDevice, "the memory is attached to %v of another runtime or hardware, not to %v", old, d)
	}
	if !d.memory.reserve(m.size) {
		return d.memory.errFull(m.size, nil)
	}
	size := m.size
	unreserve := func() { d.memory.reserve(-size) }
	memory, err := d.drv.OpenMemory(m.shared)
	if err != nil {
		unreserve()
		return err
	}
	m.torn = m.isTorn()
	m.storage.release()
	m.storage = d.memory.adopt(nil, d.adoptSegment(memory, size, unreserve), size)
	return nil
}

// Torn reports whether a device was lost while a write to the memory had not
// been seen to finish, by a wait or a query on its stream or on an event there.
// The mark stays until [Durable.ClearTorn].
func (m *Durable) Torn() bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.isTorn()
}

func (m *Durable) isTorn() bool {
	st := m.storage
	if m.torn || st == nil || st.heap.dev.Err() == nil {
		return m.torn
	}
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.writing.Load() > 0 || slices.ContainsFunc(st.uses, func(u use) bool { return u.wrote > u.q.finished.Load() })
}

// ClearTorn says that the caller has repaired the contents, or queued the repair.
func (m *Durable) ClearTorn() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.torn = false
}

// Close gives up the descriptor. The memory is freed once its buffers are closed too.
func (m *Durable) Close() error {
	if m == nil {
		return errNil("durable memory")
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.storage == nil {
		return errClosed("durable memory")
	}
	m.storage.release()
	m.storage = nil
	return m.shared.File.Close()
}

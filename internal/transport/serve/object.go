package serve

import (
	"errors"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/base/ref"
	"github.com/backplane/backplane/sdk"
)

type kind uint8

const (
	memoryKind kind = iota
	streamKind
	eventKind
	gateKind
	moduleKind
	kernelKind
	graphKind
)

func (k kind) String() string {
	return [...]string{"memory", "stream", "event", "gate", "module", "kernel", "graph"}[k]
}

// object is what one of the host's handles stands for.
type object struct {
	id     uint64
	kind   kind
	device *device
	// handle is the backend's own.
	handle uint64
	// forgotten is set once id no longer names it.
	forgotten atomic.Bool
	// refs keeps the object for a wait that the host has given up on.
	refs    ref.Count
	destroy func() error
	// failure is that of a command, kept for the next wait on this stream or event.
	failure atomic.Pointer[error]
	// earlier holds a stream's failure while it is capturing.
	earlier atomic.Pointer[error]
	// capture is the one that a stream has joined last, that an event was recorded in, or that made a graph. It may be nil.
	capture atomic.Pointer[capture]

	waits   streamWaits                    // Of a stream.
	reads   streamWaits                    // Of a stream. One that was given up may be held up by work that came after it.
	size    int64                          // Of memory.
	name    string                         // Of a kernel.
	params  []sdk.Param                    // Of a kernel.
	kernels handle.Table[uint64, struct{}] // Of a module.
}

func (o *object) stream() sdk.Stream { return sdk.Stream(o.handle) }
func (o *object) event() sdk.Event   { return sdk.Event(o.handle) }

func (o *object) release() error {
	if !o.refs.Release() || o.destroy == nil {
		return nil
	}
	return o.destroy()
}

// fail adds err to the kept failure.
func (o *object) fail(err error) {
	for {
		kept, joined := o.failure.Load(), err
		if kept != nil {
			joined = sdk.JoinFailures(*kept, err)
		}
		if o.failure.CompareAndSwap(kept, &joined) {
			return
		}
	}
}

// report returns the kept failure. A stream reports it once.
func (o *object) report() error {
	err := o.failure.Load()
	if err == nil {
		return nil
	}
	if o.kind == streamKind && !errors.Is(*err, sdk.ErrDeviceLost) {
		o.failure.CompareAndSwap(err, nil)
	}
	return *err
}

// add gives o, which the backend has just made, the host's handle id.
func (s *server) add(id uint64, o *object) error {
	o.id = id
	if _, taken := s.objects.Get(id); taken || id == 0 {
		return errors.Join(sdk.Errorf(sdk.ErrInvalidArgument, "the handle %d is not free", id), o.release())
	}
	s.objects.Put(id, o)
	return nil
}

// create has build make an object on an open device, and gives that object the host's handle id. If build returns an
// error, it has made nothing, and its object is ignored.
func (s *server) create(ordinal int32, id uint64, build func(*device) (*object, error)) error {
	d, err := s.device(ordinal)
	if err != nil {
		return err
	}
	o, err := build(d)
	if err != nil {
		return err
	}
	return s.add(id, o)
}

func (s *server) get(id uint64, k kind) (*object, error) {
	recent := &s.recent[id%uint64(len(s.recent))]
	o := recent.Load()
	if o == nil || o.id != id || o.forgotten.Load() {
		o, _ = s.objects.Get(id)
		recent.Store(o)
	}
	if o == nil || o.kind != k {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "no %s has the handle %d", k, id)
	}
	return o, nil
}

// getOn is get for an object that must belong to d.
func (s *server) getOn(d *device, id uint64, k kind) (*object, error) {
	o, err := s.get(id, k)
	if err == nil && o.device != d {
		return nil, sdk.Errorf(sdk.ErrWrongDevice, "the %s belongs to device %d, not to %d", k, o.device.ordinal, d.ordinal)
	}
	return o, err
}

// retain is get for a call that blocks. The caller releases the result.
func (s *server) retain(id uint64, k kind) (*object, error) {
	o, err := s.get(id, k)
	if err == nil && !o.refs.TryRetain() {
		return nil, sdk.Errorf(sdk.ErrClosed, "the %s was destroyed", k)
	}
	return o, err
}

// drop releases what retain returned.
func (s *server) drop(o *object) {
	if err := o.release(); errors.Is(err, sdk.ErrDeviceLost) {
		s.fatal(err)
	}
}

func (s *server) remove(id uint64, k kind) error {
	if _, err := s.get(id, k); err != nil {
		return err
	}
	if o := s.forget(id); o != nil {
		return o.release()
	}
	return nil
}

func (s *server) forget(id uint64) *object {
	o, ok := s.objects.Remove(id)
	if ok {
		o.forgotten.Store(true)
	}
	return o
}

// region checks r against its allocation and returns it in the backend's terms.
func (s *server) region(r sdk.Region) (sdk.Region, *object, error) {
	o, err := s.get(uint64(r.Memory), memoryKind)
	if err != nil {
		return r, nil, err
	}
	if r.Offset < 0 || r.Size <= 0 || r.Size > o.size-r.Offset {
		return r, nil, sdk.Errorf(sdk.ErrOutOfRange, "%d bytes at offset %d do not fit an allocation of %d", r.Size, r.Offset, o.size)
	}
	r.Memory = sdk.Memory(o.handle)
	return r, o, nil
}

// regionOn is region for memory that must belong to d.
func (s *server) regionOn(d *device, r sdk.Region) (sdk.Region, error) {
	r, o, err := s.region(r)
	if err == nil && o.device != d {
		err = sdk.Errorf(sdk.ErrWrongDevice, "the memory belongs to device %d, not to %d", o.device.ordinal, d.ordinal)
	}
	return r, err
}

package arrays

import (
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/plugins/xla/internal/pjrt"
	"github.com/backplane/backplane/plugins/xla/internal/stablehlo"
)

// buffer is a PJRT buffer, which never changes. refs counts its holders: at most one array, and any number of readers.
type buffer struct {
	handle pjrt.Buffer
	shape  stablehlo.Type
	refs   atomic.Int32
}

func newBuffer(h pjrt.Buffer, s stablehlo.Type) *buffer {
	b := &buffer{handle: h, shape: s}
	b.refs.Store(1)
	return b
}

// drop gives up one reference to each of the buffers that is not nil, and frees a buffer if that was the last.
func (d *device) drop(buffers ...*buffer) {
	for _, b := range buffers {
		if b != nil && b.refs.Add(-1) == 0 {
			d.pjrt.Free(b.handle)
		}
	}
}

// array is one allocation, as the host sees it.
type array struct {
	size int64

	// writing guards the right to change the contents. A strided copy and a product read their whole destination and store
	// it back, so no other write may come between. It is taken before the mu of any array.
	writing sync.Mutex
	// mu guards the buffers, and is held while a write makes the next one.
	mu sync.Mutex
	// current has the array's bytes. It is nil while those are undefined, so an allocation costs nothing until its first use.
	current *buffer
	// converted is nil, or has all of current as the type that a kernel last read it as. It does not replace current,
	// because XLA may widen and narrow a small float on its way through a program, which can change the bits of a NaN.
	converted *buffer
}

// replaceLocked makes b, which may be nil, the array's buffer. It takes over the caller's reference.
func (d *device) replaceLocked(a *array, b *buffer) {
	d.drop(a.current, a.converted)
	a.current, a.converted = b, nil
}

// defineLocked gives the array zeros, unless it has a buffer.
func (d *device) defineLocked(a *array) (err error) {
	if a.current == nil {
		a.current, err = d.run(zerosProgram(a.size), stablehlo.Bytes(a.size))
	}
	return err
}

// scalar returns a new buffer of the shape s, which holds the lowest bytes of bits.
func (d *device) scalar(bits uint64, s stablehlo.Type) (*buffer, error) {
	h, err := d.pjrt.Scalar(bits, s.PJRT, s.Dims)
	if err != nil {
		return nil, err
	}
	return newBuffer(h, s), nil
}

// run runs one of the device's own programs, each of which returns a single array, and blocks until it has finished.
// The caller drops the result.
func (d *device) run(code string, result stablehlo.Type, arguments ...pjrt.Buffer) (*buffer, error) {
	p := d.Cache.Acquire(code)
	defer p.Release()
	executable, err := p.Executable()
	if err != nil {
		return nil, err
	}
	results, err := d.pjrt.Execute(executable, arguments, 1, nil)
	if err != nil {
		return nil, err
	}
	return newBuffer(results[0], result), nil
}

// runAt is like run, but passes offset to the program as its last argument.
func (d *device) runAt(offset int64, code string, result stablehlo.Type, arguments ...pjrt.Buffer) (*buffer, error) {
	at, err := d.scalar(uint64(offset), stablehlo.TypeOf(dlpack.Int64))
	if err != nil {
		return nil, err
	}
	defer d.drop(at)
	return d.run(code, result, append(arguments, at.handle)...)
}

// read returns all of the array, as the type wanted if the array has it as that type. The caller drops the buffer.
func (d *device) read(a *array, wanted stablehlo.Type) (*buffer, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if err := d.defineLocked(a); err != nil {
		return nil, err
	}
	b := a.current
	if a.converted != nil && a.converted.shape.Equal(wanted) {
		b = a.converted
	}
	b.refs.Add(1)
	return b, nil
}

// extract returns a new buffer of the shape part, with the bytes of a that start at offset. The caller drops the buffer.
func (d *device) extract(a *array, offset int64, part stablehlo.Type) (*buffer, error) {
	from, err := d.read(a, stablehlo.Type{})
	if err != nil {
		return nil, err
	}
	defer d.drop(from)
	return d.runAt(offset, extractProgram(from.shape, part), part, from.handle)
}

// view is extract for a caller that only reads, and so may share the array's own buffer. A kernel must get exactly the
// shape that it declares, because XLA would take a buffer of another type without complaint, and misread it.
func (d *device) view(a *array, offset int64, part stablehlo.Type) (*buffer, error) {
	from, err := d.read(a, part)
	if err != nil || from.shape.Equal(part) {
		return from, err
	}
	defer d.drop(from)
	converted, err := d.extract(a, offset, part)
	if err != nil || part.Size() != a.size {
		return converted, err
	}
	// The next launch is likely to want the whole array in the same shape, so the array keeps the converted buffer.
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.current == from {
		converted.refs.Add(1)
		if isExact(part) {
			d.replaceLocked(a, converted)
		} else {
			d.drop(a.converted)
			a.converted = converted
		}
	}
	return converted, nil
}

// isExact reports whether an array of the type t keeps any bytes that are put into it.
func isExact(t stablehlo.Type) bool {
	return t.DType.Code == dlpack.CodeInt || t.DType.Code == dlpack.CodeUint || t.DType == dlpack.Float32 || t.DType == dlpack.Float64
}

// take is extract for a caller that will donate the result, and then store new contents. If nobody else is reading the
// array's buffer, and it has the right shape, the caller gets that very buffer.
func (d *device) take(a *array, offset int64, part stablehlo.Type) (*buffer, error) {
	a.mu.Lock()
	if b := a.current; b != nil && b.shape.Equal(part) && b.refs.Load() == 1 {
		defer a.mu.Unlock()
		b.refs.Add(1)
		d.replaceLocked(a, nil)
		return b, nil
	}
	a.mu.Unlock()
	return d.extract(a, offset, part)
}

// store writes part into a at offset. It takes over the caller's reference to part, also if it fails.
func (d *device) store(a *array, offset int64, part *buffer) error {
	a.writing.Lock()
	defer a.writing.Unlock()
	return d.storeLocked(a, offset, part)
}

// storeLocked is store for a caller that holds a.writing.
func (d *device) storeLocked(a *array, offset int64, part *buffer) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if part.shape.Size() == a.size {
		d.replaceLocked(a, part)
		return nil
	}
	defer d.drop(part)
	if err := d.defineLocked(a); err != nil {
		return err
	}
	// Another stream may be reading another part of the old buffer, which must then stay intact.
	old := a.current
	whole, err := d.runAt(offset, insertProgram(old.shape, part.shape, old.refs.Load() == 1), stablehlo.Bytes(a.size), old.handle, part.handle)
	if err == nil {
		d.replaceLocked(a, whole)
	}
	return err
}

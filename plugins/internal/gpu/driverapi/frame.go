package driverapi

import (
	"sync"
	"unsafe"

	"github.com/backplane/backplane/sdk"
)

// Frame is pooled heap memory whose addresses can be given to the driver. Frequent calls use a Frame so that they
// allocate nothing.
type Frame struct {
	// Out receives the results that the driver writes through pointers.
	Out [2]uint64
	// Values holds a launch's arguments. Pointers is the array of their addresses, which is what the driver takes.
	Values   [sdk.MaxParams]uint64
	Pointers [sdk.MaxParams + 1]uintptr
}

var frames = sync.Pool{New: func() any { return new(Frame) }}

// GetFrame returns a frame whose Out is zero. The caller releases the frame after the driver's call has returned.
func GetFrame() *Frame {
	f := frames.Get().(*Frame) // The pool holds nothing else.
	f.Out = [2]uint64{}
	return f
}

// Result returns the address of Out[i], for the driver to write to.
func (f *Frame) Result(i int) uintptr { return uintptr(unsafe.Pointer(&f.Out[i])) }

// Release returns the frame to the pool.
func (f *Frame) Release() { frames.Put(f) }

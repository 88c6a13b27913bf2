package driverapi

import (
	"sync"
	"unsafe"

	"github.com/backplane/backplane/sdk"
)

// frame is heap memory for the arguments and results of a hot call.
type Frame struct {
	Out      [2]uint64
	Values   [sdk.MaxParams]uint64
	Pointers [sdk.MaxParams + 1]uintptr
}

var frames = sync.Pool{New: func() any { return new(Frame) }}

func GetFrame() *Frame {
	f := frames.Get().(*Frame) // The pool holds nothing else.
	f.Out = [2]uint64{}
	return f
}

func (f *Frame) Result(i int) uintptr { return uintptr(unsafe.Pointer(&f.Out[i])) }

func (f *Frame) Release() { frames.Put(f) }

package gpu

import (
	"fmt"

	"github.com/backplane/backplane/internal/sys/ffi"
)

// MaxArgs is the most arguments that a driver call has.
const MaxArgs = 11

// Fn is one driver call.
type Fn struct {
	addr  ffi.Func
	name  string
	arity int
	// Via, if set, is called in place of the symbol.
	Via func(args [MaxArgs]uintptr) int32
}

// Symbol binds an Fn to a function of the library.
type Symbol struct {
	Fn   *Fn
	Name string
	// Signature has a letter for each parameter: p for a pointer or a 64-bit
	// integer, i for a smaller integer or an enum, and s for a struct by value.
	// Calls are checked against it, and tests check it against the vendor's header.
	Signature string
	Required  bool
}

// Required returns a symbol without which the backend is unavailable.
func Required(f *Fn, name, signature string) Symbol { return Symbol{f, name, signature, true} }

// Optional returns a symbol whose absence costs one capability at most.
func Optional(f *Fn, name, signature string) Symbol { return Symbol{f, name, signature, false} }

// API holds the driver's calls. They are named after CUDA's, and take its
// arguments unless a comment says otherwise.
type API struct {
	Init, Version, ErrorName, ErrorString Fn
	// ClearError resets the thread's last error, where there is one.
	ClearError Fn

	DeviceCount, DeviceGet, DeviceName, DeviceUUID, DeviceMemory, DeviceAttribute Fn
	DeviceBusID, CanAccessPeer, EnablePeerAccess                                  Fn
	// Only HIP has these, which fill in the struct of ROCm 6 and that of earlier versions.
	DeviceProperties, OldDeviceProperties Fn
	// Without RetainContext, a device's number stands for its context.
	RetainContext, ReleaseContext, GetContext, SetContext Fn

	MemAlloc, MemFree, MemInfo, HostRegister, HostUnregister, HostDevicePointer, HostAlloc, HostFree Fn
	// Memcpy may take a direction before the stream.
	Memcpy, MemcpyPeer, Memset8, Memset16, Memset32 Fn

	StreamCreate, StreamCreatePriority, PriorityRange, StreamDestroy  Fn
	StreamQuery, StreamSync, StreamWaitEvent, StreamContext, HostFunc Fn
	// WaitValue may take a mask at the end. If there is a SignalAlloc, it can wait
	// only on memory from that.
	WaitValue, WriteValue, SignalAlloc Fn

	EventCreate, EventDestroy, EventRecord, EventQuery, EventSync, EventElapsed Fn

	// ModuleLoad may lack the three arguments for options.
	ModuleLoad, ModuleUnload, ModuleFunction, ParamInfo, FuncAttribute, FuncSetAttribute, Launch Fn
	LaunchCooperative, LaunchEx, Occupancy, ModuleGlobal                                         Fn

	BeginCapture, EndCapture, CaptureInfo, ExchangeCaptureMode    Fn
	GraphInstantiate, GraphLaunch, GraphDestroy, GraphExecDestroy Fn
	UserObjectCreate, UserObjectRelease, GraphRetainUserObject    Fn

	IPCGetMemory, IPCOpenMemory, IPCCloseMemory, IPCGetEvent, IPCOpenEvent Fn

	MemGranularity, MemCreate, MemRelease, AddressReserve, AddressFree Fn
	MemMap, MemUnmap, MemSetAccess, MemExport, MemImport               Fn
}

// resolve binds symbols, and returns the names of the required ones that are missing.
func resolve(lib *ffi.Library, symbols []Symbol) (missing []string) {
	for _, s := range symbols {
		s.Fn.addr, s.Fn.name, s.Fn.arity = lib.Lookup(s.Name), s.Name, len(s.Signature)
		if s.Required && s.Fn.addr == 0 {
			missing = append(missing, s.Name)
		}
	}
	return missing
}

func have(fns ...*Fn) bool {
	for _, f := range fns {
		if f.addr == 0 {
			return false
		}
	}
	return true
}

// fast calls f. Any Go memory that args point to is on the heap and kept alive.
func (f *Fn) fast(args ...uintptr) int32 {
	switch {
	case f.addr == 0:
		return codeNotSupported
	case len(args) != f.arity:
		panic(fmt.Sprintf("%s takes %d arguments and was given %d", f.name, f.arity, len(args)))
	case f.Via != nil:
		var all [MaxArgs]uintptr
		copy(all[:], args)
		return f.Via(all)
	}
	return f.addr.FastInt(args...)
}

// Call calls f. Pointers converted in the argument list are kept alive.
//
//go:uintptrescapes
func (f *Fn) Call(args ...uintptr) int32 { return f.fast(args...) }

// Text calls a function that returns a C string.
func (f *Fn) Text(args ...uintptr) string { return ffi.String(f.addr.Fast(args...)) }

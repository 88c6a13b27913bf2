// Package pjrt calls the few functions of the PJRT C API that the XLA backend needs.
package pjrt

// Invariant: a struct of arguments is on the heap during its call, because its address is converted in the argument
// list of callWith. The struct in turn keeps alive everything that it points to.

import (
	"cmp"
	"fmt"
	"os"
	"runtime"
	"sync"
	"time"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/sdk"
)

// Plugin is a loaded PJRT library.
type Plugin struct {
	Path      string
	Version   string
	minor     int32
	functions []ffi.Func
	getStream ffi.Func
}

// loaded has each plugin by the address of its table of functions. A library is thus initialized only once, however
// many backends use it. The mutex guards plugins, and is held while a library initializes.
var loaded = struct {
	sync.Mutex
	plugins map[uintptr]*Plugin
}{plugins: map[uintptr]*Plugin{}}

// Load opens the library at path.
func Load(path string) (*Plugin, error) {
	// XLA would print its progress among the program's own messages. JAX turns that off in the same way.
	if os.Getenv("TF_CPP_MIN_LOG_LEVEL") == "" {
		_ = os.Setenv("TF_CPP_MIN_LOG_LEVEL", "1") // The name is valid.
	}
	lib, err := ffi.Open(path)
	if err != nil {
		return nil, sdk.Errorf(sdk.ErrUnavailable, "the PJRT library does not load: %w", err)
	}
	var addr uintptr
	if entry := lib.Lookup("GetPjrtApi"); entry != 0 {
		addr = entry.Call()
	}
	if addr == 0 {
		return nil, sdk.Errorf(sdk.ErrUnavailable, "%s is no PJRT plugin: it has no GetPjrtApi, or that returns NULL", path)
	}
	loaded.Lock()
	defer loaded.Unlock()
	if p := loaded.plugins[addr]; p != nil {
		return p, nil
	}
	table := ffi.Pointer[apiTable](addr)
	p := &Plugin{Path: lib.Path(), minor: table.version.minor, Version: fmt.Sprintf("%d.%d", table.version.major, table.version.minor)}
	if table.version.major != apiMajor || table.version.minor < apiMinor || table.size < unsafe.Sizeof(*table) {
		return nil, sdk.Errorf(sdk.ErrUnavailable, "%s has PJRT API %s, and %d.%d or a later %[3]d.x is needed",
			path, p.Version, apiMajor, apiMinor)
	}
	p.functions = unsafe.Slice(ffi.Pointer[ffi.Func](addr+unsafe.Sizeof(*table)), (table.size-unsafe.Sizeof(*table))/8)
	for next := table.extension; next != 0; next = ffi.Pointer[extension](next).next {
		if e := ffi.Pointer[extension](next); e.kind == extensionStream && e.size >= unsafe.Sizeof(*e) {
			p.getStream = ffi.Func(e.getStream)
		}
	}
	if err := call(p, pluginInitialize, &header{}); err != nil {
		return nil, sdk.Errorf(sdk.ErrUnavailable, "%s does not initialize: %w", path, err)
	}
	loaded.plugins[addr] = p
	return p, nil
}

// invoke calls f with args, and returns the PJRT_Error, which is zero for a success. It first fills in the size at the
// start of args, unless the caller has set it.
func invoke[T any](f ffi.Func, args *T) uintptr {
	if size := (*uintptr)(unsafe.Pointer(args)); *size == 0 {
		*size = unsafe.Sizeof(*args)
	}
	return callWith(f, uintptr(unsafe.Pointer(args)))
}

// callWith is f.Call without a slice to allocate.
//
//go:uintptrescapes
func callWith(f ffi.Func, args uintptr) uintptr { return f.Fast(args) }

// call calls the plugin's function in the slot s with args, and turns a failure into an [sdk.Error].
func call[T any](p *Plugin, s slot, args *T) error {
	if int(s) >= len(p.functions) || p.functions[s] == 0 {
		return sdk.Errorf(sdk.ErrUnsupported, "%s lacks function %d of the PJRT API", p.Path, s)
	}
	return p.takeError(invoke(p.functions[s], args))
}

// takeError converts the PJRT_Error e to an [sdk.Error], and destroys e. It returns nil if e is zero.
func (p *Plugin) takeError(e uintptr) error {
	if e == 0 {
		return nil
	}
	message, code := &listArgs{handle: e}, &intArgs{header: header{size: intArgsSize}, handle: e}
	invoke(p.functions[errorMessage], message)
	invoke(p.functions[errorGetCode], code)
	text := string(ffi.Bytes(message.data, int64(message.count)))
	invoke(p.functions[errorDestroy], &handleArgs{handle: e})

	return &sdk.Error{Code: portable(code.result, text), VendorCode: int64(code.result), Err: fmt.Errorf("PJRT: %s", text)}
}

func portable(code int32, text string) sdk.Code {
	switch {
	case driverapi.MentionsLoss(text):
		return sdk.ErrDeviceLost // PJRT has no code for a lost device, and only passes on the driver's words.
	case code == codeInvalidArgument:
		return sdk.ErrInvalidArgument
	case code == codeResourceExhausted:
		return sdk.ErrOutOfMemory
	case code == codeUnimplemented:
		return sdk.ErrUnsupported
	}
	return sdk.ErrInternal
}

func (p *Plugin) destroy(s slot, h uintptr) error { return call(p, s, &handleArgs{handle: h}) }

func (p *Plugin) word(s slot, h uintptr) (uintptr, error) {
	args := &wordArgs{handle: h}
	err := call(p, s, args)
	return args.result, err
}

func (p *Plugin) text(s slot, h uintptr) (string, error) {
	args := &listArgs{handle: h}
	err := call(p, s, args)
	return string(ffi.Bytes(args.data, int64(args.count))), err
}

// readiness returns a function that reports, without waiting, whether a wait for the event would end at once.
func (p *Plugin) readiness(event uintptr) func() bool {
	args := &boolArgs{header: header{size: boolArgsSize}, handle: event}
	return func() bool { return call(p, eventIsReady, args) != nil || args.result }
}

// spin polls an event until it is ready, but only for about as long as going to sleep and being woken would take.
func (p *Plugin) spin(event uintptr) {
	const spinTime = 30 * time.Microsecond
	if runtime.NumCPU() == 1 {
		return
	}
	for start, ready := time.Now(), p.readiness(event); !ready() && time.Since(start) < spinTime; {
	}
}

// await blocks until an event is ready, destroys the event, and returns the failure of the work before it.
func (p *Plugin) await(event uintptr) error {
	p.spin(event)
	args := &handleArgs{handle: event}
	return cmp.Or(call(p, eventAwait, args), call(p, eventDestroy, args))
}

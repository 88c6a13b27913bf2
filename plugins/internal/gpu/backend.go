package gpu

import (
	"bytes"
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"os"
	"strings"
	"sync"
	"unsafe"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/ffi"
	"github.com/backplane/backplane/internal/handle"
	"github.com/backplane/backplane/sdk"
)

const (
	uuidSize = 16
	// A library that only stands in for the vendor's says so through this symbol.
	emulationSymbol = "backplane_emulation"
)

type backend struct {
	vendor   *Vendor
	library  string
	api      API
	traits   Traits
	handles  []int32
	info     func() (sdk.Info, error)
	compiler func() (*compiler, error)
	open     handle.Table[uint64, *device]
}

// New returns the backend for v, which loads the library when it is described. That
// is the one at the path library, unless this is empty.
func New(v *Vendor, library string) sdk.Backend {
	b := &backend{vendor: v, library: library}
	b.info = sync.OnceValues(b.load)
	return b
}

func (b *backend) fail(f *Fn, code int32) error {
	if code == 0 {
		return nil
	}
	return &sdk.Error{Code: portable(code), VendorCode: int64(code), Err: fmt.Errorf("%s: %s", f.name, b.vendor.Describe(&b.api, code))}
}

// call is for functions that need no context.
//
//go:uintptrescapes
func (b *backend) call(f *Fn, args ...uintptr) error { return b.fail(f, f.fast(args...)) }

func (v *Vendor) openLibrary(path string) (*ffi.Library, error) {
	origin := "the given library"
	if path == "" {
		origin, path = v.EnvLibrary, os.Getenv(v.EnvLibrary)
	}
	if path != "" {
		lib, err := ffi.Open(path)
		if err != nil {
			return nil, sdk.Errorf(sdk.ErrUnavailable, "%s does not load: %w", origin, err)
		}
		return lib, nil
	}
	names := v.Libraries()
	lib, err := ffi.Open(names...)
	if err != nil {
		reason, _, _ := strings.Cut(err.Error(), "; ")
		return nil, sdk.Errorf(sdk.ErrUnavailable, "%s. %s, or set %s", reason, v.Advice, v.EnvLibrary)
	}
	return lib, nil
}

func (b *backend) load() (sdk.Info, error) {
	lib, err := b.vendor.openLibrary(b.library)
	if err != nil {
		return sdk.Info{}, err
	}
	info := sdk.Info{Library: lib.Path()}
	if missing := resolve(lib, b.vendor.Symbols(&b.api)); len(missing) > 0 {
		return sdk.Info{}, sdk.Errorf(sdk.ErrUnavailable, "%s lacks %s; it is too old, or another library",
			info.Library, strings.Join(missing[:min(len(missing), 3)], ", "))
	}
	if emulation := lib.Lookup(emulationSymbol); emulation != 0 {
		info.Emulation = ffi.String(emulation.Call())
	}
	b.compiler = sync.OnceValues(func() (*compiler, error) { return b.vendor.Compiler.load(lib) })

	// HIP's versions disagree on what hipInit says of a machine with no device.
	var count, version int32
	initialized, counted := b.api.Init.Call(0), b.api.DeviceCount.Call(uintptr(unsafe.Pointer(&count)))
	if initialized == codeNoDevice || counted == codeNoDevice || (initialized == 0 && counted == 0 && count == 0) {
		return sdk.Info{}, &sdk.Error{
			Code: sdk.ErrUnavailable, VendorCode: codeNoDevice,
			Err: fmt.Errorf("%s finds no device. Check that one is installed and visible to this process", info.Library),
		}
	}
	err = cmp.Or(b.fail(&b.api.Init, initialized), b.fail(&b.api.DeviceCount, counted), b.call(&b.api.Version, uintptr(unsafe.Pointer(&version))))
	b.traits = b.vendor.Traits(int(version))
	info.Driver = b.traits.Version
	for ordinal := int32(0); ordinal < count && err == nil; ordinal++ {
		var d sdk.DeviceInfo
		d, err = b.describe(ordinal, count)
		info.Devices = append(info.Devices, d)
	}
	if err != nil {
		e := sdk.AsError(err)
		e.Code = sdk.ErrUnavailable
		return sdk.Info{}, e
	}
	return info, nil
}

func (b *backend) describe(ordinal, count int32) (sdk.DeviceInfo, error) {
	api := &b.api
	var h int32
	var total int64
	var name [256]byte
	var uuid [uuidSize]byte
	if err := b.call(&api.DeviceGet, uintptr(unsafe.Pointer(&h)), uintptr(ordinal)); err != nil {
		return sdk.DeviceInfo{}, err
	}
	b.handles = append(b.handles, h)
	err := cmp.Or(
		b.call(&api.DeviceName, uintptr(unsafe.Pointer(&name)), uintptr(len(name)), uintptr(h)),
		b.call(&api.DeviceMemory, uintptr(unsafe.Pointer(&total)), uintptr(h)))
	model, _, _ := bytes.Cut(name[:], []byte{0})
	info := sdk.DeviceInfo{
		Type: "cuda", Model: string(model), Accelerator: true, TotalMemory: total,
		Capabilities:    b.capabilities(h, count),
		Formats:         append(append([]sdk.Format{}, b.vendor.Binaries...), sdk.FormatCUDA),
		MaxBlockThreads: int(b.attribute(h, b.vendor.Attributes.MaxBlockThreads)),
		DLPack:          dlpack.Device{Type: b.vendor.DLPack, ID: ordinal},
		UUID:            fmt.Sprintf("%s/%d", model, ordinal),
	}
	if api.DeviceUUID.Call(uintptr(unsafe.Pointer(&uuid)), uintptr(h)) == 0 {
		info.UUID = hex.EncodeToString(uuid[:])
	}
	return info, err
}

// attribute returns zero for one that the driver does not know.
func (b *backend) attribute(device, attribute int32) (value int32) {
	if b.api.DeviceAttribute.Call(uintptr(unsafe.Pointer(&value)), uintptr(attribute), uintptr(device)) != 0 {
		return 0
	}
	return value
}

// supports takes a zero attribute to mean that the vendor always does.
func (b *backend) supports(device, attribute int32) bool {
	return attribute == 0 || b.attribute(device, attribute) != 0
}

func (b *backend) capabilities(device, count int32) sdk.Capabilities {
	api, attrs := &b.api, &b.vendor.Attributes
	pinned := have(&api.HostRegister, &api.HostUnregister)
	virtual := b.traits.VirtualMemory && have(&api.MemGranularity, &api.MemCreate, &api.MemRelease, &api.AddressReserve,
		&api.AddressFree, &api.MemMap, &api.MemUnmap, &api.MemSetAccess, &api.MemExport, &api.MemImport) &&
		b.supports(device, attrs.VirtualMemory) && b.supports(device, attrs.FileHandles)
	caps := sdk.CapKernels | sdk.CapGrids | sdk.CapDLPack | sdk.CapNative | sdk.CapStableAddresses
	for c, has := range map[sdk.Capabilities]bool{
		sdk.CapTiming:       have(&api.EventElapsed),
		sdk.CapPriorities:   have(&api.StreamCreatePriority, &api.PriorityRange),
		sdk.CapPinnedMemory: pinned,
		sdk.CapPeer:         count > 1 && have(&api.MemcpyPeer),
		sdk.CapCallbacks:    have(&api.HostFunc),
		sdk.CapGates: have(&api.WaitValue) && b.supports(device, attrs.WaitValue) &&
			(have(&api.SignalAlloc) || (pinned && have(&api.HostDevicePointer))),
		sdk.CapCapture: have(&api.BeginCapture, &api.EndCapture, &api.GraphInstantiate, &api.GraphLaunch,
			&api.GraphDestroy, &api.GraphExecDestroy),
		sdk.CapForeignCapture: have(&api.CaptureInfo),
		sdk.CapMemoryInfo:     have(&api.MemInfo),
		sdk.CapSharedMemory:   virtual || have(&api.IPCGetMemory, &api.IPCOpenMemory, &api.IPCCloseMemory),
		sdk.CapSharedEvents:   have(&api.IPCGetEvent, &api.IPCOpenEvent),
		sdk.CapDurableMemory:  virtual,
	} {
		if has {
			caps |= c
		}
	}
	return caps
}

func (b *backend) Describe(context.Context) (sdk.Info, error) { return b.info() }

func (b *backend) Open(_ context.Context, ordinal int) (sdk.Device, error) {
	info, err := b.info()
	if err != nil {
		return nil, err
	}
	if ordinal < 0 || ordinal >= len(info.Devices) {
		return nil, sdk.Errorf(sdk.ErrNotFound, "no device %d among %d", ordinal, len(info.Devices))
	}
	d := &device{
		backend: b, api: &b.api, ordinal: ordinal, handle: b.handles[ordinal], caps: info.Devices[ordinal].Capabilities,
		context: uintptr(ordinal), unbound: b.traits.StreamsCarryContext,
	}
	if err := d.open(); err != nil {
		return nil, err
	}
	b.open.Put(uint64(ordinal), d)
	return d, nil
}

// Close leaves the library loaded, since drivers do not survive being unloaded.
func (*backend) Close() error { return nil }

package gpu

import (
	"bytes"
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"maps"
	"slices"
	"sync"
	"unsafe"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/hostcode"
	"github.com/backplane/backplane/sdk"
)

const (
	uuidSize = 16
	// A library that only stands in for the vendor's says so through this symbol.
	emulationSymbol = "backplane_emulation"
)

type backend struct {
	vendor *Vendor
	// These are paths that take the place of a search, unless they are empty.
	library, compiler, blas, nccl string
	// These two are for codecache.Open.
	cacheFolder, cacheMiB string
	hostModules           map[string]sdk.HostModule
	lib                   *ffi.Library
	version               int
	api                   API
	traits                Traits
	handles               []int32
	info                  func() (sdk.Info, error)
	open                  handle.Table[uint64, *device]
	groups                groups
	outcomes              outcomes
}

// Config is what a program has set for a backend.
type Config struct {
	// Library is the driver's path, or empty for a search.
	Library     string
	HostModules map[string]sdk.HostModule
}

// New returns the backend for v, which loads the driver when it is described.
func New(v *Vendor, c Config) sdk.Backend {
	b := &backend{vendor: v, library: c.Library}
	b.hostModules = hostcode.WithProbes(c.HostModules, b.fillProbe)
	b.info = sync.OnceValues(b.load)
	return b
}

// Configure implements [sdk.Configurer].
func (b *backend) Configure(options map[string]string) error {
	known := map[string]*string{"library": &b.library, "compiler": &b.compiler, "collectives": &b.nccl, "cache": &b.cacheFolder, "cache-mib": &b.cacheMiB}
	if b.vendor.BLAS != nil {
		known["blas"] = &b.blas
	}
	for name, value := range options {
		if known[name] == nil {
			return sdk.Errorf(sdk.ErrInvalidArgument, "it has no option %q; there are %q", name, slices.Sorted(maps.Keys(known)))
		}
		*known[name] = value
	}
	return nil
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

func (b *backend) load() (sdk.Info, error) {
	lib, count, err := b.findDriver()
	if err != nil {
		return sdk.Info{}, err
	}
	b.lib = lib
	info := sdk.Info{Library: lib.Path()}
	if emulation := lib.Lookup(emulationSymbol); emulation != 0 {
		info.Emulation = ffi.String(emulation.Call())
	}
	var version int32
	err = b.call(&b.api.Version, uintptr(unsafe.Pointer(&version)))
	b.version, b.traits = int(version), b.vendor.Traits(int(version))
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
	if err := b.call(&api.DeviceGet, uintptr(unsafe.Pointer(&h)), uintptr(ordinal)); err != nil {
		return sdk.DeviceInfo{}, err
	}
	b.handles = append(b.handles, h)
	err := cmp.Or(
		b.call(&api.DeviceName, uintptr(unsafe.Pointer(&name)), uintptr(len(name)), uintptr(h)),
		b.call(&api.DeviceMemory, uintptr(unsafe.Pointer(&total)), uintptr(h)))
	model, _, _ := bytes.Cut(name[:], []byte{0})
	caps := b.capabilities(h, count)
	info := sdk.DeviceInfo{
		Type: "cuda", Model: string(model), Accelerator: true, TotalMemory: total,
		Capabilities:    caps,
		Formats:         slices.Concat(b.vendor.Binaries, []sdk.Format{sdk.FormatCUDA}, hostcode.Formats),
		MaxBlockThreads: int(b.attribute(h, b.vendor.Attributes.MaxBlockThreads, 0)),
		DLPack:          dlpack.Device{Type: b.vendor.DLPack, ID: ordinal},
		UUID:            cmp.Or(b.identity(h), fmt.Sprintf("%s/%d", model, ordinal)),
		Operations:      b.operations(h, caps),
		Properties:      b.properties(h, total),
	}
	return info, err
}

// identity returns what tells a device from all others, whichever of them a process sees.
func (b *backend) identity(device int32) string {
	var uuid [uuidSize]byte
	if b.api.DeviceUUID.Call(uintptr(unsafe.Pointer(&uuid)), uintptr(device)) == 0 {
		// AMD's cards without a serial number all have "XX", or nothing.
		if serial := string(bytes.TrimRight(uuid[:], "\x00")); serial != "XX" && serial != "" {
			return hex.EncodeToString(uuid[:])
		}
	}
	if address := b.busID(device); address != "" {
		return "pci-" + address
	}
	return ""
}

// attribute returns unknown for one that the vendor, or this version of its driver, lacks.
func (b *backend) attribute(device, attribute, unknown int32) (value int32) {
	if attribute == 0 || b.api.DeviceAttribute.Call(uintptr(unsafe.Pointer(&value)), uintptr(attribute), uintptr(device)) != 0 {
		return unknown
	}
	return value
}

// supports takes a zero attribute to mean that the vendor always does.
func (b *backend) supports(device, attribute int32) bool {
	return attribute == 0 || b.attribute(device, attribute, 0) != 0
}

// denies is for features that are older than their attribute, which a driver may not know.
func (b *backend) denies(device, attribute int32) bool { return b.attribute(device, attribute, 1) == 0 }

func (b *backend) capabilities(device, count int32) sdk.Capabilities {
	api, attrs := &b.api, &b.vendor.Attributes
	pinned := have(&api.HostRegister, &api.HostUnregister) && !b.denies(device, attrs.HostRegister)
	ipc := have(&api.IPCGetMemory, &api.IPCOpenMemory, &api.IPCCloseMemory) && b.attribute(device, attrs.Integrated, 0) == 0
	virtual := b.hasDurableMemory(device)
	caps := sdk.CapKernels | sdk.CapGrids | sdk.CapDLPack | sdk.CapNative | sdk.CapStableAddresses
	for c, has := range map[sdk.Capabilities]bool{
		sdk.CapTiming:       have(&api.EventElapsed),
		sdk.CapPriorities:   have(&api.StreamCreatePriority, &api.PriorityRange),
		sdk.CapPinnedMemory: pinned,
		sdk.CapPeer:         count > 1 && have(&api.MemcpyPeer),
		sdk.CapCallbacks:    have(&api.HostFunc),
		sdk.CapGates: have(&api.WaitValue) && b.supports(device, attrs.WaitValue) &&
			(have(&api.SignalAlloc) || ((pinned || have(&api.HostAlloc, &api.HostFree)) && have(&api.HostDevicePointer))),
		sdk.CapCapture: have(&api.BeginCapture, &api.EndCapture, &api.GraphInstantiate, &api.GraphLaunch,
			&api.GraphDestroy, &api.GraphExecDestroy),
		sdk.CapForeignCapture: have(&api.CaptureInfo),
		sdk.CapMemoryInfo:     have(&api.MemInfo),
		sdk.CapSharedMemory:   virtual || ipc,
		sdk.CapSharedEvents:   have(&api.IPCGetEvent, &api.IPCOpenEvent) && !b.denies(device, attrs.SharedEvents),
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
		properties: info.Devices[ordinal].Properties, context: uintptr(ordinal), unbound: b.traits.StreamsCarryContext,
	}
	d.compiler = sync.OnceValues(d.findCompiler)
	if err := d.open(); err != nil {
		return nil, err
	}
	b.open.Put(uint64(ordinal), d)
	declared, _ := driver.Complete(d, d.caps) // What this device lacks says so, and reaches no driver.
	if b.vendor.Wrap != nil {
		return b.vendor.Wrap(declared), nil
	}
	return declared, nil
}

// Close leaves the library loaded, since drivers do not survive being unloaded.
func (*backend) Close() error { return nil }

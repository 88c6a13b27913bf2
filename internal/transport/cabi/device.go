package cabi

// Invariant: pointers become uintptr only in the argument list of call, which
// moves what they point to onto the heap and keeps it alive.

import (
	"context"
	"errors"
	"os"
	"runtime"
	"time"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

type device struct {
	backend    *backend
	table      *cPlugin
	ordinal    int
	self       uintptr
	operations []sdk.Operation
}

func flag(set bool) int32 {
	if set {
		return 1
	}
	return 0
}

func allocOptions(o sdk.AllocOptions) *cAllocOptions {
	return &cAllocOptions{
		StructSize: unsafe.Sizeof(cAllocOptions{}),
		Shape:      unsafe.SliceData(o.Shape), Ndim: int32(len(o.Shape)), Dtype: o.DType, Shareable: flag(o.Shareable),
		Growing: int64(flag(o.Growing)), Address: o.Address,
	}
}

func (d *device) Close() error {
	d.backend.devices.Remove(uint64(d.ordinal))
	return call(d.table.Close, d.self)
}

func (d *device) Alloc(size int64, opts sdk.AllocOptions) (m sdk.Memory, err error) {
	err = call(d.table.Alloc, d.self, uintptr(size), uintptr(unsafe.Pointer(allocOptions(opts))), uintptr(unsafe.Pointer(&m)))
	return m, err
}

func (d *device) Free(m sdk.Memory) error { return call(d.table.Free, d.self, uintptr(m)) }

// Write and Read cannot be interrupted, so they first wait for the stream. SyncStream would not
// do: it can return while later work is still queued, and the transfer would block behind that.
func (d *device) Write(ctx context.Context, s sdk.Stream, dst sdk.Region, src []byte) error {
	if err := d.sync(ctx, d.table.SyncStream, uintptr(s)); err != nil {
		return err
	}
	return call(d.table.Write, d.self, uintptr(s), uintptr(unsafe.Pointer(&dst)), uintptr(unsafe.Pointer(&src[0])))
}

func (d *device) Read(ctx context.Context, s sdk.Stream, dst []byte, src sdk.Region) error {
	if err := d.sync(ctx, d.table.SyncStream, uintptr(s)); err != nil {
		return err
	}
	return call(d.table.Read, d.self, uintptr(s), uintptr(unsafe.Pointer(&dst[0])), uintptr(unsafe.Pointer(&src)))
}

func (d *device) Copy(s sdk.Stream, dst, src sdk.Region) error {
	return call(d.table.Copy, d.self, uintptr(s), uintptr(unsafe.Pointer(&dst)), uintptr(unsafe.Pointer(&src)))
}

func (d *device) Fill(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
	return call(d.table.Fill, d.self, uintptr(s), uintptr(unsafe.Pointer(&dst)), uintptr(pattern), uintptr(width))
}

func (d *device) NewStream(opts sdk.StreamOptions) (s sdk.Stream, err error) {
	c := cStreamOptions{unsafe.Sizeof(cStreamOptions{}), int32(opts.Priority), 0}
	err = call(d.table.NewStream, d.self, uintptr(unsafe.Pointer(&c)), uintptr(unsafe.Pointer(&s)))
	return s, err
}

func (d *device) DestroyStream(s sdk.Stream) error {
	return call(d.table.DestroyStream, d.self, uintptr(s))
}

func (d *device) NewEvent(opts sdk.EventOptions) (e sdk.Event, err error) {
	c := cEventOptions{unsafe.Sizeof(cEventOptions{}), flag(opts.Timing), flag(opts.Shareable)}
	err = call(d.table.NewEvent, d.self, uintptr(unsafe.Pointer(&c)), uintptr(unsafe.Pointer(&e)))
	return e, err
}

func (d *device) DestroyEvent(e sdk.Event) error {
	return call(d.table.DestroyEvent, d.self, uintptr(e))
}

func (d *device) RecordEvent(e sdk.Event, s sdk.Stream) error {
	return call(d.table.RecordEvent, d.self, uintptr(e), uintptr(s))
}

func (d *device) WaitEvent(s sdk.Stream, e sdk.Event) error {
	return call(d.table.WaitEvent, d.self, uintptr(s), uintptr(e))
}

func (d *device) Hold(s sdk.Stream) (g sdk.Gate, err error) {
	err = call(d.table.Hold, d.self, uintptr(s), uintptr(unsafe.Pointer(&g)))
	return g, err
}

func (d *device) Release(g sdk.Gate) error { return call(d.table.Release, d.self, uintptr(g)) }

func (d *device) Elapsed(start, end sdk.Event) (t time.Duration, err error) {
	err = call(d.table.Elapsed, d.self, uintptr(start), uintptr(end), uintptr(unsafe.Pointer(&t)))
	return t, err
}

func (d *device) PriorityRange() (int, int, error) {
	var lowest, highest int32
	err := call(d.table.PriorityRange, d.self, uintptr(unsafe.Pointer(&lowest)), uintptr(unsafe.Pointer(&highest)))
	return int(lowest), int(highest), err
}

// later hands fn to an entry that calls it once.
func (d *device) later(entry ffi.Func, s sdk.Stream, fn func()) error {
	trampoline, arg := ffi.OneShot(fn)
	err := call(entry, d.self, uintptr(s), trampoline, arg)
	if err != nil {
		ffi.Cancel(arg)
	}
	return err
}

func (d *device) Callback(s sdk.Stream, fn func()) error { return d.later(d.table.Callback, s, fn) }

func (d *device) MemoryInfo() (free, total int64, err error) {
	err = call(d.table.MemoryInfo, d.self, uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total)))
	return free, total, err
}

func (d *device) Pin(pages []byte) (m sdk.Memory, err error) {
	err = call(d.table.Pin, d.self, ffi.Address(pages), uintptr(len(pages)), uintptr(unsafe.Pointer(&m)))
	return m, err
}

func (d *device) peer(ordinal int) (uintptr, error) {
	peer, ok := d.backend.devices.Get(uint64(ordinal))
	if !ok {
		return 0, sdk.Errorf(sdk.ErrInvalidArgument, "device %d is not open", ordinal)
	}
	return peer, nil
}

func (d *device) CopyPeer(s sdk.Stream, dst sdk.Region, ordinal int, src sdk.Region) error {
	peer, err := d.peer(ordinal)
	if err != nil {
		return err
	}
	return call(d.table.CopyPeer, d.self, uintptr(s), uintptr(unsafe.Pointer(&dst)), peer, uintptr(unsafe.Pointer(&src)))
}

func (d *device) WaitPeerEvent(s sdk.Stream, ordinal int, e sdk.Event) error {
	peer, err := d.peer(ordinal)
	if err != nil {
		return err
	}
	return call(d.table.WaitPeerEvent, d.self, uintptr(s), peer, uintptr(e))
}

func (d *device) LoadModule(_ context.Context, src sdk.Source) (m sdk.Module, err error) {
	var names, texts []string
	for name, text := range src.Headers {
		names, texts = append(names, name), append(texts, string(text))
	}
	c := cSource{
		StructSize: unsafe.Sizeof(cSource{}), Format: ffi.CString(string(src.Format)),
		Code: unsafe.SliceData(src.Code), CodeSize: uintptr(len(src.Code)),
		Options: ffi.CStrings(src.Options), OptionCount: uintptr(len(src.Options)),
		HeaderNames: ffi.CStrings(names), HeaderTexts: ffi.CStrings(texts), HeaderCount: uintptr(len(names)),
		Names: ffi.CStrings(src.Names), NameCount: uintptr(len(src.Names)),
	}
	err = call(d.table.LoadModule, d.self, uintptr(unsafe.Pointer(&c)), uintptr(unsafe.Pointer(&m)))
	return m, err
}

func (d *device) UnloadModule(m sdk.Module) error {
	return call(d.table.UnloadModule, d.self, uintptr(m))
}

func (d *device) Kernel(m sdk.Module, name string, params []sdk.Param) (k sdk.Kernel, err error) {
	c := make([]cParam, len(params))
	for i, p := range params {
		c[i] = cParam{p.DType, uint32(p.Access)}
	}
	err = call(d.table.Kernel, d.self, uintptr(m), uintptr(unsafe.Pointer(ffi.CString(name))),
		uintptr(unsafe.Pointer(unsafe.SliceData(c))), uintptr(len(c)), uintptr(unsafe.Pointer(&k)))
	return k, err
}

func (d *device) Launch(s sdk.Stream, l *sdk.Launch) error {
	c := cLaunch{unsafe.Sizeof(cLaunch{}), l.Kernel, unsafe.SliceData(l.Args), uintptr(len(l.Args)), l.Grid, l.Block, l.SharedBytes, 0}
	return call(d.table.Launch, d.self, uintptr(s), uintptr(unsafe.Pointer(&c)))
}

func (d *device) Probes() (sdk.Source, error) {
	c := cSource{StructSize: unsafe.Sizeof(cSource{})}
	if err := call(d.table.Probes, d.self, uintptr(unsafe.Pointer(&c))); err != nil {
		return sdk.Source{}, err
	}
	text := func(p *byte) string { return ffi.String(uintptr(unsafe.Pointer(p))) }
	src := sdk.Source{Format: sdk.Format(text(c.Format)), Code: append([]byte{}, unsafe.Slice(c.Code, c.CodeSize)...)}
	for _, option := range unsafe.Slice(c.Options, c.OptionCount) {
		src.Options = append(src.Options, text(option))
	}
	return src, nil
}

func (d *device) BeginCapture(s sdk.Stream) error {
	return call(d.table.BeginCapture, d.self, uintptr(s))
}

func (d *device) EndCapture(s sdk.Stream) (g sdk.Graph, err error) {
	err = call(d.table.EndCapture, d.self, uintptr(s), uintptr(unsafe.Pointer(&g)))
	return g, err
}

func (d *device) LaunchGraph(s sdk.Stream, g sdk.Graph) error {
	return call(d.table.LaunchGraph, d.self, uintptr(s), uintptr(g))
}

func (d *device) DestroyGraph(g sdk.Graph) error {
	return call(d.table.DestroyGraph, d.self, uintptr(g))
}

func (d *device) CaptureID(s sdk.Stream) (id uint64, err error) {
	err = call(d.table.CaptureID, d.self, uintptr(s), uintptr(unsafe.Pointer(&id)))
	return id, err
}

func (d *device) OnGraphRelease(s sdk.Stream, fn func()) error {
	return d.later(d.table.OnGraphRelease, s, fn)
}

func (d *device) Unobtrusively(fn func()) {
	trampoline, arg := ffi.OneShot(fn)
	d.table.Unobtrusively.Fast(d.self, trampoline, arg)
}

func (d *device) Lend(_ context.Context, m sdk.Memory) (addr uintptr, err error) {
	err = call(d.table.Lend, d.self, uintptr(m), uintptr(unsafe.Pointer(&addr)))
	return addr, err
}

func (d *device) Reclaim(m sdk.Memory) error { return call(d.table.Reclaim, d.self, uintptr(m)) }

func (d *device) Borrow(addr uintptr, size int64, opts sdk.AllocOptions) (m sdk.Memory, err error) {
	err = call(d.table.Borrow, d.self, addr, uintptr(size), uintptr(unsafe.Pointer(allocOptions(opts))), uintptr(unsafe.Pointer(&m)))
	return m, err
}

func (d *device) ImportStream(s sdk.Stream) (native uintptr, ok bool, err error) {
	err = call(d.table.ImportStream, d.self, uintptr(s), uintptr(unsafe.Pointer(&native)))
	if errors.Is(err, sdk.ErrUnsupported) {
		return 0, false, nil
	}
	return native, err == nil, err
}

func (d *device) NativeStream(s sdk.Stream) (native uintptr, err error) {
	err = call(d.table.NativeStream, d.self, uintptr(s), uintptr(unsafe.Pointer(&native)))
	return native, err
}

func (d *device) WrapStream(native uintptr) (s sdk.Stream, err error) {
	err = call(d.table.WrapStream, d.self, native, uintptr(unsafe.Pointer(&s)))
	return s, err
}

func (d *device) Bind() (previous uintptr, err error) {
	err = call(d.table.Bind, d.self, uintptr(unsafe.Pointer(&previous)))
	return previous, err
}

func (d *device) Unbind(previous uintptr) { d.table.Unbind.Fast(d.self, previous) }

func (d *device) share(entry ffi.Func, h uintptr) (sdk.SharedMemory, error) {
	c := cShared{StructSize: unsafe.Sizeof(cShared{}), Fd: -1}
	if err := call(entry, d.self, h, uintptr(unsafe.Pointer(&c))); err != nil {
		return sdk.SharedMemory{}, err
	}
	shared := sdk.SharedMemory{Size: c.Size, Token: c.Token[:min(int(c.TokenSize), len(c.Token))]}
	if c.Fd >= 0 {
		shared.File = os.NewFile(uintptr(c.Fd), "shared")
	}
	return shared, nil
}

func (d *device) open(entry ffi.Func, shared sdk.SharedMemory) (h uint64, err error) {
	c := cShared{StructSize: unsafe.Sizeof(cShared{}), Size: shared.Size, Fd: -1}
	c.TokenSize = uint32(copy(c.Token[:], shared.Token))
	if shared.File != nil {
		c.Fd = int32(shared.File.Fd())
	}
	err = call(entry, d.self, uintptr(unsafe.Pointer(&c)), uintptr(unsafe.Pointer(&h)))
	runtime.KeepAlive(shared.File)
	return h, err
}

func (d *device) ShareMemory(m sdk.Memory) (sdk.SharedMemory, error) {
	return d.share(d.table.ShareMemory, uintptr(m))
}

func (d *device) OpenMemory(shared sdk.SharedMemory) (sdk.Memory, error) {
	h, err := d.open(d.table.OpenMemory, shared)
	return sdk.Memory(h), err
}

func (d *device) ShareEvent(e sdk.Event) ([]byte, error) {
	shared, err := d.share(d.table.ShareEvent, uintptr(e))
	if shared.File != nil {
		_ = shared.File.Close() // Nothing was written to it.
		return nil, sdk.Errorf(sdk.ErrInternal, "share_event gave a descriptor, and only the token of an event reaches another process")
	}
	return shared.Token, err
}

func (d *device) OpenEvent(token []byte) (sdk.Event, error) {
	h, err := d.open(d.table.OpenEvent, sdk.SharedMemory{Token: token})
	return sdk.Event(h), err
}

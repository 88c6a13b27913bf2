package gpu

import (
	"bytes"
	"context"
	_ "embed" // For the probe kernels.
	"fmt"
	"runtime"
	"slices"
	"unsafe"

	"github.com/backplane/backplane/internal/ffi"
	"github.com/backplane/backplane/plugins/internal/image"
	"github.com/backplane/backplane/sdk"
)

// ProbeSource is the probe kernels in CUDA C, for both vendors.
//
//go:embed probes.cu
var ProbeSource []byte

// A kernel must opt in to more dynamic shared memory than this.
const defaultShared = 48 << 10

func (d *device) Probes() (sdk.Source, error) {
	if _, err := d.backend.compiler(); err != nil && d.backend.vendor.ProbesPTX != nil {
		return sdk.Source{Format: sdk.FormatPTX, Code: d.backend.vendor.ProbesPTX}, nil
	}
	return sdk.Source{Format: sdk.FormatCUDA, Code: ProbeSource}, nil
}

func (d *device) LoadModule(_ context.Context, src sdk.Source) (_ sdk.Module, err error) {
	code := src.Code
	switch {
	case src.Format == sdk.FormatCUDA:
		code, err = d.compile(src)
	case !slices.Contains(d.backend.vendor.Binaries, src.Format):
		err = sdk.Errorf(sdk.ErrUnsupported, "the format %q", src.Format)
	case src.Format != sdk.FormatPTX:
		err = image.CheckGPU(code)
	}
	if err != nil {
		return 0, err
	}
	return d.loadImage(append(slices.Clip(code), 0))
}

// compile runs with the device current, from which hiprtc takes its target.
func (d *device) compile(src sdk.Source) ([]byte, error) {
	c, err := d.backend.compiler()
	if err != nil {
		return nil, err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	previous, err := d.Bind()
	if err != nil {
		return nil, err
	}
	defer d.Unbind(previous)
	var arch int32
	if attrs := d.backend.vendor.Attributes; attrs.ComputeMajor != 0 {
		arch = 10*d.backend.attribute(d.handle, attrs.ComputeMajor) + d.backend.attribute(d.handle, attrs.ComputeMinor)
	}
	return c.compileFor(arch, src)
}

func (d *device) loadImage(code []byte) (m sdk.Module, err error) {
	f := &d.api.ModuleLoad
	jit := &struct {
		options [2]int32
		log     *byte
		size    uintptr
	}{[2]int32{jitErrorLog, jitErrorLogSize}, nil, 16 << 10}
	log := make([]byte, jit.size)
	jit.log = &log[0]
	if f.arity == 2 {
		err = d.call(f, uintptr(unsafe.Pointer(&m)), uintptr(unsafe.Pointer(&code[0])))
	} else {
		err = d.call(f, uintptr(unsafe.Pointer(&m)), uintptr(unsafe.Pointer(&code[0])),
			2, uintptr(unsafe.Pointer(&jit.options)), uintptr(unsafe.Pointer(&jit.log)))
	}
	if err == nil {
		return m, nil
	}
	e := sdk.AsError(err)
	if e.Code != sdk.ErrDeviceLost && e.Code != sdk.ErrOutOfMemory {
		e.Code = sdk.ErrCompile
	}
	if text, _, _ := bytes.Cut(log, []byte{0}); len(text) > 0 {
		e.Err = fmt.Errorf("%w\n%s", e.Err, text)
	}
	return 0, e
}

func (d *device) UnloadModule(m sdk.Module) error { return d.call(&d.api.ModuleUnload, uintptr(m)) }

func (d *device) Kernel(m sdk.Module, name string, params []sdk.Param) (k sdk.Kernel, err error) {
	err = d.call(&d.api.ModuleFunction, uintptr(unsafe.Pointer(&k)), uintptr(m), uintptr(unsafe.Pointer(ffi.CString(name))))
	if err != nil && sdk.AsError(err).Code == sdk.ErrNotFound {
		return 0, sdk.Errorf(sdk.ErrNotFound, `the module has no kernel %q; in CUDA C it must be extern "C"`, name)
	}
	if err == nil && have(&d.api.ParamInfo) {
		err = d.checkParams(k, name, params)
	}
	return k, err
}

func (d *device) checkParams(k sdk.Kernel, name string, params []sdk.Param) error {
	var actual, declared []int64
	for {
		var offset, size int64
		err := d.call(&d.api.ParamInfo, uintptr(k), uintptr(len(actual)), uintptr(unsafe.Pointer(&offset)), uintptr(unsafe.Pointer(&size)))
		if err != nil && sdk.AsError(err).VendorCode == codeInvalidValue {
			break
		} else if err != nil {
			return err
		}
		actual = append(actual, size)
	}
	for _, p := range params {
		if p.IsBuffer() {
			declared = append(declared, 8)
		} else {
			declared = append(declared, p.DType.Size())
		}
	}
	if !slices.Equal(actual, declared) {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%s has parameters of %v bytes, and the signature %v has %v", name, actual, params, declared)
	}
	return nil
}

func (d *device) Launch(s sdk.Stream, l *sdk.Launch) error {
	if l.SharedBytes > defaultShared && have(&d.api.FuncSetAttribute) {
		if err := d.call(&d.api.FuncSetAttribute, uintptr(l.Kernel), funcMaxShared, uintptr(l.SharedBytes)); err != nil {
			return err
		}
	}
	var params uintptr
	if len(l.Args) > 0 {
		f := getFrame()
		defer frames.Put(f)
		params = f.marshal(l.Args)
	}
	code, err := d.direct(&d.api.Launch, native(s), uintptr(l.Kernel),
		uintptr(l.Grid.X), uintptr(l.Grid.Y), uintptr(l.Grid.Z), uintptr(l.Block.X), uintptr(l.Block.Y), uintptr(l.Block.Z),
		uintptr(l.SharedBytes), native(s), params, 0)
	return d.check(&d.api.Launch, code, err)
}

// marshal returns the address of an array of pointers to the arguments' values.
func (f *frame) marshal(args []sdk.Arg) uintptr {
	for i := range args {
		a := &args[i]
		f.values[i], f.pointers[i] = a.Bits, uintptr(unsafe.Pointer(&f.values[i]))
		if a.Region.Memory != 0 {
			f.values[i] = uint64(address(a.Region))
		}
	}
	f.pointers[len(args)] = 0 // For a Via, which is not told the count.
	return uintptr(unsafe.Pointer(&f.pointers))
}

package gpu

import (
	"bytes"
	"context"
	_ "embed" // For the kernels.
	"fmt"
	"slices"
	"unsafe"

	"github.com/backplane/backplane/plugins/internal/codecache"
	"github.com/backplane/backplane/plugins/internal/gpu/compiler"
	"github.com/backplane/backplane/plugins/internal/gpu/driverapi"
	"github.com/backplane/backplane/plugins/internal/hostcode"
	"github.com/backplane/backplane/plugins/internal/image"
	"github.com/backplane/backplane/sdk"
)

// ProbeSource has the probe kernels, which the conformance suite launches, in CUDA C for both vendors.
//
//go:embed probes.cu
var ProbeSource []byte

// Probes returns the probe kernels as CUDA C. On a machine with no compiler it returns them as PTX, if the vendor has
// that.
func (d *device) Probes() (sdk.Source, error) {
	if _, err := d.compiler(); err != nil && d.backend.vendor.ProbesPTX != nil {
		return sdk.Source{Format: sdk.FormatPTX, Code: d.backend.vendor.ProbesPTX}, nil
	}
	return sdk.Source{Format: sdk.FormatCUDA, Code: ProbeSource}, nil
}

// LoadModule loads library calls, CUDA C or one of the vendor's binary formats. It blocks while CUDA C is compiled. The
// caller unloads the module.
func (d *device) LoadModule(_ context.Context, src sdk.Source) (_ sdk.Module, err error) {
	code := src.Code
	switch {
	case slices.Contains(hostcode.Formats, src.Format):
		return d.loadHostModule(src)
	case src.Format == sdk.FormatCUDA:
		return d.loadSource(src)
	case !slices.Contains(d.backend.vendor.Binaries, src.Format):
		err = sdk.Errorf(sdk.ErrUnsupported, "the format %q", src.Format)
	case src.Format == sdk.FormatPTX && !image.IsBinary(code):
		code = image.Text(code)
	default:
		// The driver goes by the contents, whatever the format is called, and is given no length. So a binary that is
		// cut short must be refused here.
		err = image.CheckGPU(code)
	}
	if err != nil {
		return 0, err
	}
	return d.loadImage(code)
}

func (d *device) findCompiler() (*compiler.Compiler, error) {
	b := d.backend
	return b.vendor.Compiler.Find(b.compilerPath, b.driver, b.vendor.Architecture(d.API, d.handle))
}

// compile compiles CUDA C for the device, or takes the result from the cache. The compiler runs with the device's
// driver context current, because hiprtc takes its target from the current device if it is given none.
func (d *device) compile(src sdk.Source) (made compiler.Result, err error) {
	c, err := d.compiler()
	if err != nil {
		return made, err
	}
	cache, err := codecache.Open(d.backend.cacheFolder, d.backend.cacheMiB)
	if err != nil {
		return made, err
	}
	err = d.WithCurrent(func() (err error) {
		made, err = c.Compile(cache, src)
		return err
	})
	return made, err
}

// loadSource compiles and loads CUDA C. It keeps the compiler's output with the module, for the operations in
// symbols.go.
func (d *device) loadSource(src sdk.Source) (sdk.Module, error) {
	made, err := d.compile(src)
	if err != nil {
		return 0, err
	}
	m, err := d.loadImage(made.Image)
	if err == nil {
		d.compiled.Put(m, made)
	}
	return m, err
}

// loadImage gives a binary or PTX to the driver. Any failure but a lost device or a lack of memory is an
// [sdk.ErrCompile], which has the driver's log if there is one.
func (d *device) loadImage(code []byte) (m sdk.Module, err error) {
	code = append(slices.Clip(code), 0) // The driver reads PTX as a C string.
	f := &d.API.ModuleLoad
	// CUDA takes an array of options and an array of their values. The fields log and size are the second array.
	jit := &struct {
		options [2]int32
		log     *byte
		size    uintptr
	}{[2]int32{driverapi.JITErrorLog, driverapi.JITErrorLogSize}, nil, 16 << 10}
	log := make([]byte, jit.size)
	jit.log = &log[0]
	if f.Arity == 2 {
		err = d.Call(f, uintptr(unsafe.Pointer(&m)), uintptr(unsafe.Pointer(&code[0])))
	} else {
		err = d.Call(f, uintptr(unsafe.Pointer(&m)), uintptr(unsafe.Pointer(&code[0])),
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

func (d *device) UnloadModule(m sdk.Module) error {
	if m&onHost != 0 {
		return d.unloadHostModule(m)
	}
	d.compiled.Remove(m)
	return d.Call(&d.API.ModuleUnload, uintptr(m))
}

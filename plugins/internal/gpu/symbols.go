package gpu

import (
	"cmp"
	"context"
	"errors"
	"unsafe"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/plugins/internal/image"
	"github.com/backplane/backplane/sdk"
)

// symbol returns, as a C string, the name by which the driver knows a kernel or a variable of m. That is the mangled
// name if the module's source listed name, and otherwise name itself.
func (d *device) symbol(m sdk.Module, name string) *byte {
	made, _ := d.compiled.Get(m)
	return ffi.CString(cmp.Or(made.Symbols[name], name))
}

// findSymbol handles [sdk.OpSymbol].
func (d *device) findSymbol(_ context.Context, c *sdk.Call, name string) (string, error) {
	made, _ := d.compiled.Get(sdk.Module(c.Handles[0]))
	if symbol, ok := made.Symbols[name]; ok {
		return symbol, nil
	}
	return "", sdk.Errorf(sdk.ErrNotFound, "%q is not among the names of the module's source", name)
}

// readModule handles [sdk.OpReadModule]. It returns one page of the compiler's log, of its code, or of the name of that
// code's format. All three are empty for a module that was not loaded from source.
func (d *device) readModule(_ context.Context, c *sdk.Call, page sdk.ModulePage) ([]byte, error) {
	made, ok := d.compiled.Get(sdk.Module(c.Handles[0]))
	var part []byte
	switch {
	case page.Offset < 0 || page.Part < sdk.PartLog || page.Part > sdk.PartFormat:
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "a module has no byte %d of part %d", page.Offset, page.Part)
	case !ok:
	case page.Part == sdk.PartLog:
		part = []byte(made.Log)
	case page.Part == sdk.PartImage:
		part = made.Image
	case image.IsBinary(made.Image):
		part = []byte(d.backend.vendor.Binaries[0])
	default:
		part = []byte(sdk.FormatPTX)
	}
	part = part[min(page.Offset, int64(len(part))):]
	return part[:min(len(part), sdk.MaxPayload)], nil
}

// global returns the address and the size of one of a module's variables.
func (d *device) global(m sdk.Module, name string) (info sdk.GlobalInfo, err error) {
	if m&onHost != 0 {
		return info, errHostCode
	}
	err = d.Call(&d.API.ModuleGlobal, uintptr(unsafe.Pointer(&info.Address)), uintptr(unsafe.Pointer(&info.Size)),
		uintptr(m), uintptr(unsafe.Pointer(d.symbol(m, name))))
	if isAbsent(err) {
		err = sdk.Errorf(sdk.ErrNotFound,
			`the module has no variable %q; one in a namespace must be among the source's names, as in "&ns::x"`, name)
	}
	return info, err
}

// isAbsent reports whether a lookup in a module has failed for want of such a symbol. NVIDIA's driver calls the name invalid if
// it belongs to a symbol of another kind, as when a kernel is asked for as a variable.
func isAbsent(err error) bool {
	return errors.Is(err, sdk.ErrNotFound) || errors.Is(err, sdk.ErrInvalidArgument)
}

// findGlobal handles [sdk.OpFindGlobal].
func (d *device) findGlobal(_ context.Context, c *sdk.Call, name string) (sdk.GlobalInfo, error) {
	return d.global(sdk.Module(c.Handles[0]), name)
}

// copyGlobal handles [sdk.OpReadGlobal] and [sdk.OpWriteGlobal]. It queues a copy between a region and the start of a
// module's variable.
func (d *device) copyGlobal(c *sdk.Call, name string) error {
	r := c.Regions[0]
	info, err := d.global(sdk.Module(c.Handles[0]), name)
	variable := sdk.Region{Memory: sdk.Memory(info.Address), Size: r.Size}
	switch {
	case err != nil || r.Size == 0:
		return err
	case r.Size > info.Size:
		return sdk.Errorf(sdk.ErrOutOfRange, "the region has %d bytes, and %s has %d", r.Size, name, info.Size)
	case c.Op.Name == sdk.OpReadGlobal.Name:
		return d.memcpy(c.Stream, r, variable)
	}
	return d.memcpy(c.Stream, variable, r)
}

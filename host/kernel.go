package host

import (
	"context"
	"slices"

	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/sdk"
)

// Module is code that is loaded on a device.
type Module struct {
	dev  *Device
	core *order.Module
	// onHost is set for library calls.
	onHost bool
}

// LoadModule loads whichever of sources has the format that the device likes
// best. It blocks while that compiles. The caller closes the result.
func (d *Device) LoadModule(ctx context.Context, sources ...sdk.Source) (m *Module, err error) {
	err = d.with("load module", sdk.CapKernels, func() error {
		src, err := d.choose(sources)
		if err != nil {
			return err
		}
		loaded, err := d.core.LoadModule(ctx, src)
		if err == nil {
			m = &Module{dev: d, core: loaded, onHost: src.Format == sdk.FormatHostBuiltin || src.Format == sdk.FormatHostLibrary}
		}
		return err
	})
	return m, err
}

func (d *Device) choose(sources []sdk.Source) (sdk.Source, error) {
	for _, format := range d.info.Formats {
		if i := slices.IndexFunc(sources, func(s sdk.Source) bool { return s.Format == format }); i >= 0 {
			return sources[i], d.checkSource(sources[i])
		}
	}
	offered := make([]sdk.Format, len(sources))
	for i, s := range sources {
		offered[i] = s.Format
	}
	return sdk.Source{}, sdk.Errorf(sdk.ErrUnsupported, "the module comes as %v, and the device takes %v", offered, d.info.Formats)
}

// Close releases the module and its kernels, once no work or graph uses them. It does not block.
func (m *Module) Close() error {
	if m == nil || m.core == nil {
		return errNil("module")
	}
	if !m.core.Close() {
		return m.dev.fail("close module", order.ErrClosed("module"))
	}
	return nil
}

// enter checks that m is good for use on d, and keeps it until its core is released.
func (m *Module) enter(d *Device) error {
	switch {
	case m == nil || m.core == nil:
		return errNil("module")
	case m.dev != d:
		return d.errForeign("module", m.dev)
	case !m.core.TryRetain():
		return order.ErrClosed("module")
	}
	return nil
}

// Kernel is a function in a module: the device's own code, or a library call. The module owns it.
type Kernel struct {
	module *Module
	handle sdk.Kernel
	name   string
	params []sdk.Param
	// hasStructs is set if a plain launch cannot carry its arguments.
	hasStructs bool
}

// Kernel finds the named function. params is its signature: every launch is
// checked against it, and it says which buffers are read and which are written.
func (m *Module) Kernel(name string, params ...sdk.Param) (*Kernel, error) {
	k := &Kernel{module: m, name: name, params: slices.Clone(params), hasStructs: slices.ContainsFunc(params, sdk.Param.IsStruct)}
	if err := m.dev.with("find kernel "+name, 0, k.find); err != nil {
		return nil, err
	}
	return k, nil
}

func (k *Kernel) find() (err error) {
	if err := checkName(k.name); err != nil {
		return err
	}
	if len(k.params) > sdk.MaxParams {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%d parameters, and the most is %d", len(k.params), sdk.MaxParams)
	}
	for i, p := range k.params {
		if p.DType.Validate() != nil || p.Access > sdk.Reads|sdk.Writes || (p.Size() > 8 && !p.IsStruct()) {
			return sdk.Errorf(sdk.ErrInvalidArgument, "parameter %d cannot be a %v", i, p)
		}
	}
	m := k.module
	if k.hasStructs {
		if err := m.dev.checkStructs(k.params); err != nil {
			return err
		}
	}
	if err := m.enter(m.dev); err != nil {
		return err
	}
	defer m.core.Release()
	k.handle, err = m.dev.core.Driver.Kernel(m.core.Handle, k.name, k.params)
	return err
}

package gpu

import (
	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/plugins/internal/hostcode"
	"github.com/backplane/backplane/sdk"
)

// onHost is set in the handle of a library call, or of its module. Any other is the driver's pointer.
const onHost = 1 << 63

// hostCalls has a device's library calls.
type hostCalls struct {
	modules handle.Table[sdk.Module, *hostModule]
	funcs   handle.Table[sdk.Kernel, *hostcode.Func]
}

type hostModule struct {
	*hostcode.Module
	found handle.Table[sdk.Kernel, struct{}]
}

func (d *device) loadHostModule(src sdk.Source) (sdk.Module, error) {
	m := new(hostModule)
	err := d.WithCurrent(func() (err error) {
		m.Module, err = hostcode.Load(src, d.backend.hostModules, d.ordinal)
		return err
	})
	if err != nil {
		return 0, err
	}
	return d.host.modules.Add(m) | onHost, nil
}

func (d *device) unloadHostModule(h sdk.Module) error {
	m, _ := d.host.modules.Remove(h &^ onHost)
	for k := range m.found.Drain() {
		d.host.funcs.Remove(k)
	}
	return d.WithCurrent(m.Close)
}

func (d *device) hostFunc(h sdk.Module, name string, params []sdk.Param) (sdk.Kernel, error) {
	m, _ := d.host.modules.Get(h &^ onHost)
	f, err := m.Func(name, params)
	if err != nil {
		return 0, err
	}
	k := d.host.funcs.Add(f)
	m.found.Put(k, struct{}{})
	return k | onHost, nil
}

func (d *device) callHost(s sdk.Stream, l *sdk.Launch, structs [][]byte) error {
	f, _ := d.host.funcs.Get(l.Kernel &^ onHost)
	c, err := f.Prepare(native(s), l.Args, structs, func(r sdk.Region) (uintptr, error) { return address(r), nil })
	if err != nil {
		return err
	}
	return d.WithCurrent(func() error { return f.Call(c) })
}

// errHostCode is for a question that only the device's own code can answer.
var errHostCode = sdk.Errorf(sdk.ErrUnsupported, "the module has library calls, and no code for the device")

// fillProbe calls the driver as a vendor's library would, with no guard of its own.
func (b *backend) fillProbe(c *sdk.HostCall) error {
	f, out := &b.api.Memset32, c.Args[0]
	return b.driver.ErrorOf(f, f.Call(out.Address, uintptr(sdk.HostValue[uint32](c.Args[1])), uintptr(out.Size/4), c.Stream))
}

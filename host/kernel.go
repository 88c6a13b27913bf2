package host

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/backplane/backplane/sdk"
)

// Module is code that is loaded on a device.
type Module struct {
	life life
	code *code
}

// code outlives its Module for as long as work or a graph uses it.
type code struct {
	resource
	dev    *Device
	handle sdk.Module
	entry  *entry
	// direct holds the uses outside graphs. The resource's lock guards the slice.
	direct []*launches
}

// launches is one stream's latest use of some code, which it notes without a lock.
type launches struct {
	code *code
	q    *queue
	seq  atomic.Uint64
}

func (c *code) launchesOn(q *queue) *launches {
	c.mu.Lock()
	defer c.mu.Unlock()
	if i := slices.IndexFunc(c.direct, func(u *launches) bool { return u.q == q }); i >= 0 {
		return c.direct[i]
	}
	u := &launches{code: c, q: q}
	c.direct = append(slices.DeleteFunc(c.direct, func(u *launches) bool { return u.q.finished.Load() == unbounded }), u)
	return u
}

func (c *code) release() {
	if c.refs.Add(-1) == 0 {
		// Unloading may wait for the whole device, and Close must not.
		c.dev.reclaimer.post(func() {
			for _, u := range c.direct {
				c.note(u.q, u.seq.Load(), false)
			}
			c.dev.whenIdle(&c.resource, c.entry.close)
		})
	}
}

// LoadModule loads whichever of sources has the format that the device likes
// best. It blocks while that compiles. The caller closes the result.
func (d *Device) LoadModule(ctx context.Context, sources ...sdk.Source) (*Module, error) {
	m, err := d.loadModule(ctx, sources)
	return m, d.fail("load module", err)
}

func (d *Device) loadModule(ctx context.Context, sources []sdk.Source) (*Module, error) {
	if err := d.need(sdk.CapKernels); err != nil {
		return nil, err
	}
	src, err := d.choose(sources)
	if err != nil {
		return nil, err
	}
	if err := d.enter(); err != nil {
		return nil, err
	}
	defer d.exit()
	h, err := d.drv.LoadModule(ctx, src)
	if err != nil {
		return nil, err
	}
	c := &code{dev: d, handle: h, entry: d.ledger.add(func() error { return d.drv.UnloadModule(h) })}
	c.refs.Store(1)
	return &Module{code: c}, nil
}

func (d *Device) choose(sources []sdk.Source) (sdk.Source, error) {
	for _, format := range d.info.Formats {
		if i := slices.IndexFunc(sources, func(s sdk.Source) bool { return s.Format == format }); i >= 0 {
			if len(sources[i].Code) == 0 && len(sources[i].Funcs) == 0 {
				return sdk.Source{}, sdk.Errorf(sdk.ErrInvalidArgument, "the %s source is empty", format)
			}
			return sources[i], nil
		}
	}
	offered := make([]sdk.Format, len(sources))
	for i, s := range sources {
		offered[i] = s.Format
	}
	return sdk.Source{}, sdk.Errorf(sdk.ErrUnsupported, "the module comes as %v, and the device takes %v", offered, d.info.Formats)
}

// Close releases the module and its kernels, once no work or graph uses them.
func (m *Module) Close() error {
	if m == nil || m.code == nil {
		return errNil("module")
	}
	first, release := m.life.close()
	if !first {
		return m.code.dev.fail("close module", errClosed("module"))
	}
	if release {
		m.code.release()
	}
	return nil
}

func (m *Module) exit() {
	if m.life.exit() {
		m.code.release()
	}
}

// Kernel is a function in a module. The module owns it.
type Kernel struct {
	module *Module
	handle sdk.Kernel
	name   string
	params []sdk.Param
}

// Kernel finds the named function. params is its signature: every launch is
// checked against it, and it says which buffers are read and which are written.
func (m *Module) Kernel(name string, params ...sdk.Param) (*Kernel, error) {
	k := &Kernel{module: m, name: name, params: slices.Clone(params)}
	if err := k.find(); err != nil {
		return nil, m.code.dev.fail("find kernel "+name, err)
	}
	return k, nil
}

func (k *Kernel) find() (err error) {
	if k.name == "" || strings.ContainsRune(k.name, 0) {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%q is not a name", k.name)
	}
	if len(k.params) > sdk.MaxParams {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%d parameters, and the most is %d", len(k.params), sdk.MaxParams)
	}
	for i, p := range k.params {
		if p.DType.Validate() != nil || p.Access > sdk.Reads|sdk.Writes || (!p.IsBuffer() && p.DType.Size() > 8) {
			return sdk.Errorf(sdk.ErrInvalidArgument, "parameter %d cannot be a %v", i, p)
		}
	}
	d := k.module.code.dev
	if err := d.enter(); err != nil {
		return err
	}
	defer d.exit()
	if !k.module.life.enter() {
		return errClosed("module")
	}
	defer k.module.exit()
	k.handle, err = d.drv.Kernel(k.module.code.handle, k.name, k.params)
	return err
}

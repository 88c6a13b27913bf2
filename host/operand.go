package host

import (
	"fmt"

	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// Operand is what an extension's operation works on: device memory as a [Memory], or a [*Module], a [*Kernel] or a
// [*Graph].
type Operand interface {
	// addTo checks that the operand is a good one of that kind, and has c keep it.
	addTo(c *call, kind sdk.Operand) error
}

// call is one use of an extension's operation. It keeps its operands open until it is released.
type call struct {
	sdk.Call
	dev *Device
	// stream is the stream that the operation is queued on. It is nil for a blocking call.
	stream   *order.Stream
	accesses []order.Access
	releases []func()
}

// newCall checks a use of op against the device's own description of op, and enters the operands. The caller releases
// the result. stream is nil for a blocking call.
func (d *Device) newCall(op *sdk.Operation, stream *order.Stream, payload []byte, operands []Operand) (*call, error) {
	blocking := stream == nil
	i, err := driver.Find(d.info.Operations, op)
	if err != nil {
		return nil, err
	}
	op = &d.info.Operations[i]
	kinds := driver.Operands(op, len(operands))
	switch {
	case op.HostOnly():
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "only the host may call it, since it changes memory behind the buffers' backs")
	case op.Mode == 0:
		return nil, sdk.Errorf(sdk.ErrUnsupported, "the plugin describes it in terms that are newer than this program")
	case blocking && op.Mode != sdk.Blocking:
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "it is queued work, and needs a stream")
	case !blocking && op.Mode == sdk.Blocking:
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "it is a blocking call, and takes no stream")
	case len(operands) != len(kinds) && driver.Repeated(op) != nil:
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "it takes a multiple of %d operands, up to %d, and was given %d", len(op.Operands)-1,
			sdk.MaxRepeated, len(operands))
	case len(operands) != len(kinds):
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "it takes %d operands, and was given %d", len(op.Operands), len(operands))
	}
	if err := driver.CheckPayload(op, payload); err != nil {
		return nil, err
	}
	c := &call{Call: sdk.Call{Op: op, Payload: payload}, dev: d, stream: stream}
	for i, operand := range operands {
		if operand == nil {
			err = errNil("operand")
		} else {
			err = operand.addTo(c, kinds[i])
		}
		if err != nil {
			c.release()
			e := sdk.AsError(err)
			e.Err = fmt.Errorf("operand %d: %w", i, e.Err)
			return nil, e
		}
	}
	return c, nil
}

func (c *call) release() {
	for _, release := range c.releases {
		release()
	}
}

func errKind(given string, kind sdk.Operand) error {
	wanted := map[sdk.Operand]string{sdk.OperandModule: "a module", sdk.OperandKernel: "a kernel", sdk.OperandGraph: "a graph",
		sdk.OperandArguments: "a launch's arguments"}[kind]
	if kind.Access() != 0 {
		wanted = "memory"
	}
	return sdk.Errorf(sdk.ErrInvalidArgument, "%s was given for %s", given, wanted)
}

func (s Span) addTo(c *call, kind sdk.Operand) error {
	if kind.Access() == 0 {
		return errKind("memory", kind)
	}
	mode := s.modeOf(kind.Access())
	data, err := s.enter(c.dev, graph.Use{Stream: c.stream, Mode: mode})
	if err != nil {
		return err
	}
	c.releases = append(c.releases, s.buffer.exit)
	if s.buffer.pinned {
		return sdk.Errorf(sdk.ErrInvalidArgument, "the buffer is host memory")
	}
	c.Regions, c.accesses = append(c.Regions, data.Region()), append(c.accesses, data.Access(mode))
	return nil
}

// NoMemory returns an operand of no bytes. It fills a position that a call leaves unused, in an operation with
// [sdk.OperandRepeat].
func NoMemory() Operand { return noMemory{} }

type noMemory struct{}

func (noMemory) addTo(c *call, _ sdk.Operand) error {
	if driver.Repeated(c.Op) == nil {
		return sdk.Errorf(sdk.ErrInvalidArgument, "it cannot be left out")
	}
	c.Regions = append(c.Regions, sdk.Region{})
	return nil
}

func (b *Buffer) addTo(c *call, kind sdk.Operand) error { return b.span().addTo(c, kind) }

func (t *Tensor) addTo(c *call, kind sdk.Operand) error { return t.span().addTo(c, kind) }

func (m *Module) addTo(c *call, kind sdk.Operand) error {
	if kind != sdk.OperandModule {
		return errKind("a module", kind)
	}
	if err := c.keepModule(m); err != nil {
		return err
	}
	c.Handles = append(c.Handles, uint64(m.core.Handle))
	return nil
}

func (k *Kernel) addTo(c *call, kind sdk.Operand) error {
	switch {
	case kind != sdk.OperandKernel:
		return errKind("a kernel", kind)
	case k == nil || k.module == nil:
		return errNil("kernel")
	}
	c.Handles = append(c.Handles, uint64(k.handle))
	return c.keepModule(k.module)
}

func (c *call) keepModule(m *Module) error {
	if err := m.retainOn(c.dev); err != nil {
		return err
	}
	c.releases, c.accesses = append(c.releases, m.core.Release), append(c.accesses, m.core.Access())
	return nil
}

func (g *Graph) addTo(c *call, kind sdk.Operand) error {
	if kind != sdk.OperandGraph {
		return errKind("a graph", kind)
	}
	if err := g.retainOn(c.dev); err != nil {
		return err
	}
	c.releases, c.accesses = append(c.releases, g.core.Release), append(c.accesses, g.core.Accesses()...)
	c.Handles = append(c.Handles, uint64(g.core.Handle))
	return nil
}

package serve

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/sys/footprint"
	"github.com/backplane/backplane/internal/transport/wire"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

// extensions serves the contract's second service.
type extensions struct {
	proto.UnimplementedExtensionsServer
	*server
}

func (s extensions) Configure(_ context.Context, req *proto.Options) (*proto.Empty, error) {
	s.restoreOutput()
	return empty, driver.Configure(s.backend, req.GetOptions())
}

func (extensions) Measure(context.Context, *proto.Empty) (*proto.Footprint, error) {
	self := footprint.Self()
	return &proto.Footprint{HeapBytes: self.Heap, MallocBytes: self.Malloc, Tasks: self.Goroutines}, nil
}

func (s extensions) Invoke(ctx context.Context, req *proto.InvokeRequest) (*proto.InvokeResponse, error) {
	d, err := s.device(req.GetDevice())
	if err != nil {
		return nil, err
	}
	c, err := s.translate(d, wire.CallOf(req.GetCall()), true)
	if err != nil {
		return nil, err
	}
	err = d.Invoke(ctx, c)
	return &proto.InvokeResponse{Result: c.Result}, err
}

func (s *server) enqueueCall(stream *object, sent *wire.Call) error {
	var kernel *object
	if len(sent.Handles) == 1 {
		kernel, _ = s.get(sent.Handles[0], kernelKind) // Translating overwrites the handle.
	}
	c, err := s.translate(stream.device, sent, false)
	if err != nil {
		return err
	}
	name := c.Op.String()
	if c.Op.TakesArguments() && kernel != nil {
		name = "launch " + kernel.name
	}
	c.Stream = stream.stream()
	stream.device.guardCollective(stream, c)
	return sdk.Blame(during(name, stream.device.Invoke(context.Background(), c)), c.Ticket)
}

// during names the command in its error, which is reported by a later call that does not know of it.
func during(command string, err error) error {
	if err == nil {
		return nil
	}
	e := sdk.AsError(err)
	e.Err = fmt.Errorf("%s: %w", command, cmp.Or(e.Err, error(e.Code)))
	return e
}

var operandKinds = map[sdk.Operand]kind{sdk.OperandModule: moduleKind, sdk.OperandKernel: kernelKind, sdk.OperandGraph: graphKind}

// translate checks a call against its operation, and returns it in the backend's handles.
func (s *server) translate(d *device, sent *wire.Call, blocking bool) (*sdk.Call, error) {
	if int(sent.Operation) >= len(d.operations) {
		return nil, sdk.Errorf(sdk.ErrUnsupported, "operation %d, and the device has %d", sent.Operation, len(d.operations))
	}
	op := &d.operations[sent.Operation]
	operands := driver.Operands(op, len(sent.Regions))
	handles := slices.DeleteFunc(slices.Clone(operands), func(o sdk.Operand) bool { return o.Access() != 0 || o == sdk.OperandArguments })
	regions := len(operands) - len(handles)
	if op.TakesArguments() && len(sent.Handles) == 1 {
		k, err := s.getOn(d, sent.Handles[0], kernelKind)
		if err != nil {
			return nil, err
		}
		regions = len(k.params)
	}
	if blocking != (op.Mode == sdk.Blocking) || len(sent.Handles) != len(handles) || len(sent.Regions) != regions {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "the call does not have the mode and the operands of %v", op)
	}
	if err := driver.CheckPayload(op, sent.Payload); err != nil {
		return nil, err
	}
	c := &sdk.Call{Op: op, Regions: sent.Regions, Handles: sent.Handles, Payload: sent.Payload, Ticket: sent.Ticket}
	for i, r := range c.Regions {
		if r == (sdk.Region{}) {
			continue
		}
		var err error
		if c.Regions[i], err = s.regionOn(d, r); err != nil {
			return nil, err
		}
	}
	for i, operand := range handles {
		o, err := s.getOn(d, c.Handles[i], operandKinds[operand])
		if err != nil {
			return nil, err
		}
		c.Handles[i] = o.handle
	}
	return c, nil
}

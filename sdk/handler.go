package sdk

import (
	"context"

	"github.com/backplane/backplane/internal/base/plain"
)

// Handler implements one operation on devices of type D. [HandleQueued] and [HandleBlocking] make one, and a backend
// lists its handlers in [Handlers].
type Handler[D any] struct {
	op  Operation
	run func(ctx context.Context, d D, c *Call) error
}

// HandleQueued returns the handler for op. The handler decodes the payload and calls queue, which must queue the work
// on c.Stream.
func HandleQueued[D, In any](op QueuedOp[In], queue func(d D, c *Call, in In) error) Handler[D] {
	return Handler[D]{op.Operation, func(_ context.Context, d D, c *Call) error {
		in, err := payloadOf[In](c)
		if err != nil {
			return err
		}
		return queue(d, c, in)
	}}
}

// HandleBlocking returns the handler for op. The handler decodes the payload, calls run, and stores what run returns
// in c.Result.
func HandleBlocking[D, In, Out any](op BlockingOp[In, Out], run func(d D, ctx context.Context, c *Call, in In) (Out, error)) Handler[D] {
	return Handler[D]{op.Operation, func(ctx context.Context, d D, c *Call) error {
		in, err := payloadOf[In](c)
		if err != nil {
			return err
		}
		out, err := run(d, ctx, c, in)
		c.Result = plain.Bytes(&out)
		return err
	}}
}

func payloadOf[In any](c *Call) (In, error) {
	in, ok := plain.Decode[In](c.Payload)
	if !ok {
		return in, Errorf(ErrInvalidArgument, "%v takes a %T, and the payload has %d bytes", c.Op, in, len(c.Payload))
	}
	return in, nil
}

// Handlers is a backend's table of operations. The device's description and its dispatch both come from this one
// list, so a device cannot declare an operation that it lacks.
type Handlers[D any] []Handler[D]

// Operations returns a new list for [DeviceInfo.Operations].
func (h Handlers[D]) Operations() []Operation {
	ops := make([]Operation, len(h))
	for i := range h {
		ops[i] = h[i].op
	}
	return ops
}

// Invoke runs the handler for the operation of c on the device d, or returns [ErrUnsupported] if the table has none.
// A device's [Extender.Invoke] needs only to call it.
func (h Handlers[D]) Invoke(ctx context.Context, d D, c *Call) error {
	for i := range h {
		if op := &h[i].op; op.Name == c.Op.Name && op.Extension == c.Op.Extension {
			return h[i].run(ctx, d, c)
		}
	}
	return Errorf(ErrUnsupported, "the device lacks the operation %v", c.Op)
}

package host

import (
	"context"
	"slices"

	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// Enqueue queues an operation of an extension on s, with the payload in. The operation is checked, ordered, captured,
// traced and race-checked as a launch is, and its operands may be closed as soon as Enqueue returns. A device that
// lacks the operation gives [sdk.ErrUnsupported].
func Enqueue[In any](s *Stream, op sdk.QueuedOp[In], in In, operands ...Operand) error {
	if s == nil || s.core == nil {
		return errNil("stream")
	}
	return enqueue(s.dev.lifetime, s, op, in, operands...)
}

// enqueue is Enqueue for a caller that has a context, which then bounds the wait for room in the queue.
func enqueue[In any](ctx context.Context, s *Stream, op sdk.QueuedOp[In], in In, operands ...Operand) error {
	return s.invoke(ctx, &op.Operation, plain.Bytes(&in), operands)
}

// Call runs a blocking operation of an extension on d, with the payload in, and returns its result. It first waits for
// all the work that uses the operands. If ctx ends first, the operation may still be running, and keeps its operands
// until it is over.
func Call[In, Out any](ctx context.Context, d *Device, op sdk.BlockingOp[In, Out], in In, operands ...Operand) (Out, error) {
	return callTyped(ctx, d, op, in, operands, true)
}

// ask is Call for an operation that touches no data, and so need not wait for the work on its operands.
func ask[In, Out any](ctx context.Context, d *Device, op sdk.BlockingOp[In, Out], in In, operands ...Operand) (Out, error) {
	return callTyped(ctx, d, op, in, operands, false)
}

func callTyped[In, Out any](ctx context.Context, d *Device, op sdk.BlockingOp[In, Out], in In, operands []Operand, waits bool) (out Out,
	err error) {
	if d == nil || d.core == nil {
		return out, errNil("device")
	}
	result, err := d.call(ctx, &op.Operation, plain.Bytes(&in), operands, waits)
	if err != nil {
		return out, err
	}
	out, ok := plain.Decode[Out](result)
	if !ok {
		return out, d.fail(op.String(), sdk.Errorf(sdk.ErrInvalidArgument, "the result has %d bytes, and is no %T", len(result), out))
	}
	return out, nil
}

// Supports reports whether the device has op, exactly as op describes it.
func (d *Device) Supports(op sdk.Operation) bool { return d.offers(&op) == nil }

// offers is Supports for a caller that wants the reason. It returns nil if the device has op.
func (d *Device) offers(op *sdk.Operation) error {
	_, err := driver.Find(d.info.Operations, op)
	return err
}

// Invoke is [Enqueue] for a caller that learns of operations only at run time, from [sdk.DeviceInfo.Operations]. The
// binding of another language is such a caller.
func (s *Stream) Invoke(op sdk.Operation, payload []byte, operands ...Operand) error {
	return s.invoke(s.dev.lifetime, &op, payload, operands)
}

func (s *Stream) invoke(ctx context.Context, op *sdk.Operation, payload []byte, operands []Operand) error {
	c, err := s.dev.newCall(op, s.core, payload, operands)
	if err == nil {
		defer c.release()
		err = s.checkOpen()
	}
	if err == nil {
		err = s.core.Invoke(ctx, &c.Call, c.accesses, s.uncapturable())
	}
	if err != nil {
		return s.dev.fail(op.String(), err)
	}
	return nil
}

// Invoke is [Call] with a payload and a result of plain bytes, as in [Stream.Invoke]. It blocks, and the caller owns
// the result.
func (d *Device) Invoke(ctx context.Context, op sdk.Operation, payload []byte, operands ...Operand) (result []byte, err error) {
	return d.call(ctx, &op, payload, operands, true)
}

// call runs a blocking operation. waits says whether the operation must wait for the work on its operands.
func (d *Device) call(ctx context.Context, op *sdk.Operation, payload []byte, operands []Operand, waits bool) (result []byte, err error) {
	err = d.with(op.String(), 0, func() error {
		c, err := d.newCall(op, nil, slices.Clone(payload), operands)
		if err != nil {
			return err
		}
		d.groups.Observe(c.Op)
		if !waits {
			c.accesses = nil
		}
		result, err = d.core.Call(ctx, &c.Call, c.accesses, c.release)
		return err
	})
	return result, err
}

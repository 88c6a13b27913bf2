package conformance

import (
	"cmp"
	"errors"

	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

func (t *trial) offers(op *sdk.Operation) bool {
	return errOf(driver.Find(t.info.Operations, op)) == nil
}

// invoke queues c on s, and then overwrites it, as a host may.
func (t *trial) invoke(s sdk.Stream, c *sdk.Call) error {
	defer func() { clear(c.Payload); clear(c.Regions); clear(c.Handles) }()
	c.Stream = s
	return t.Invoke(t.ctx, c)
}

// newCall returns a call that shares nothing with its arguments. Without a handle, give zero.
func newCall[In any](op *sdk.Operation, in In, handle uint64, regions []sdk.Region) *sdk.Call {
	c := &sdk.Call{Op: op, Payload: append([]byte{}, plain.Bytes(&in)...), Regions: append([]sdk.Region{}, regions...)}
	if handle != 0 {
		c.Handles = []uint64{handle}
	}
	return c
}

func enqueue[In any](t *trial, s sdk.Stream, op sdk.QueuedOp[In], in In, handle uint64, regions ...sdk.Region) error {
	return t.invoke(s, newCall(&op.Operation, in, handle, regions))
}

func ask[In, Out any](t *trial, op sdk.BlockingOp[In, Out], in In, handle uint64, regions ...sdk.Region) (out Out, err error) {
	c := newCall(&op.Operation, in, handle, regions)
	if err := t.Invoke(t.ctx, c); err != nil {
		return out, err
	}
	ok(driver.CheckResult(c))
	out, _ = plain.Decode[Out](c.Result)
	return out, nil
}

// malformed checks that a queued call on s, which returned err, is refused. A plugin process says so
// at the next wait.
func (t *trial) malformed(s sdk.Stream, what string, err error) {
	err = cmp.Or(err, t.SyncStream(t.ctx, s))
	expect(errors.Is(err, sdk.ErrInvalidArgument) || errors.Is(err, sdk.ErrOutOfRange), "%s gave %v", what, err)
}

// heldOrCaptured runs the work that queue puts on s, which at first cannot start: it is behind a gate, or
// at random in a graph.
func (t *trial) heldOrCaptured(s sdk.Stream, queue func()) {
	if t.has(sdk.CapCapture) && t.rng.IntN(4) == 0 {
		ok(t.LaunchGraph(s, t.capture(s, queue)))
		return
	}
	defer t.hold(s)()
	queue()
}

// checkQueued checks that queue, which makes out hold want, keeps the order of s and can be captured. It runs once
// before the stream is held, since a library may load its code at the first call, and wait for the device.
func (t *trial) checkQueued(s sdk.Stream, out sdk.Region, want []byte, queue func()) {
	queue()
	t.holds(s, "the output", out, want)
	other, zeros := t.stream(), repeat(out.Size, 0)
	t.set(s, out, 0)
	t.sync(s)
	open := t.hold(s)
	t.set(s, out, 0xEE)
	queue()
	t.blocked(s, "it is held")
	t.holds(other, "the output, while its stream is held,", out, zeros)
	open()
	t.holds(s, "the output, after a fill that was queued first,", out, want)
	if t.has(sdk.CapCapture) {
		t.set(s, out, 0)
		g := t.capture(s, queue)
		for range 2 {
			t.holds(s, "the output, before a replay,", out, zeros)
			ok(t.LaunchGraph(s, g))
			t.holds(s, "the output of a replay", out, want)
			t.set(s, out, 0)
		}
	}
}

func (t *trial) prepareStrided() {
	if op := &sdk.OpPrepareCopy.Operation; t.offers(op) {
		ok(t.Invoke(t.ctx, &sdk.Call{Op: op}))
	}
}

func (t *trial) copyStrided(s sdk.Stream, dst, src sdk.Region, c sdk.StridedCopy) error {
	return enqueue(t, s, sdk.OpCopyStrided, c, 0, dst, src)
}

// dense returns the strided form of a plain copy.
func dense(size int64) sdk.StridedCopy {
	c := sdk.StridedCopy{Width: 1, Dims: 1}
	c.Shape[0], c.Dst.Step[0], c.Src.Step[0] = size, 1, 1
	return c
}

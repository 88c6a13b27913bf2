package harness

import (
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// Offers reports whether the device lists an operation of an extension.
func (t *Trial) Offers(op *sdk.Operation) bool {
	return check.ErrOf(driver.Find(t.Info.Operations, op)) == nil
}

// QueueCall queues a call of an extension on s. It then overwrites the call, as a host may, so that a backend which
// kept the call's slices shows it.
func (t *Trial) QueueCall(s sdk.Stream, c *sdk.Call) error {
	defer func() { clear(c.Payload); clear(c.Regions); clear(c.Handles) }()
	c.Stream = s
	t.Progress()
	return t.Invoke(t.Ctx, c)
}

// newCall encodes a call of an extension, which shares no memory with the arguments. A handle of zero means that the
// call has none.
func newCall[In any](op *sdk.Operation, in In, handle uint64, regions []sdk.Region) *sdk.Call {
	c := &sdk.Call{Op: op, Payload: append([]byte{}, plain.Bytes(&in)...), Regions: append([]sdk.Region{}, regions...)}
	if handle != 0 {
		c.Handles = []uint64{handle}
	}
	return c
}

// Enqueue queues an operation of an extension on s, and returns the backend's error. A handle of zero means that the
// operation takes none.
func Enqueue[In any](t *Trial, s sdk.Stream, op sdk.QueuedOp[In], in In, handle uint64, regions ...sdk.Region) error {
	return t.QueueCall(s, newCall(&op.Operation, in, handle, regions))
}

// Ask calls a blocking operation of an extension, and returns its result or the backend's error. A handle of zero means
// that the operation takes none.
func Ask[In, Out any](t *Trial, op sdk.BlockingOp[In, Out], in In, handle uint64, regions ...sdk.Region) (out Out, err error) {
	c := newCall(&op.Operation, in, handle, regions)
	if err := t.Invoke(t.Ctx, c); err != nil {
		return out, err
	}
	check.OK(driver.CheckResult(c))
	t.Progress()
	out, _ = plain.Decode[Out](c.Result)
	return out, nil
}

// HeldOrCaptured runs the work that queue puts on s, in such a way that none of it can start before queue has returned.
// The work is behind a gate or, one time in four if the device can capture, in a graph. This shows a backend that reads
// an operation's arguments late.
func (t *Trial) HeldOrCaptured(s sdk.Stream, queue func()) {
	if t.Has(sdk.CapCapture) && t.Rand.IntN(4) == 0 {
		t.RunAsGraph(s, queue)
		return
	}
	defer t.Gate(s)()
	queue()
}

// CheckQueued checks that the work of queue, which makes out hold want, keeps the order of s and can be captured.
//
// The work runs once before the stream is held, because a library may load its code at the first call and wait for the
// device meanwhile.
func (t *Trial) CheckQueued(s sdk.Stream, out sdk.Region, want []byte, queue func()) {
	queue()
	t.Expect(s, "the output", out, want)
	other, zeros := t.Stream(), sample.Repeat(out.Size, 0)
	t.Set(s, out, 0)
	t.Sync(s)
	open := t.Gate(s)
	t.Set(s, out, 0xEE)
	queue()
	t.ExpectBlocked(s, "it is held")
	t.Expect(other, "the output, while its stream is held,", out, zeros)
	open()
	t.Expect(s, "the output, after a fill that was queued first,", out, want)
	if t.Has(sdk.CapCapture) {
		t.Set(s, out, 0)
		g := t.Capture(s, queue)
		for range 2 {
			t.Expect(s, "the output, before a replay,", out, zeros)
			check.OK(t.LaunchGraph(s, g))
			t.Expect(s, "the output of a replay", out, want)
			t.Set(s, out, 0)
		}
	}
}

// PrepareStrided lets a backend load what its strided copies need, if it has an operation for that. The operation may
// block, so a case calls this before it holds a stream.
func (t *Trial) PrepareStrided() {
	if op := &sdk.OpPrepareCopy.Operation; t.Offers(op) {
		check.OK(t.Invoke(t.Ctx, &sdk.Call{Op: op}))
	}
}

// CopyStrided queues a strided copy on s, and returns the backend's error.
func (t *Trial) CopyStrided(s sdk.Stream, dst, src sdk.Region, c sdk.StridedCopy) error {
	return Enqueue(t, s, sdk.OpCopyStrided, c, 0, dst, src)
}

// Dense returns the strided form of a plain copy.
func Dense(size int64) sdk.StridedCopy {
	c := sdk.StridedCopy{Width: 1, Dims: 1}
	c.Shape[0], c.Dst.Step[0], c.Src.Step[0] = size, 1, 1
	return c
}

package host

import (
	"context"
	"slices"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/graph"
	"github.com/backplane/backplane/host/internal/strided"
	"github.com/backplane/backplane/sdk"
)

// CopyTensor queues a copy between two tensors of the same type and shape on the stream's device, whatever their
// strides. The two may share memory. The copy can be captured.
//
// Unless both tensors are contiguous, the copy needs [sdk.ExtCopy] and elements of whole bytes. The first such copy on
// a device may block while the backend compiles its kernel.
func (s *Stream) CopyTensor(ctx context.Context, dst, src *Tensor) error {
	return s.dev.fail("copy tensor", s.copyTensor(ctx, dst, src))
}

func (s *Stream) copyTensor(ctx context.Context, dst, src *Tensor) error {
	if dst == nil || src == nil {
		return errNil("tensor")
	}
	to, from := dst.buffer.span(), src.buffer.span()
	to.sparse = !dst.isDense()
	use := graph.Use{Stream: s.core, Mode: to.modeOf(sdk.Writes), Certain: !to.sparse}
	if to.sparse || dst == src {
		use.Mode |= damage.Reads // What the copy leaves alone may be an input.
	}
	if _, err := to.enter(s.dev, use); err != nil {
		return err
	}
	defer to.exit()
	if _, err := from.enter(s.dev, s.reading()); err != nil {
		return err
	}
	defer from.exit()
	if err := checkSameElements(dst, src); err != nil {
		return err
	}
	switch {
	case to.inStorage().Overlaps(from.inStorage()):
		// An element could be written before it is read.
		between, err := s.newFilled(src.layout(), func(t *Tensor) error { return s.copyTensor(ctx, t, src) })
		if err != nil {
			return err
		}
		defer between.buffer.drop()
		return s.copyTensor(ctx, dst, between)
	case dst.layout().IsContiguous() && src.layout().IsContiguous():
		return s.copy(ctx, to, from)
	}
	if err := s.dev.prepareStridedCopy(ctx, dst, src); err != nil {
		return err
	}
	layout := src.layout()
	for c := range strided.Plan(layout.Shape, layout.ElementBits()/8, dst.side(), src.side()) {
		if err := enqueue(ctx, s, sdk.OpCopyStrided, c, to, from); err != nil {
			return err
		}
		to.sparse = true // The parts that follow must not count as repairing this one.
	}
	return nil
}

// isDense reports whether the elements cover all the bytes of the tensor's buffer, in whatever order.
func (t *Tensor) isDense() bool {
	l := t.layout()
	return l.IsContiguous() || l.Len()*l.ElementBits() == 8*t.buffer.size
}

func checkSameElements(dst, src *Tensor) error {
	to, from := dst.layout(), src.layout()
	if to.DType != from.DType || to.Padded != from.Padded || !slices.Equal(to.Shape, from.Shape) {
		return sdk.Errorf(sdk.ErrInvalidArgument, "the destination is %v of shape %v, and the source %v of shape %v", to.DType, to.Shape,
			from.DType, from.Shape)
	}
	for i, stride := range to.Strides {
		if stride == 0 && to.Shape[i] > 1 && to.Len() > 0 {
			return sdk.Errorf(sdk.ErrInvalidArgument, "the destination has the stride 0 in dimension %d, so its elements share memory", i)
		}
	}
	return nil
}

// side returns where the elements of t lie, for planning a copy. The caller has entered t.
func (t *Tensor) side() strided.Side {
	return strided.Side{Region: t.buffer.span().inStorage().Region(), First: t.first(), Strides: t.layout().Strides}
}

// prepareStridedCopy makes the device ready for a strided copy of those tensors, or returns why the device cannot make
// one.
func (d *Device) prepareStridedCopy(ctx context.Context, tensors ...*Tensor) error {
	for _, t := range tensors {
		if t.buffer.pinned {
			return sdk.Errorf(sdk.ErrUnsupported, "a copy with host memory must be contiguous on both sides")
		}
		if l := t.layout(); l.ElementBits()%8 != 0 {
			return sdk.Errorf(sdk.ErrUnsupported, "packed elements of %v cannot be copied with strides", l.DType)
		}
	}
	if d.copyPrepared.Load() {
		return nil
	}
	err := d.offers(&sdk.OpCopyStrided.Operation)
	if err == nil && d.Supports(sdk.OpPrepareCopy.Operation) {
		_, err = Call(ctx, d, sdk.OpPrepareCopy, struct{}{})
	}
	d.copyPrepared.Store(err == nil)
	return err
}

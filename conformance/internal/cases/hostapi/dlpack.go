package hostapi

import (
	"cmp"
	"context"
	"errors"
	"reflect"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// flat is the layout of a small array of bytes.
var flat = dlpack.Layout{DType: dlpack.Uint8, Shape: []int64{small}}

// tensor returns an array of bytes that holds data.
func (h *hostTrial) tensor(s *host.Stream, data []byte) *host.Tensor {
	b := h.bufferWith(s, data)
	defer b.Close()
	return closing(h, check.Get(b.View(0, dlpack.Layout{DType: dlpack.Uint8, Shape: []int64{int64(len(data))}})))
}

// export exports t through DLPack, and returns the export and what a consumer sees in it. The export is released when
// the case ends, if the case has not done so.
func (h *hostTrial) export(t *host.Tensor, req dlpack.Request) (*dlpack.Managed, dlpack.View) {
	m := check.Get(t.DLPack(h.ctx, req))
	h.backend.AtEnd(harness.Settle, func() {
		m.Release()
		check.OK(h.Synchronize(h.ctx))
	})
	return m, check.Get(m.View())
}

// outsider stands for another library that owns some memory. It counts the calls of its deleter.
type outsider struct {
	deleted atomic.Int32
}

func (o *outsider) Release() { o.deleted.Add(1) }

// foreign returns an export of t's memory that the host takes for another library's; see disguise.
func (h *hostTrial) foreign(t *host.Tensor, edit func(*dlpack.ManagedTensorVersioned)) (*dlpack.Managed, *outsider) {
	_, view := h.export(t, dlpack.Request{})
	return disguise(&view, edit)
}

// disguise wraps view in a new DLPack struct, which the host cannot tell from another library's. If edit is not nil, it
// may change the struct first, as a careless or unusual producer would.
func disguise(view *dlpack.View, edit func(*dlpack.ManagedTensorVersioned)) (*dlpack.Managed, *outsider) {
	o := new(outsider)
	addr := check.Get(check.Get(dlpack.Export(view, false, o)).Detach())
	if edit != nil {
		edit(ffi.Pointer[dlpack.ManagedTensorVersioned](addr))
	}
	return dlpack.Take(addr), o
}

// imported imports p on s, and closes the tensor when the case ends.
func (h *hostTrial) imported(s *host.Stream, p dlpack.Producer) *host.Tensor {
	return closing(h, check.Get(s.Import(h.ctx, p, nil)))
}

// expectView checks that another library would find want in view.
func (h *hostTrial) expectView(what string, view dlpack.View, want []byte) {
	m, _ := disguise(&view, nil)
	t := h.imported(h.stream(), m)
	check.Same(what, check.Get(t.ToBytes(h.ctx)), want)
	check.OK(t.Close())
}

// never forbids an import to copy.
var never = &host.ImportOptions{Copy: dlpack.CopyNever}

// DLPack checks the exchange of tensors with other libraries. The host plays both sides, with exports that are
// disguised as another library's.
var DLPack = []harness.Case{
	rule("dlpack.struct", sdk.CapDLPack,
		"An export has the current version, the device's true identity, and strides.", func(h *hostTrial) {
			s := h.stream()
			t := closing(h, check.Get(s.NewTensor(dlpack.Float32, 2, 3)))
			check.OK(s.Fill(t, 0))
			addr := check.Get(check.Get(t.DLPack(h.ctx, dlpack.Request{})).Detach())
			c, m := *ffi.Pointer[dlpack.ManagedTensorVersioned](addr), dlpack.Take(addr)
			defer m.Release()
			check.That(c.Version == dlpack.Version{Major: 1, Minor: 3} && c.Tensor.Device == h.backend.Info.DLPack && c.Flags&dlpack.Copied == 0,
				"the struct is %+v", c)
			view := check.Get(m.View())
			check.That(slices.Equal(view.Shape, []int64{2, 3}) && slices.Equal(view.Strides, []int64{3, 1}), "the view is %+v", view)
		}),
	rule("dlpack.keeps-memory", sdk.CapDLPack,
		"An export keeps its memory until the deleter runs, on whatever thread.", func(h *hostTrial) {
			s := h.stream()
			t := h.tensor(s, sample.Noise(small, 1))
			m, view := h.export(t, dlpack.Request{})
			check.OK(t.Close())
			check.OK(h.bufferWith(s, sample.Noise(small, 2)).Close())
			h.expectView("the exported memory", view, sample.Noise(small, 1))
			addr := check.Get(m.Detach())
			check.OnFreshThread(func() { ffi.Func(ffi.Pointer[dlpack.ManagedTensorVersioned](addr).Deleter).Call(addr) })
			h.awaitRelease()
		}),
	rule("dlpack.dtypes", sdk.CapDLPack,
		"Every data type makes the round trip, with the right size in bytes.", func(h *hostTrial) {
			s := h.stream()
			for _, dtype := range append(dlpack.DTypes(), dlpack.DType{Code: dlpack.CodeFloat4E2M1FN, Bits: 4, Lanes: 2}) {
				t, data := closing(h, check.Get(s.NewTensor(dtype, 8))), sample.Repeat(int64(dtype.Bits)*int64(dtype.Lanes), 1)
				check.OK(s.Upload(h.ctx, t, data))
				h.sync(s)
				m, _ := h.foreign(t, nil)
				back := h.imported(s, m)
				check.That(reflect.DeepEqual(back.Layout(), t.Layout()), "%v came back as %+v", dtype, back.Layout())
				check.Same(dtype.String(), check.Get(back.ToBytes(h.ctx)), data)
			}
		}),
	rule("dlpack.strides", sdk.CapDLPack,
		"Sliced, transposed, reversed and broadcast views keep their values both ways.", func(h *hostTrial) {
			b := h.bufferWith(h.stream(), []byte{0, 1, 2, 3, 4, 5})
			for _, c := range []struct {
				offset  int64
				strides []int64
				want    []byte
			}{
				{1, []int64{3, 1}, []byte{1, 2, 4, 5}}, {0, []int64{1, 3}, []byte{0, 3, 1, 4}}, {5, []int64{-3, -1}, []byte{5, 4, 2, 1}},
				{0, []int64{0, 2}, []byte{0, 2, 0, 2}},
			} {
				_, view := h.export(closing(h,
					check.Get(b.View(c.offset, dlpack.Layout{DType: dlpack.Uint8, Shape: []int64{2, 2}, Strides: c.strides}))), dlpack.Request{})
				h.expectView("the view", view, c.want)
			}
		}),
	rule("dlpack.tolerant", sdk.CapDLPack,
		"An import reads NULL strides as row-major, and starts at the byte offset.", func(h *hostTrial) {
			s := h.stream()
			m, _ := h.foreign(h.tensor(s, sample.Noise(small, 1)), func(c *dlpack.ManagedTensorVersioned) {
				c.Tensor.Strides, c.Tensor.ByteOffset, *c.Tensor.Shape, c.Version.Minor = nil, c.Tensor.ByteOffset+512, 100, 99
			})
			check.Same("the tensor", check.Get(h.imported(s, m).ToBytes(h.ctx)), sample.Noise(small, 1)[512:612])
		}),
	rule("dlpack.empty", sdk.CapDLPack,
		"A tensor with no elements is valid, with NULL data.", func(h *hostTrial) {
			s := h.stream()
			_, view := h.export(closing(h, check.Get(s.NewTensor(dlpack.Float32, 3, 0))), dlpack.Request{})
			check.That(view.Data == 0, "the data is %#x", view.Data)
			h.expectView("the tensor", view, nil)
		}),
	rule("dlpack.read-only", sdk.CapDLPack,
		"Read-only data is never written, and never exported in the legacy struct.", func(h *hostTrial) {
			s := h.stream()
			m, _ := h.foreign(h.tensor(s, sample.Noise(small, 1)), func(c *dlpack.ManagedTensorVersioned) { c.Flags |= dlpack.ReadOnly })
			t := h.imported(s, m)
			if t.Copied() {
				check.That(!h.backend.Has(sdk.CapDLPack), "aligned memory of the device was copied")
				return
			}
			check.Refused("a write", s.Fill(t, 1), sdk.ErrReadOnly)
			check.Refused("a legacy export", check.ErrOf(t.DLPack(h.ctx, dlpack.Request{Legacy: true})), sdk.ErrUnsupported, "read-only")
			_, view := h.export(t, dlpack.Request{})
			check.That(view.ReadOnly && t.ReadOnly(), "the flag was lost")
		}),
	rule("dlpack.shares-or-says", sdk.CapDLPack,
		"An import keeps the address or says that it copied, and copies nothing when that is forbidden.", func(h *hostTrial) {
			s := h.stream()
			_, source := h.export(h.tensor(s, sample.Noise(small, 1)), dlpack.Request{})
			m, _ := disguise(&source, nil)
			t := h.imported(s, m)
			_, view := h.export(t, dlpack.Request{})
			check.That((view.Data == source.Data) != t.Copied(),
				"the data moved from %#x to %#x, and Copied is %t", source.Data, view.Data, t.Copied())
			m, _ = disguise(&source, nil)
			if t.Copied() {
				check.Refused("an import that must copy", check.ErrOf(s.Import(h.ctx, m, never)), sdk.ErrUnsupported, "forbidden")
			} else {
				closing(h, check.Get(s.Import(h.ctx, m, never)))
			}
		}),
	rule("dlpack.misaligned", sdk.CapDLPack,
		"Misaligned memory is copied, and the tensor says so.", func(h *hostTrial) {
			s := h.stream()
			skew := func(c *dlpack.ManagedTensorVersioned) {
				c.Tensor.DType, c.Tensor.ByteOffset, *c.Tensor.Shape = dlpack.Int32, c.Tensor.ByteOffset+1, 25
			}
			source := h.tensor(s, sample.Noise(small, 1))
			m, _ := h.foreign(source, skew)
			t := h.imported(s, m)
			check.That(t.Copied(), "misaligned memory was shared")
			check.Same("the copy", check.Get(t.ToBytes(h.ctx)), sample.Noise(small, 1)[1:101])
			m, _ = h.foreign(source, skew)
			check.Refused("a misaligned import without copying", check.ErrOf(s.Import(h.ctx, m, never)), sdk.ErrUnsupported)
		}),
	rule("dlpack.host-memory", harness.Core,
		"Ordinary and pinned host memory can be imported on any device, and any tensor exported to the host.", func(h *hostTrial) {
			s, pages := h.stream(), check.Get(shm.Private(small))
			h.backend.AtEnd(harness.Release, func() { check.OK(pages.Close()) })
			copy(pages.Bytes, sample.Noise(small, 1))
			for _, kind := range []dlpack.DeviceType{dlpack.CPU, dlpack.CUDAHost, dlpack.ROCMHost} {
				m, _ := disguise(&dlpack.View{Data: ffi.Address(pages.Bytes), Device: dlpack.Device{Type: kind}, Layout: flat}, nil)
				_, view := h.export(h.imported(s, m), dlpack.Request{Device: dlpack.Device{Type: dlpack.CPU}})
				check.That(view.Device.Type == dlpack.CPU, "the export lies on %v", view.Device)
				check.Same("the bytes on the host", ffi.Bytes(view.Data, small), sample.Noise(small, 1))
			}
		}),
	rule("dlpack.copy", sdk.CapDLPack,
		"An export that is asked to copy says so, and shares nothing with its source.", func(h *hostTrial) {
			s := h.stream()
			t := h.tensor(s, sample.Noise(small, 1))
			_, view := h.export(t, dlpack.Request{Copy: dlpack.CopyAlways})
			check.OK(s.Fill(t, 0))
			h.sync(s)
			check.That(view.Copied, "the copy is not flagged")
			h.expectView("the copy", view, sample.Noise(small, 1))
		}),
	rule("dlpack.bad-structs", sdk.CapDLPack,
		"A struct that is not valid is refused, and its deleter runs exactly once.", func(h *hostTrial) {
			s := h.stream()
			t := h.tensor(s, sample.Noise(small, 1))
			codes := map[string]sdk.Code{
				"version 2": sdk.ErrUnsupported, "dtype": sdk.ErrUnsupported, "device type": sdk.ErrUnsupported, "kDLVulkan": sdk.ErrWrongDevice,
			}
			for mention, edit := range map[string]func(*dlpack.ManagedTensorVersioned){
				"version 2":   func(c *dlpack.ManagedTensorVersioned) { c.Version.Major = 2 },
				"negative":    func(c *dlpack.ManagedTensorVersioned) { *c.Tensor.Shape = -1 },
				"overflows":   func(c *dlpack.ManagedTensorVersioned) { *c.Tensor.Strides = 1 << 60 },
				"dimensions":  func(c *dlpack.ManagedTensorVersioned) { c.Tensor.NDim = 65 },
				"dtype":       func(c *dlpack.ManagedTensorVersioned) { c.Tensor.DType.Code = 99 },
				"device type": func(c *dlpack.ManagedTensorVersioned) { c.Tensor.Device.Type = 99 },
				"kDLVulkan":   func(c *dlpack.ManagedTensorVersioned) { c.Tensor.Device.Type = dlpack.Vulkan },
			} {
				m, owner := h.foreign(t, edit)
				check.Refused("a bad struct", check.ErrOf(s.Import(h.ctx, m, nil)), cmp.Or(codes[mention], sdk.ErrInvalidArgument), mention)
				check.Refused("a struct used twice", check.ErrOf(s.Import(h.ctx, m, nil)), sdk.ErrClosed, "consumed")
				check.That(owner.deleted.Load() == 1, "the deleter ran %d times", owner.deleted.Load())
			}
		}),
	rule("dlpack.bad-stream", sdk.CapDLPack,
		"A stream number that the device does not use is an invalid argument.", func(h *hostTrial) {
			t := h.tensor(h.stream(), sample.Noise(small, 1))
			for _, n := range []int64{-2, 3} {
				check.Refused("the export", check.ErrOf(t.DLPack(h.ctx, dlpack.Request{Stream: dlpack.StreamNumber(n)})), sdk.ErrInvalidArgument,
					"stream")
			}
		}),
	rule("dlpack.release-in-order", sdk.CapDLPack,
		"An import goes back to its producer once, and only after the work on it has finished.", func(h *hostTrial) {
			s := h.stream()
			m, owner := h.foreign(h.tensor(s, sample.Noise(small, 1)), nil)
			t, out := h.imported(s, m), h.zeroed(s)
			open := h.gate(s)
			check.OK(s.Copy(out, t))
			check.OK(t.Close())
			h.expectBlocked(s, "it is held")
			check.That(t.Copied() || owner.deleted.Load() == 0, "the deleter ran while work on the tensor was held")
			open()
			check.Eventually(h.ctx, "the deleter's call", func() bool { return owner.deleted.Load() > 0 })
			h.expect(s, "the copy", out, sample.Noise(small, 1))
			check.That(owner.deleted.Load() == 1, "the deleter ran %d times", owner.deleted.Load())
		}),
	rule("dlpack.default-stream", sdk.CapDLPack,
		"The default export keeps the producer's stream where a consumer can share it, and else waits for the data.", func(h *hostTrial) {
			s := h.stream()
			t := h.tensor(s, sample.Noise(small, 1))
			open := h.gate(s)
			check.OK(s.Fill(t, 7))
			if h.Has(sdk.CapNative|sdk.CapStableAddresses) && !t.DLPackDevice().Type.IsHost() {
				h.export(t, dlpack.Request{})
				b, _ := t.Buffer()
				check.That(check.Get(b.Producer()).ID() == s.ID(), "the tensor names another stream as its producer's")
				return
			}
			check.Refused("an export of unfinished data",
				check.Briefly(h.ctx, func(ctx context.Context) error { return check.ErrOf(t.DLPack(ctx, dlpack.Request{})) }), context.DeadlineExceeded)
			open()
			_, view := h.export(t, dlpack.Request{})
			h.expectView("the export", view, sample.Repeat(small, 7))
		}),
	rule("dlpack.consumer-waits", sdk.CapDLPack,
		"A consumer on another stream sees all the producer's work.", func(h *hostTrial) {
			s, other := h.stream(), h.stranger()
			t, theirs := h.tensor(s, sample.Noise(small, 1)), other.stream()
			open := h.gate(s)
			check.OK(s.Fill(t, 7))
			harness.WhileHeld(open, func() {
				shared := check.Get(theirs.Import(h.ctx, t, nil))
				defer shared.Close()
				other.expect(theirs, "the consumer's tensor", shared, sample.Repeat(small, 7))
			})
			check.OK(errors.Join(t.Close(), other.Synchronize(h.ctx)))
			// A consumer that copied gives the tensor back from a stream that no caller can wait for.
			h.awaitRelease()
			check.OK(h.Synchronize(h.ctx))
		}),
	rule("dlpack.consumer-release", sdk.CapDLPack|sdk.CapNative,
		"Exported memory is not reused before the consumer's stream has passed the release.", func(h *hostTrial) {
			t, theirs := h.tensor(h.stream(), sample.Noise(small, 1)), h.backend.Stream()
			m, _ := h.export(t, dlpack.Request{Stream: dlpack.NativeStream(t.DLPackDevice().Type, check.Get(h.backend.NativeStream(theirs)))})
			open := h.backend.Gate(theirs)
			check.OK(t.Close())
			if t.DLPackDevice().Type.IsHost() { // DLPack cannot name a stream there, so the consumer waits for its own.
				check.OK(h.Synchronize(h.ctx))
				check.That(h.MemoryStats().Allocated > 0, "the memory was released before the consumer was done")
				m.Release()
			} else {
				m.Release()
				check.That(check.Briefly(h.ctx, h.Synchronize) != nil && h.MemoryStats().Allocated > 0,
					"the memory was released while the consumer's stream was held")
			}
			open()
			h.awaitRelease()
		}),
	rule("dlpack.in-capture", sdk.CapDLPack|sdk.CapCapture,
		"The default export and a deleter work in a capture, and a request that would ruin it is refused.", func(h *hostTrial) {
			s := h.stream()
			t := h.tensor(s, sample.Noise(small, 1))
			g := h.capture(s, func() {
				check.OK(s.Fill(t, 7))
				m, _ := h.export(t, dlpack.Request{})
				m.Release()
				if _, exists, _ := dlpack.DefaultStream().Resolve(t.DLPackDevice().Type); exists {
					check.Refused("an export to the default stream", check.ErrOf(t.DLPack(h.ctx, dlpack.Request{Stream: dlpack.DefaultStream()})),
						sdk.ErrCapture)
				}
			})
			check.OK(s.Replay(g))
			h.expect(s, "the tensor", t, sample.Repeat(small, 7))
		}),
}

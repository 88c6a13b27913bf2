package harness

import (
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// A Writer is one way in which the device can overwrite some memory. Its call returns the backend's error.
type Writer struct {
	Name  string
	Queue func(s sdk.Stream) error
	// Direct is set for a writer that a backend need not be able to capture.
	Direct bool
}

// GraphWriter is the name of the writer that launches a graph.
const GraphWriter = "a graph's fill"

// Writers returns each way in which the device can overwrite all of dst. The bytes that they leave are unlikely to be the
// present ones. It prepares their memory through s.
func (t *Trial) Writers(s sdk.Stream, dst sdk.Region) (writers []Writer) {
	add := func(has bool, name string, queue func(s sdk.Stream) error) {
		if has {
			writers = append(writers, Writer{Name: name, Queue: queue})
		}
	}
	data := t.Scramble(sample.Noise(dst.Size+4, 2))
	whole := t.Store(s, t.MemoryOf(dst.Size+4, sdk.AllocOptions{}), data)
	src, words := whole.Slice(0, dst.Size), (dst.Offset|dst.Size)%4 == 0
	add(true, "a fill", func(s sdk.Stream) error { return t.Fill(s, dst, 0x47, 1) })
	add(words, "a fill of words", func(s sdk.Stream) error { return t.Fill(s, dst, 0x44434241, 4) })
	add(true, "a copy", func(s sdk.Stream) error { return t.Copy(s, dst, src) })
	if t.Has(sdk.CapPinnedMemory) {
		pinned, bytes := t.Pinned(dst.Size)
		copy(bytes, data[1:])
		add(true, "a copy from pinned memory", func(s sdk.Stream) error { return t.Copy(s, dst, pinned) })
	}
	if t.Offers(&sdk.OpCopyStrided.Operation) {
		t.PrepareStrided()
		backward := Dense(dst.Size)
		backward.Dst.First, backward.Dst.Step[0] = dst.Size-1, -1
		add(true, "a strided copy", func(s sdk.Stream) error { return t.CopyStrided(s, dst, src, Dense(dst.Size)) })
		add(true, "a strided copy that runs backward", func(s sdk.Stream) error { return t.CopyStrided(s, dst, src, backward) })
		rows := sdk.StridedCopy{Width: 1, Dims: 2, Shape: [sdk.MaxCopyDims]int64{2, dst.Size / 2}}
		rows.Dst.Step[0], rows.Dst.Step[1], rows.Src.Step[0], rows.Src.Step[1] = dst.Size/2, 1, 1, 2
		add(words, "a strided copy of two rows", func(s sdk.Stream) error { return t.CopyStrided(s, dst, src, rows) })
	}
	if t.Offers(&sdk.OpGemm.Operation) && words {
		check.Get(Ask(t, sdk.OpPrepareBLAS, struct{}{}, 0))
		one, row := sdk.Matrix{DType: dlpack.Float32, Stride: 1}, sdk.Matrix{DType: dlpack.Float32, Stride: dst.Size / 4}
		g := sdk.Gemm{Batch: 1, M: 1, N: dst.Size / 4, K: 1, A: one, B: row, C: row, Alpha: 1}
		added, empty := g, g
		added.Beta, empty.K = 1, 0
		add(true, "a product", func(s sdk.Stream) error { return Enqueue(t, s, sdk.OpGemmInto, g, 0, dst, whole.Slice(0, 4), src) })
		add(true, "a product that adds", func(s sdk.Stream) error { return Enqueue(t, s, sdk.OpGemm, added, 0, dst, whole.Slice(0, 4), src) })
		if n := dst.Size / 16; dst.Size%16 == 0 { // A backend may take what it writes for just the first row, or the first matrix.
			split := sdk.Gemm{Batch: 2, M: 2, N: n, K: 1, A: one, B: sdk.Matrix{DType: dlpack.Float32, Stride: n}, Alpha: 1}
			split.C = sdk.Matrix{DType: dlpack.Float32, Stride: n, BatchStride: 2 * n}
			add(true, "a batch of products",
				func(s sdk.Stream) error { return Enqueue(t, s, sdk.OpGemmInto, split, 0, dst, whole.Slice(0, 8), src) })
		}
		add(true, "a product of no terms",
			func(s sdk.Stream) error { return Enqueue(t, s, sdk.OpGemm, empty, 0, dst, sdk.Region{}, sdk.Region{}) })
	}
	if t.Has(sdk.CapKernels) && words && t.Aligned(dst.Offset) == dst.Offset {
		writers = append(writers, t.launchingWriters(dst)...)
	}
	writers = append(writers, Writer{"a write", func(s sdk.Stream) error { return t.Write(t.Ctx, s, dst, data[4:]) }, true})
	if t.Has(sdk.CapCapture) {
		g := t.Capture(s, func() { t.Set(s, dst, 0x48) })
		writers = append(writers, Writer{GraphWriter, func(s sdk.Stream) error { return t.LaunchGraph(s, g) }, true})
	}
	if t.CanCopyWithPeer() {
		other := t.Peer()
		theirs := other.MemoryWith(other.Stream(), data[2:])
		writers = append(writers, Writer{"a peer copy", func(s sdk.Stream) error {
			return t.CopyPeer(s, dst, other.Ordinal, theirs.Slice(0, dst.Size))
		}, true})
	}
	return writers
}

// launchingWriters returns the writers that are launches. A kernel writes whole arrays of the probes, and only a few.
func (t *Trial) launchingWriters(dst sdk.Region) (writers []Writer) {
	if t.HasFeature(feature.LibraryCalls) {
		l := probes.Alone(t.ProbeOf(t.Load(probes.Library), "bp_fill"), sdk.Arg{Region: dst}, sdk.Arg{Bits: 0x45464748})
		writers = append(writers, Writer{Name: "a library call", Queue: func(s sdk.Stream) error { return t.Launch(s, l) }})
	}
	if dst.Size%small != 0 || dst.Size > 32*small {
		return writers
	}
	k := t.Probe("bp_iota")
	add := func(name string, launch func(s sdk.Stream, l *sdk.Launch) error) {
		writers = append(writers, Writer{Name: name, Queue: func(s sdk.Stream) (err error) {
			for at := int64(0); at < dst.Size && err == nil; at += small {
				err = launch(s, probes.Iota(k, dst.Slice(at, small), 0x46004600))
			}
			return err
		}})
	}
	add("a launch", t.Launch)
	if t.Offers(&sdk.OpLaunch.Operation) {
		add("an extended launch", func(s sdk.Stream, l *sdk.Launch) error {
			return t.QueueCall(s, (&sdk.ExtendedLaunch{Launch: *l}).Encode())
		})
	}
	return writers
}

// CanCopyWithPeer reports whether [Trial.Peer] gives a peer of the trial's device. It does not for the device of another instance
// of the backend than the one under test.
func (t *Trial) CanCopyWithPeer() bool {
	return t.Has(sdk.CapPeer) && t.Ordinal == 0 && t.Tracked == t.Subject.Devices[0]
}

package memory

import (
	"errors"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/sys/footprint"
	"github.com/backplane/backplane/sdk"
)

// A sealing makes read-only memory of pieces that it opens from their files, and returns that memory. If the memory is
// writable at first, the sealing calls whileWritable with it.
type sealing struct {
	name string
	seal func(t *harness.Trial, files []sdk.SharedMemory, whileWritable func(sdk.Region)) sdk.Region
}

// protectStart is [harness.Trial.Protect] for requests that must be exactly alike. It always names the first byte of r.
func protectStart(t *harness.Trial, r sdk.Region, p sdk.Protection) {
	check.Get(harness.Ask(t, sdk.OpProtect, p, 0, r.Slice(0, 1)))
}

// sealings has each way in which the host comes by read-only memory.
var sealings = []sealing{
	{"protected after it was placed", func(t *harness.Trial, files []sdk.SharedMemory, whileWritable func(sdk.Region)) sdk.Region {
		r := placeAgain(t, files, sdk.ReadWrite)
		whileWritable(r)
		t.Protect(r, sdk.ReadOnly)
		return r
	}},
	{"placed as read-only", func(t *harness.Trial, files []sdk.SharedMemory, _ func(sdk.Region)) sdk.Region {
		return placeAgain(t, files, sdk.ReadOnly)
	}},
	{"opened and protected", func(t *harness.Trial, files []sdk.SharedMemory, whileWritable func(sdk.Region)) sdk.Region {
		r := t.Opened(files[1], files[1].Size)
		whileWritable(r)
		t.Protect(r, sdk.ReadOnly)
		return r
	}},
	{"protected a second time", func(t *harness.Trial, files []sdk.SharedMemory, _ func(sdk.Region)) sdk.Region {
		r := placeAgain(t, files, sdk.ReadOnly)
		t.Protect(r, sdk.ReadWrite)
		t.Protect(r, sdk.ReadOnly)
		return r
	}},
	{"protected again after a writable piece was added", func(t *harness.Trial, files []sdk.SharedMemory, _ func(sdk.Region)) sdk.Region {
		r := placeAgain(t, files[:1], sdk.ReadWrite)
		t.Protect(r, sdk.ReadOnly)
		r = placeMore(t, r, files[1:], sdk.ReadWrite)
		t.Protect(r, sdk.ReadOnly)
		return r
	}},
	{"placed as read-only before a writable piece", func(t *harness.Trial, files []sdk.SharedMemory, _ func(sdk.Region)) sdk.Region {
		r := placeAgain(t, files[:2], sdk.ReadOnly)
		placeMore(t, r, files[2:], sdk.ReadWrite)
		r.Size += small / 2 // The write at its end starts or ends in the writable piece.
		return r
	}},
	{"placed as read-only after a writable piece", func(t *harness.Trial, files []sdk.SharedMemory, _ func(sdk.Region)) sdk.Region {
		first := placeAgain(t, files[:1], sdk.ReadWrite)
		r := placeMore(t, first, files[1:], sdk.ReadOnly)
		return r.Slice(first.Size, r.Size-first.Size)
	}},
	// On a GPU the first write costs the device, so each of the next ways returns just the piece that is in doubt.
	{"protected again after a writable last piece", func(t *harness.Trial, files []sdk.SharedMemory, _ func(sdk.Region)) sdk.Region {
		first := placeAgain(t, files[:2], sdk.ReadOnly)
		protectStart(t, first, sdk.ReadOnly)
		r := placeMore(t, first, files[2:], sdk.ReadWrite)
		protectStart(t, r, sdk.ReadOnly)
		return r.Slice(first.Size+small, 4*small)
	}},
	{"protected after a read-only last piece", func(t *harness.Trial, files []sdk.SharedMemory, _ func(sdk.Region)) sdk.Region {
		r := placeMore(t, placeAgain(t, files[:1], sdk.ReadWrite), files[1:], sdk.ReadOnly)
		check.Get(harness.Ask(t, sdk.OpProtect, sdk.ReadOnly, 0, r.Slice(r.Size-1, 1)))
		return r.Slice(0, 4*small)
	}},
	{"placed as read-only in a range made writable", func(t *harness.Trial, files []sdk.SharedMemory, _ func(sdk.Region)) sdk.Region {
		first := placeAgain(t, files[:2], sdk.ReadOnly)
		t.Protect(first, sdk.ReadWrite)
		return placeMore(t, first, files[2:], sdk.ReadOnly).Slice(first.Size+small, 4*small)
	}},
	{"protected after another handle of its file", func(t *harness.Trial, files []sdk.SharedMemory, _ func(sdk.Region)) sdk.Region {
		first, r := t.Opened(files[1], files[1].Size), t.Opened(files[1], files[1].Size)
		protectStart(t, first, sdk.ReadOnly)
		protectStart(t, r, sdk.ReadOnly)
		protectStart(t, first, sdk.ReadWrite)
		t.Opened(files[1], files[1].Size) // A later handle is writable, and must leave r as it is.
		return r
	}},
	{"protected and then read in every way", func(t *harness.Trial, files []sdk.SharedMemory, _ func(sdk.Region)) sdk.Region {
		r := placeAgain(t, files, sdk.ReadWrite)
		t.Protect(r, sdk.ReadOnly)
		readEveryWay(t, r.Slice(0, small))
		return r
	}},
}

// readEveryWay makes the calls that name r and must leave it read-only. A backend may grant access to memory when it first
// meets a reader, and grant too much.
func readEveryWay(t *harness.Trial, r sdk.Region) {
	s, copied := t.Stream(), t.Memory(r.Size)
	t.Contents(s, r)
	t.AddressOf(r)
	check.OK(t.Copy(s, copied, r))
	if t.Offers(&sdk.OpCopyStrided.Operation) {
		t.PrepareStrided()
		check.OK(t.CopyStrided(s, copied, r, harness.Dense(r.Size)))
	}
	if t.Has(sdk.CapKernels) {
		check.OK(t.Launch(s, probes.Axpy(t.Probe("bp_axpy"), copied, r, 1)))
	}
	if t.Has(sdk.CapCapture) {
		t.RunAsGraph(s, func() { check.OK(t.Copy(s, copied, r)) })
	}
	t.Sync(s)
	if t.CanCopyWithPeer() {
		other := t.Peer()
		theirs := other.Stream()
		check.OK(other.CopyPeer(theirs, other.Memory(r.Size), t.Ordinal, r))
		other.Sync(theirs)
	}
}

// targetsOf returns the parts of read-only memory that writes are aimed at: its ends, its middle, and across its start if
// writable memory comes before it.
func targetsOf(r sdk.Region) []sdk.Region {
	targets := []sdk.Region{r.Slice(r.Size-small, small), r.Slice(0, small), r.Slice(r.Size/2/small*small, small)}
	if r.Offset > 0 {
		targets = append(targets, r.Slice(-small/2, small))
	}
	return targets
}

// tryWrites makes memory read-only, writes it in every way, and checks that each write fails. It stops once a fault has cost
// the device. The number turn picks the write that goes first, unless graphFirst asks for the launch of a graph.
//
// A fault in this very process would end the suite. So if the processor itself guards the memory there, that is taken for
// proof, and no write is made.
func tryWrites(t *harness.Trial, way sealing, files []sdk.SharedMemory, turn int, graphFirst bool) (lost bool) {
	s := t.Stream()
	// A backend may decide once whether it can write. So where it can, the writers are made, and have run, before the seal.
	early := map[sdk.Region][]harness.Writer{}
	r := way.seal(t, files, func(r sdk.Region) {
		for _, target := range targetsOf(r) {
			before := t.Contents(s, target)
			early[target] = t.Writers(s, target)
			for _, w := range early[target] {
				check.OK(w.Queue(s))
			}
			t.Store(s, target, before)
		}
	})
	targets := targetsOf(r)
	for i := range targets {
		target := targets[(len(targets)-1+i+turn/len(sealings))%len(targets)]
		sealed := sdk.Region{Memory: r.Memory, Offset: max(target.Offset, r.Offset), Size: 1}
		if !t.IsIsolated() && footprint.IsReadOnly(uintptr(t.AddressOf(sealed))) {
			continue
		}
		writers := early[target]
		if writers == nil {
			writers = t.Writers(s, target)
		}
		first := 3 * turn
		if graphFirst {
			first = max(slices.IndexFunc(writers, func(w harness.Writer) bool { return w.Name == harness.GraphWriter }), 0)
		}
		for j := range writers {
			w := writers[(first+j)%len(writers)]
			err := t.Refusal(s, w.Queue(s))
			check.That(err != nil, "%s at offset %d succeeded", w.Name, target.Offset)
			if errors.Is(err, sdk.ErrDeviceLost) {
				return true
			}
			_ = t.SyncStream(t.Ctx, s) // A call that was refused at once may also have marked its stream.
		}
	}
	return false
}

// checkReadOnly checks each of sealings. An isolated backend makes its faults in a second process.
func checkReadOnly(t *harness.Trial) {
	if t.Info.Accelerator && !t.IsIsolated() {
		return // A fault would cost this process its GPU.
	}
	s := t.Stream()
	writable, files := placeNew(t)
	want := sample.Noise(writable.Size, 1)
	t.Store(s, writable, want)
	// The first round is an extra one, for a graph that was captured while the memory was writable.
	for round := range t.CostlyRounds(len(sealings)+1, 2*len(sealings)+1) {
		i, graphFirst := max(round-1, 0), round == 0
		way := sealings[i%len(sealings)]
		t.Apart("with memory that was "+way.name, func(t *harness.Trial) {
			writer, lost := t, false
			if t.IsIsolated() {
				writer = t.Elsewhere()
				check.That(writer != nil, "a second plugin process does not start, and durable memory is for such a process")
			}
			seen := writer.Child().Run(func(t *harness.Trial) { lost = tryWrites(t, way, files, i, graphFirst) })
			check.That(lost || seen == "", "%s", seen) // Nothing can be released on a device that is lost.
			// A write that lies partly in a writable piece may have changed that.
			for _, at := range []int64{files[0].Size - small/2, files[0].Size + files[1].Size} {
				t.Store(s, writable.Slice(at, small/2), want[at:at+small/2])
			}
			t.Expect(s, "the memory, after writes that failed,", writable, want)
		})
	}
}

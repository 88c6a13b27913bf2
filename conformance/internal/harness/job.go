package harness

import (
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

// Job is one queued operation, ready to run any number of times. Rules that hold for all
// queued work are checked on each of a device's jobs.
type Job struct {
	Name string
	// dst holds want once the job has run.
	Dst   sdk.Region
	Want  []byte
	Queue func(s sdk.Stream)
	// direct is set for those that a capture need not take.
	Direct bool
}

const GraphJob = "a graph's copy"

// Jobs returns one for each way in which the device can write size bytes. It uses s to prepare them.
func (t *Trial) Jobs(s sdk.Stream, size int64) (jobs []Job) {
	// Each job brings other bytes, so that none can pass for another, of this call or of the next.
	pattern := t.Rand.Uint32() | 0x10101010
	data, dst := sample.Noise(size+8, byte(pattern>>8)), t.MemoryWith(s, make([]byte, size))
	sources := t.MemoryWith(s, append(make([]byte, size), data...))
	from := func(i int64) (sdk.Region, []byte) { return sources.Slice(size+i, size), data[i : i+size] }
	add := func(name string, dst sdk.Region, want []byte, direct bool, queue func(s sdk.Stream) error) {
		jobs = append(jobs, Job{fmt.Sprintf("%s of %d bytes", name, size), dst, want, func(s sdk.Stream) { check.OK(queue(s)) }, direct})
	}
	for _, width := range []int{1, 2, 4} {
		if size%int64(width) == 0 {
			add(fmt.Sprintf("a %d-byte pattern's fill", width), dst, sample.Filled(size, pattern, width), false,
				func(s sdk.Stream) error { return t.Fill(s, dst, pattern, width) })
		}
	}
	add("a fill with zeros", dst, make([]byte, size), false, func(s sdk.Stream) error { return t.Fill(s, dst, 0, 1) })
	src, want := from(0)
	add("a copy", dst, want, false, func(s sdk.Stream) error { return t.Copy(s, dst, src) })
	half := sources.Slice(0, size)
	add("a copy within one allocation", half, want, false, func(s sdk.Stream) error { return t.Copy(s, half, src) })
	if t.Has(sdk.CapPinnedMemory) {
		pinned, bytes := t.Pinned(size)
		copy(bytes, data[1:])
		add("a copy from pinned memory", dst, bytes, false, func(s sdk.Stream) error { return t.Copy(s, dst, pinned) })
	}
	if t.Has(sdk.CapPeer) && t.Ordinal == 0 {
		other, want := t.Peer(), data[2:2+size]
		theirs := other.MemoryWith(other.Stream(), want)
		add("a peer copy", dst, want, true, func(s sdk.Stream) error { return t.CopyPeer(s, dst, other.Ordinal, theirs) })
	}
	if t.Has(sdk.CapKernels) && size == small {
		k := t.Probe("bp_iota")
		add("a launch", dst, probes.Counting(pattern), false, func(s sdk.Stream) error { return t.Launch(s, probes.Iota(k, dst, pattern)) })
	}
	if t.Offers(&sdk.OpCopyStrided.Operation) {
		t.PrepareStrided()
		src, want := from(4)
		add("a strided copy", dst, want, false, func(s sdk.Stream) error { return t.CopyStrided(s, dst, src, Dense(size)) })
	}
	if t.Has(sdk.CapCapture) {
		src, want := from(8)
		g := t.Capture(s, func() { check.OK(t.Copy(s, dst, src)) })
		add(GraphJob, dst, want, true, func(s sdk.Stream) error { return t.LaunchGraph(s, g) })
	}
	return jobs
}

// WriteJob returns a job that is not queued work, and may block.
func (t *Trial) WriteJob(dst sdk.Region) Job {
	data := sample.Noise(dst.Size, 8)
	return Job{fmt.Sprintf("a write of %d bytes", dst.Size), dst, data, func(s sdk.Stream) { check.OK(t.Write(t.Ctx, s, dst, data)) }, true}
}

// AliasJobs returns jobs that write r past its own handle: through another, and at its address.
// They need an idle stream.
func (t *Trial) AliasJobs(r sdk.Region) (jobs []Job) {
	if !t.Has(sdk.CapDLPack | sdk.CapStableAddresses) {
		return nil
	}
	addr, data := t.Loan(r), sample.Noise(r.Size, 9)
	alias := t.Borrowed(addr, r.Size)
	jobs = append(jobs, Job{
		"a fill through a borrowed handle", r, sample.Repeat(r.Size, 6), func(s sdk.Stream) { t.Set(s, alias, 6); t.Sync(s) }, true,
	})
	if t.Info.DLPack.Type.IsHost() {
		jobs = append(jobs, Job{"a write at the lent address", r, data, func(sdk.Stream) { copy(ffi.Bytes(addr, r.Size), data) }, true})
	}
	return jobs
}

package harness

import (
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

// Job is one operation with its expected result, ready to be queued any number of times. A backend has separate code
// for each kind of operation, and can break a rule in one alone. So a rule that holds for all queued work is checked on
// each of [Trial.Jobs].
type Job struct {
	Name string
	// Dst holds Want once the job has run.
	Dst   sdk.Region
	Want  []byte
	Queue func(s sdk.Stream)
	// Direct is set for a job that a backend need not be able to capture.
	Direct bool
}

// GraphJob starts the name of the job that launches a graph.
const GraphJob = "a graph's copy"

// Jobs returns a job for each way in which the device can write size bytes: fills first, then copies, and launches and
// graphs if the device has them. It prepares their memory through s, which must not be held.
func (t *Trial) Jobs(s sdk.Stream, size int64) (jobs []Job) {
	// The jobs write different bytes, which also change from one call of Jobs to the next. So what one job has left
	// in the destination is not taken for the result of another.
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

// WriteJob returns a job that writes to dst from a Go slice. Unlike the others, this job may block until its stream
// reaches it.
func (t *Trial) WriteJob(dst sdk.Region) Job {
	data := sample.Noise(dst.Size, 8)
	return Job{fmt.Sprintf("a write of %d bytes", dst.Size), dst, data, func(s sdk.Stream) { check.OK(t.Write(t.Ctx, s, dst, data)) }, true}
}

// AliasJobs returns jobs that write r without using its handle: through a borrowed handle, and directly at its address
// if that is host memory. They show a backend that assumes it knows what a handle's memory holds. They need an idle
// stream.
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

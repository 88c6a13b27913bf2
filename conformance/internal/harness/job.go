package harness

import (
	"errors"
	"fmt"
	"slices"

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
	// Inputs is the device memory that the job reads. If any of it is overwritten, the job gives another result.
	Inputs []sdk.Region
	// Calls is how many places of the stream's queue the job takes, if that is more than one.
	Calls int
}

// Work is a kind of queued work that an extension adds. Package variants holds each kind to the rules of all work.
type Work struct {
	// Name is the middle part of the cases' ids, such as "blas", and Noun is a plural for their rules.
	Name, Noun string
	Needs      sdk.Capabilities
	// Features are what the work needs besides. The last one that has a profile gives the cases theirs.
	Features []string
	// LoadsLazily is set if an accelerator's library may wait for the device when it first meets a kind of this work.
	LoadsLazily bool
	// Jobs returns jobs that write dst, or its start, with other bytes in each call. It may return none for some sizes.
	// It prepares their memory through s.
	Jobs func(t *Trial, s sdk.Stream, dst sdk.Region) []Job
	// Steps prepares, through s, what random programs need. Each call of its result gives a random step on the buffers.
	Steps func(t *Trial, s sdk.Stream) func(buffers []Arena) Step
}

// Step is one operation of an extension in a random program.
type Step struct {
	Name  string
	Queue func(s sdk.Stream)
	// Mirror does to the buffers' mirrors what the operation does on the device.
	Mirror func()
}

// GraphJob starts the name of the job that launches a graph.
const GraphJob = "a graph's copy"

// Jobs returns a job for each way in which the device can write size bytes: fills first, then copies, and launches and
// graphs if the device has them. A variant with [Work] has that after the first fill instead. Jobs prepares the jobs'
// memory through s, which must not be held.
func (t *Trial) Jobs(s sdk.Stream, size int64) []Job { return t.jobs(s, size, true) }

// CapturableJobs returns those of [Trial.Jobs] that a backend must be able to capture. They use no other device.
func (t *Trial) CapturableJobs(s sdk.Stream, size int64) []Job {
	return slices.DeleteFunc(t.jobs(s, size, false), func(j Job) bool { return j.Direct })
}

// jobs is [Trial.Jobs], and leaves out the peer copy unless withPeer is set.
func (t *Trial) jobs(s sdk.Stream, size int64, withPeer bool) (jobs []Job) {
	// The jobs write different bytes, which also change from one call of Jobs to the next. So what one job has left
	// in the destination is not taken for the result of another.
	pattern := t.Rand.Uint32() | 0x10101010
	data, dst := sample.Noise(size+8, byte(pattern>>8)), t.MemoryWith(s, make([]byte, size))
	sources := t.MemoryWith(s, append(make([]byte, size), data...))
	from := func(i int64) (sdk.Region, []byte) { return sources.Slice(size+i, size), data[i : i+size] }
	add := func(name string, dst sdk.Region, want []byte, direct bool, queue func(s sdk.Stream) error, inputs ...sdk.Region) {
		jobs = append(jobs, Job{
			Name: fmt.Sprintf("%s of %d bytes", name, size), Dst: dst, Want: want, Queue: func(s sdk.Stream) { check.OK(queue(s)) },
			Direct: direct, Inputs: inputs,
		})
	}
	for _, width := range []int{1, 2, 4} {
		if size%int64(width) == 0 {
			add(fmt.Sprintf("a %d-byte pattern's fill", width), dst, sample.Filled(size, pattern, width), false,
				func(s sdk.Stream) error { return t.Fill(s, dst, pattern, width) })
		}
	}
	if t.Work != nil {
		return append(jobs[:1], t.warmedUp(s, t.Work.Jobs(t, s, dst))...)
	}
	add("a fill with zeros", dst, make([]byte, size), false, func(s sdk.Stream) error { return t.Fill(s, dst, 0, 1) })
	src, want := from(0)
	add("a copy", dst, want, false, func(s sdk.Stream) error { return t.Copy(s, dst, src) }, src)
	half := sources.Slice(0, size)
	add("a copy within one allocation", half, want, false, func(s sdk.Stream) error { return t.Copy(s, half, src) }, src)
	if t.Has(sdk.CapPinnedMemory) {
		pinned, bytes := t.Pinned(size)
		copy(bytes, data[1:])
		add("a copy from pinned memory", dst, bytes, false, func(s sdk.Stream) error { return t.Copy(s, dst, pinned) })
	}
	if withPeer && t.CanCopyWithPeer() {
		other, want := t.Peer(), data[2:2+size]
		theirs := other.MemoryWith(other.Stream(), want)
		add("a peer copy", dst, want, true, func(s sdk.Stream) error { return t.CopyPeer(s, dst, other.Ordinal, theirs) })
	}
	if t.Has(sdk.CapKernels) && size == small {
		m := t.ProbeModule()
		k := t.ProbeOf(m, "bp_iota")
		add("a launch", dst, probes.Counting(pattern), false, func(s sdk.Stream) error { return t.Launch(s, probes.Iota(k, dst, pattern)) })
		axpy, factor := t.ProbeOf(m, "bp_axpy"), float32(1+pattern%1000)
		x := t.MemoryWith(s, probes.Ramp(1))
		add("a launch with an input", dst, probes.Ramp(factor), false, func(s sdk.Stream) error {
			return errors.Join(t.Fill(s, dst, 0, 1), t.Launch(s, probes.Axpy(axpy, dst, x, factor)))
		}, x)
		jobs[len(jobs)-1].Calls = 2
	}
	if t.Offers(&sdk.OpCopyStrided.Operation) {
		t.PrepareStrided()
		src, want := from(4)
		add("a strided copy", dst, want, false, func(s sdk.Stream) error { return t.CopyStrided(s, dst, src, Dense(size)) }, src)
	}
	if t.Has(sdk.CapCapture) {
		src, want := from(8)
		g := t.Capture(s, func() { check.OK(t.Copy(s, dst, src)) })
		add(GraphJob, dst, want, true, func(s sdk.Stream) error { return t.LaunchGraph(s, g) }, src)
	}
	return jobs
}

// warmedUp returns the jobs, and first runs each once if an accelerator's library may load code for it. That waits for the
// device, so it must come before a stream is held.
func (t *Trial) warmedUp(s sdk.Stream, jobs []Job) []Job {
	if !t.Work.LoadsLazily || !t.Info.Accelerator {
		return jobs
	}
	for _, j := range jobs {
		j.Queue(s)
	}
	t.Sync(s)
	return jobs
}

// WriteJob returns a job that writes to dst from a Go slice. Unlike the others, this job may block until its stream
// reaches it.
func (t *Trial) WriteJob(dst sdk.Region) Job {
	data := sample.Noise(dst.Size, 8)
	return Job{
		Name: fmt.Sprintf("a write of %d bytes", dst.Size), Dst: dst, Want: data, Direct: true,
		Queue: func(s sdk.Stream) { check.OK(t.Write(t.Ctx, s, dst, data)) },
	}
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
		Name: "a fill through a borrowed handle", Dst: r, Want: sample.Repeat(r.Size, 6), Direct: true,
		Queue: func(s sdk.Stream) { t.Set(s, alias, 6); t.Sync(s) },
	})
	if t.Info.DLPack.Type.IsHost() {
		jobs = append(jobs, Job{
			Name: "a write at the lent address", Dst: r, Want: data, Direct: true, Queue: func(sdk.Stream) { copy(ffi.Bytes(addr, r.Size), data) },
		})
	}
	return jobs
}

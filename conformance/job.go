package conformance

import (
	"fmt"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

// job is one queued operation, ready to run any number of times. Rules that hold for all
// queued work are checked on each of a device's jobs.
type job struct {
	name string
	// dst holds want once the job has run.
	dst   sdk.Region
	want  []byte
	queue func(s sdk.Stream)
	// direct is set for those that a capture need not take.
	direct bool
}

const graphJob = "a graph's copy"

// jobs returns one for each way in which the device can write size bytes. It uses s to prepare them.
func (t *trial) jobs(s sdk.Stream, size int64) (jobs []job) {
	// Each job brings other bytes, so that none can pass for another, of this call or of the next.
	pattern := t.rng.Uint32() | 0x10101010
	data, dst := noise(size+8, byte(pattern>>8)), t.holding(s, make([]byte, size))
	sources := t.holding(s, append(make([]byte, size), data...))
	from := func(i int64) (sdk.Region, []byte) { return sources.Slice(size+i, size), data[i : i+size] }
	add := func(name string, dst sdk.Region, want []byte, direct bool, queue func(s sdk.Stream) error) {
		jobs = append(jobs, job{fmt.Sprintf("%s of %d bytes", name, size), dst, want, func(s sdk.Stream) { ok(queue(s)) }, direct})
	}
	for _, width := range []int{1, 2, 4} {
		if size%int64(width) == 0 {
			add(fmt.Sprintf("a %d-byte pattern's fill", width), dst, filled(size, pattern, width), false,
				func(s sdk.Stream) error { return t.Fill(s, dst, pattern, width) })
		}
	}
	add("a fill with zeros", dst, make([]byte, size), false, func(s sdk.Stream) error { return t.Fill(s, dst, 0, 1) })
	src, want := from(0)
	add("a copy", dst, want, false, func(s sdk.Stream) error { return t.Copy(s, dst, src) })
	half := sources.Slice(0, size)
	add("a copy within one allocation", half, want, false, func(s sdk.Stream) error { return t.Copy(s, half, src) })
	if t.has(sdk.CapPinnedMemory) {
		pinned, bytes := t.pinned(size)
		copy(bytes, data[1:])
		add("a copy from pinned memory", dst, bytes, false, func(s sdk.Stream) error { return t.Copy(s, dst, pinned) })
	}
	if t.has(sdk.CapPeer) && t.ordinal == 0 {
		other, want := t.peer(), data[2:2+size]
		theirs := other.holding(other.stream(), want)
		add("a peer copy", dst, want, true, func(s sdk.Stream) error { return t.CopyPeer(s, dst, other.ordinal, theirs) })
	}
	if t.has(sdk.CapKernels) && size == small {
		k := t.kernel("bp_iota")
		add("a launch", dst, counting(pattern), false, func(s sdk.Stream) error { return t.Launch(s, iota32(k, dst, pattern)) })
	}
	if t.offers(&sdk.OpCopyStrided.Operation) {
		t.prepareStrided()
		src, want := from(4)
		add("a strided copy", dst, want, false, func(s sdk.Stream) error { return t.copyStrided(s, dst, src, dense(size)) })
	}
	if t.has(sdk.CapCapture) {
		src, want := from(8)
		g := t.capture(s, func() { ok(t.Copy(s, dst, src)) })
		add(graphJob, dst, want, true, func(s sdk.Stream) error { return t.LaunchGraph(s, g) })
	}
	return jobs
}

// writeJob returns a job that is not queued work, and may block.
func (t *trial) writeJob(dst sdk.Region) job {
	data := noise(dst.Size, 8)
	return job{fmt.Sprintf("a write of %d bytes", dst.Size), dst, data, func(s sdk.Stream) { ok(t.Write(t.ctx, s, dst, data)) }, true}
}

// aliasJobs returns jobs that write r past its own handle: through another, and at its address.
// They need an idle stream.
func (t *trial) aliasJobs(r sdk.Region) (jobs []job) {
	if !t.has(sdk.CapDLPack | sdk.CapStableAddresses) {
		return nil
	}
	addr, data := t.lend(r), noise(r.Size, 9)
	alias := t.keep(get(t.Borrow(addr, r.Size, bytesOf(r.Size))), r.Size)
	jobs = append(jobs, job{"a fill through a borrowed handle", r, repeat(r.Size, 6), func(s sdk.Stream) { t.set(s, alias, 6); t.sync(s) }, true})
	if t.info.DLPack.Type.IsHost() {
		jobs = append(jobs, job{"a write at the lent address", r, data, func(sdk.Stream) { copy(ffi.Bytes(addr, r.Size), data) }, true})
	}
	return jobs
}

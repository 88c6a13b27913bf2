package harness

import (
	"os"
	"sync"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/sys/footprint"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// Keep takes over memory that the case has made, and frees it when the trial ends. It returns the memory's first size
// bytes.
func (t *Trial) Keep(m sdk.Memory, size int64) sdk.Region {
	check.That(m != 0, "a memory handle is zero")
	t.FreeAtEnd(func() error { return t.Free(m) })
	return sdk.Region{Memory: m, Size: size}
}

// Memory allocates device memory, with the options of the trial's variant. Its contents are undefined.
func (t *Trial) Memory(size int64) sdk.Region {
	if t.Allocate != nil {
		return t.Allocate(t, size)
	}
	var opts sdk.AllocOptions
	if t.AllocOptions != nil {
		opts = t.AllocOptions(size)
	}
	return t.MemoryOf(size, opts)
}

// MemoryOf allocates memory with the given options, whatever the trial's variant says.
func (t *Trial) MemoryOf(size int64, opts sdk.AllocOptions) sdk.Region {
	return t.Keep(check.Get(t.Alloc(size, opts)), size)
}

// TryAlloc allocates size bytes and frees them at once. It returns the error of the allocation.
func (t *Trial) TryAlloc(size int64) error {
	m, err := t.Alloc(size, sdk.AllocOptions{})
	if err == nil {
		check.OK(t.Free(m))
	}
	return err
}

// Store writes data to r through s, waits for s, and returns r.
func (t *Trial) Store(s sdk.Stream, r sdk.Region, data []byte) sdk.Region {
	check.OK(t.Write(t.Ctx, s, r, data))
	t.Sync(s)
	return r
}

// MemoryWith allocates memory, writes data to it through s, and waits for s.
func (t *Trial) MemoryWith(s sdk.Stream, data []byte) sdk.Region {
	return t.Store(s, t.Memory(int64(len(data))), data)
}

// Zeroed returns [sample.Small] bytes of zeros, which it writes through s.
func (t *Trial) Zeroed(s sdk.Stream) sdk.Region { return t.MemoryWith(s, make([]byte, small)) }

// Pinned returns pinned host memory, both as a region for copies and as a slice for the case.
func (t *Trial) Pinned(size int64) (sdk.Region, []byte) {
	pages := check.Get(shm.ForPinning(max(size, int64(os.Getpagesize()))))
	t.FreeAtEnd(pages.Close)
	return t.Keep(check.Get(t.Pin(pages.Bytes)), size), pages.Bytes[:size]
}

// Shareable is [Trial.MemoryWith] for memory that can be shared with other processes.
func (t *Trial) Shareable(s sdk.Stream, data []byte) sdk.Region {
	return t.Store(s, t.MemoryOf(int64(len(data)), sdk.AllocOptions{Shareable: true}), data)
}

// Share returns the file or the token by which other processes can open r. It closes the file when the trial ends.
func (t *Trial) Share(r sdk.Region) sdk.SharedMemory {
	shared := check.Get(t.ShareMemory(r.Memory))
	if shared.File != nil {
		t.AtEnd(Release, func() { check.OK(shared.File.Close()) })
	}
	return shared
}

// Opened returns a new handle for memory that was shared, as another process would get one.
func (t *Trial) Opened(shared sdk.SharedMemory, size int64) sdk.Region {
	return t.Keep(check.Get(t.OpenMemory(shared)), size)
}

// Loan lends r, as an export through DLPack does, and returns its address. The loan lasts until the trial ends.
func (t *Trial) Loan(r sdk.Region) uintptr {
	addr := check.Get(t.Lend(t.Ctx, r.Memory))
	if !t.Has(sdk.CapStableAddresses) {
		t.AtEnd(Release, func() { check.OK(t.Reclaim(r.Memory)) })
	}
	check.That(addr != 0, "the address is NULL")
	return addr
}

// Borrowed returns a new handle for the size bytes at addr, which is usually an address from [Trial.Loan].
func (t *Trial) Borrowed(addr uintptr, size int64) sdk.Region {
	return t.Keep(check.Get(t.Borrow(addr, size, BytesOf(size))), size)
}

// BytesOf returns the options that describe memory as an array of size bytes.
func BytesOf(size int64) sdk.AllocOptions {
	return sdk.AllocOptions{DType: dlpack.Uint8, Shape: []int64{size}}
}

// AddressOf returns the address at which a kernel finds r.
func (t *Trial) AddressOf(r sdk.Region) uint64 {
	return check.Get(Ask(t, sdk.OpAddress, struct{}{}, 0, r))
}

// Set queues a fill of r with one byte.
func (t *Trial) Set(s sdk.Stream, r sdk.Region, value byte) {
	check.OK(t.Fill(s, r, uint32(value), 1))
	t.Progress()
}

// Expect waits for the work on s, and checks that r then holds want. The message of a failure calls the memory what.
func (t *Trial) Expect(s sdk.Stream, what string, r sdk.Region, want []byte) {
	got := scratch.Get().(*[]byte)
	*got = sample.UnlikeIn(*got, want)
	t.Look(s, *got, r)
	check.Same(what, *got, want)
	scratch.Put(got)
}

// scratch has the slices that Expect reads into. Touching new memory for each read would take a tenth of the suite's time.
var scratch = sync.Pool{New: func() any { return new([]byte) }}

// Contents waits for the work on s, and returns what r then holds.
func (t *Trial) Contents(s sdk.Stream, r sdk.Region) []byte {
	got := make([]byte, r.Size)
	t.Look(s, got, r)
	return got
}

// ExpectValues is [Trial.Expect] for memory that holds numbers of the type T.
func ExpectValues[T check.Number](t *Trial, s sdk.Stream, what string, r sdk.Region, want []byte) {
	got := sample.Unlike(want)
	t.Look(s, got, r)
	check.SameValues[T](what, got, want)
}

// ExpectFillWorks fills r with one byte through s, and checks that a read through s then finds that byte.
func (t *Trial) ExpectFillWorks(s sdk.Stream, what string, r sdk.Region, value byte) {
	t.Set(s, r, value)
	t.Expect(s, what, r, sample.Repeat(r.Size, value))
}

// MachineHasRoom reports whether size more bytes of the device would leave this machine plenty of its own memory.
func (t *Trial) MachineHasRoom(size int64) bool {
	available, err := footprint.Available()
	return (t.Info.Accelerator && t.Emulation() == "") || (err == nil && available > 3*size)
}

package memory

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// Exchange checks the corners of memory that is pinned, lent, borrowed or shared. [Interop] checks each of their rules
// once.
var Exchange = []harness.Case{
	harness.Rule("backend.exchange.pins", sdk.CapPinnedMemory,
		"Many ranges can be pinned at once, and pages keep their contents when freed and can be pinned again at another size.",
		func(t *harness.Trial) {
			s := t.Stream()
			r := t.Zeroed(s)
			pages := check.Get(shm.ForPinning(1 << 20))
			t.FreeAtEnd(pages.Close)
			for i, size := range []int64{1 << 16, 1 << 20, 1 << 17} {
				t.Apart(fmt.Sprintf("with %d bytes pinned", size), func(t *harness.Trial) {
					before := sample.Noise(1<<20, byte(i))
					copy(pages.Bytes, before)
					end := t.Keep(check.Get(t.Pin(pages.Bytes[:size])), size).Slice(size-small, small)
					check.Same("pages that have just been pinned", pages.Bytes, before)
					check.OK(t.Copy(s, r, end))
					t.Expect(s, "a copy of what the pages held before", r, before[size-small:size])
					t.Set(s, r, byte(i+1))
					check.OK(t.Copy(s, end, r))
					t.Sync(s)
				})
				check.Same("pages that are no longer pinned", pages.Bytes[size-small:size], sample.Repeat(small, byte(i+1)))
			}
			t.Apart("with two ranges that touch, of which one is freed", func(t *harness.Trial) {
				if t.IsIsolated() {
					return // A plugin process maps each range anew, from the start of a file.
				}
				first, second := check.Get(t.Pin(pages.Bytes[:1<<16])), t.Keep(check.Get(t.Pin(pages.Bytes[1<<16:1<<17])), small)
				check.OK(t.Free(first))
				copy(pages.Bytes[1<<16:], sample.Noise(small, 9))
				check.OK(t.Copy(s, r, second))
				t.Expect(s, "a copy of the other", r, sample.Noise(small, 9))
			})
			var all []sdk.Region
			for i := range t.Rounds(10, 80) {
				pinned, bytes := t.Pinned(small)
				copy(bytes, sample.Noise(small, byte(i)))
				all = append(all, pinned)
			}
			for i, pinned := range all {
				check.OK(t.Copy(s, r, pinned))
				t.Expect(s, fmt.Sprintf("a copy of pinned range number %d", i), r, sample.Noise(small, byte(i)))
			}
		}),
	harness.Rule("backend.exchange.stable-loans", sdk.CapDLPack|sdk.CapStableAddresses,
		"Memory of every size keeps one address, and any part of it can be borrowed at the declared alignment and written from both sides.",
		func(t *harness.Trial) {
			s := t.Stream()
			for _, size := range sample.PathSizes[2:] {
				a := t.Arena(s, size, 1)
				addr := t.Loan(a.Region)
				check.That(addr%8 == 0 || t.Info.DLPack.Type.HasHandles(), "memory of %d bytes lies at %#x, where no wide element can", size, addr)
				for i, at := range []int64{0, max(t.Info.ImportAlignment, 1), max(t.Info.ImportAlignment, 4), 0} {
					if n := min(size-at, int64(16*(i+1))); n > 0 && (at == 0 || !t.Info.DLPack.Type.HasHandles()) {
						t.Apart(fmt.Sprintf("with %d bytes borrowed at offset %d of %d", n, at, size), func(t *harness.Trial) {
							part := t.Borrowed(addr+uintptr(at), n)
							check.That(t.Loan(part) == addr+uintptr(at), "the borrowed memory has another address")
							t.Expect(s, "the borrowed memory", part, a.Mirror[at:at+n])
							t.Store(s, part, t.Scramble(a.Mirror[at:at+n]))
						})
					}
				}
				t.Expect(s, "the owner's memory", a.Region, a.Mirror)
				t.Store(s, a.Region, t.Scramble(a.Mirror))
				if t.Info.DLPack.Type.IsHost() {
					check.Same("the bytes at the address", ffi.Bytes(addr, size), a.Mirror)
					copy(ffi.Bytes(addr, size), t.Scramble(a.Mirror))
					t.Expect(s, "memory that was written at its address", a.Region, a.Mirror)
				}
				check.That(t.Loan(a.Region) == addr, "memory of %d bytes has moved", size)
			}
		}),
	harness.Rule("backend.exchange.foreign-loans", sdk.CapDLPack,
		"Host memory that the device never had can be borrowed as any array, and is its owner's alone once the handle is freed.",
		func(t *harness.Trial) {
			if t.Info.Accelerator || !t.Info.DLPack.Type.IsHost() || t.Info.ImportAlignment > small {
				return
			}
			s, pages, want := t.Stream(), check.Get(shm.Private(4*small)), sample.Noise(4*small, 1)
			t.FreeAtEnd(pages.Close)
			// One address comes back with more bytes, with fewer, and with as many of another type.
			for _, layout := range []dlpack.Layout{
				{DType: dlpack.Float32, Shape: []int64{4, 8}}, {DType: dlpack.Float32, Shape: []int64{3, 5, 128}}, {DType: dlpack.Int32},
				{DType: dlpack.Uint8, Shape: []int64{4}}, {DType: dlpack.Float16, Shape: []int64{7, 3}},
			} {
				copy(pages.Bytes, t.Scramble(want))
				t.Apart(fmt.Sprint("borrowed as ", layout.DType, layout.Shape), func(t *harness.Trial) {
					size, opts := layout.Len()*layout.DType.Size(), sdk.AllocOptions{DType: layout.DType, Shape: layout.Shape}
					r, copied := t.Keep(check.Get(t.Borrow(ffi.Address(pages.Bytes[small:]), size, opts)), size), t.Memory(size)
					clear(opts.Shape)
					check.OK(t.Copy(s, copied, r))
					t.Expect(s, "a copy of the memory", copied, want[small:][:size])
					t.Expect(s, "the last byte", r.Slice(size-1, 1), want[small+size-1:][:1])
					if t.Has(sdk.CapStableAddresses) {
						t.Store(s, r, t.Scramble(want[small:][:size]))
					}
				})
				check.Same("the owner's bytes", pages.Bytes, want)
			}
		}),
	harness.Rule("backend.exchange.counted-loans", sdk.CapDLPack,
		"Memory is lent until each of its loans has ended, and can be written again afterwards.", func(t *harness.Trial) {
			s := t.Stream()
			r, stable := t.MemoryWith(s, sample.Noise(small, 1)), t.Has(sdk.CapStableAddresses)
			t.Apart("while it is lent", func(t *harness.Trial) {
				view := t.Borrowed(t.Loan(r), small)
				t.Apart("with a second loan", func(t *harness.Trial) { t.Loan(r) })
				err, want := cmp.Or(t.Write(t.Ctx, s, r, sample.Noise(small, 2)), t.SyncStream(t.Ctx, s)), sample.Noise(small, 2)
				if errors.Is(err, sdk.ErrReadOnly) && !stable {
					err, want = nil, sample.Noise(small, 1)
				}
				check.OK(err)
				t.Expect(s, "the memory at the lent address", view, want)
			})
			t.ExpectFillWorks(s, "memory that is no longer lent", r, 3)
			for _, w := range t.Writers(s, r) {
				t.Apart("with "+w.Name+" while it is lent again", func(t *harness.Trial) {
					view := t.Borrowed(t.Loan(r), small)
					if err := t.Refusal(s, w.Queue(s)); stable || !errors.Is(err, sdk.ErrReadOnly) {
						check.OK(err)
					}
					t.Expect(s, "the memory at the lent address", view, t.Contents(s, r))
				})
				t.ExpectFillWorks(s, "memory that is no longer lent", r, 4)
			}
			if !stable {
				open := t.Gate(s)
				t.Set(s, r, 5)
				var address uintptr
				harness.WhileHeld(open, func() { address = t.Loan(r) })
				t.Expect(t.Stream(), "memory that was lent while its fill was held", t.Borrowed(address, small), sample.Repeat(small, 5))
			}
		}),
	// A backend with a pool might put freed memory into it although the memory was only borrowed. The later allocations
	// would then overwrite the owner's bytes.
	harness.Rule("backend.exchange.freed-loans", sdk.CapDLPack|sdk.CapStableAddresses,
		"What was borrowed is never given out as new memory, and each of two handles for it stands alone.", func(t *harness.Trial) {
			s := t.Stream()
			r := t.MemoryWith(s, sample.Noise(small, 1))
			addr := t.Loan(r)
			first, second := check.Get(t.Borrow(addr, 16, harness.BytesOf(16))), t.Borrowed(addr, small)
			t.Expect(s, "the larger of two handles", second, sample.Noise(small, 1))
			for range t.Rounds(3, harness.Many) {
				t.Borrowed(addr, 64)
			}
			check.OK(t.Free(first))
			for i := range byte(4) {
				t.MemoryWith(s, sample.Noise(small, 2+i))
			}
			t.Expect(s, "the other handle's memory", second, sample.Noise(small, 1))
		}),
	// A backend may remember that new memory is untouched or zero, and skip a read or a fill of zeros. The case writes
	// the memory without its handle, so that such a record is wrong.
	harness.Rule("backend.exchange.first-use", sdk.CapDLPack|sdk.CapStableAddresses,
		"Memory whose first write went past its handle holds those bytes, and can be zeroed.", func(t *harness.Trial) {
			s := t.Stream()
			for i := range 4 {
				r := t.Memory(small)
				jobs := t.AliasJobs(r)
				j := jobs[i%len(jobs)]
				j.Queue(s)
				if i < 2 {
					t.Expect(s, "new memory after "+j.Name, r, j.Want)
				}
				t.ExpectFillWorks(s, "memory that was zeroed after "+j.Name, r, 0)
			}
		}),
	// Each file is closed before the next is made, so all get the same descriptor's number. A backend that knows opened
	// memory by that number takes them for one.
	harness.Rule("backend.exchange.many-opened", sdk.CapSharedMemory|sdk.CapDurableMemory,
		"Opened memories stay apart, although each file is closed before the next is made.", func(t *harness.Trial) {
			s := t.Stream()
			var owned, opened []sdk.Region
			for i := range t.Rounds(3, 40) {
				owned = append(owned, t.Shareable(s, sample.Noise(small, byte(i))))
			}
			for _, r := range owned {
				shared := check.Get(t.ShareMemory(r.Memory))
				opened = append(opened, t.Opened(shared, small))
				check.OK(shared.File.Close())
			}
			for i, r := range opened {
				t.Expect(s, fmt.Sprintf("opened memory number %d", i), r, sample.Noise(small, byte(i)))
			}
		}),
	harness.Rule("backend.exchange.shared-files", sdk.CapSharedMemory,
		"Shared memory of every size is named whole, as often as asked, and a file of host memory maps the memory itself.",
		func(t *harness.Trial) {
			s := t.Stream()
			for i, size := range sample.PathSizes {
				data := sample.Noise(size, byte(i))
				r := t.Shareable(s, data)
				if first := check.Get(t.ShareMemory(r.Memory)); first.File != nil {
					check.OK(first.File.Close())
				}
				shared := t.Share(r)
				check.That(shared.Size >= size, "memory of %d bytes is named as %d", size, shared.Size)
				if shared.File == nil || !t.Info.DLPack.Type.IsHost() {
					continue
				}
				pages := check.Get(shm.Adopt(check.Get(shm.Dup(shared.File)), size))
				t.AtEnd(harness.Release, func() { check.OK(pages.Close()) })
				mapped := pages.Bytes
				check.That(check.Get(shared.File.Stat()).Size() >= size, "the file of %d bytes of memory is shorter", size)
				check.Same("the mapped file", mapped, data)
				t.Store(s, r, t.Scramble(data))
				check.Same("the mapped file, after a write", mapped, data)
				copy(mapped, t.Scramble(data))
				t.Expect(s, "memory that was written through its file", r, data)
			}
		}),
	harness.Rule("backend.exchange.opened-memory", sdk.CapSharedMemory|sdk.CapDurableMemory,
		"Durable memory can be opened many times, is one memory through all its handles, and leaves its file to the caller.",
		func(t *harness.Trial) {
			s := t.Stream()
			for i, size := range []int64{small, 100, 3<<20 + 1} {
				data := sample.Noise(size, byte(i))
				var shared sdk.SharedMemory
				t.Apart("while it is allocated", func(t *harness.Trial) {
					r := t.Shareable(s, data)
					shared = check.Get(t.ShareMemory(r.Memory))
					check.That(shared.File != nil, "durable memory has no file")
					opened := t.Opened(shared, size)
					check.OK(t.Write(t.Ctx, s, opened, t.Scramble(data)))
					t.Expect(s, "the first handle's memory", r, data)
					check.OK(t.Write(t.Ctx, s, r, t.Scramble(data)))
					t.Expect(s, "the opened memory", opened, data)
				})
				t.Shareable(s, sample.Noise(size, 9))
				t.Apart("after it was freed", func(t *harness.Trial) {
					first, last := check.Get(t.OpenMemory(shared)), t.Opened(shared, size)
					check.OK(t.Free(first))
					check.During("closing the caller's file", func() { check.OK(shared.File.Close()) })
					t.Expect(s, "the memory, with its file closed", last, data)
				})
			}
		}),
}

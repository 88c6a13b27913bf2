package conformance

import (
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

var exchangeCases = []Case{
	rule("backend.exchange.pins", sdk.CapPinnedMemory, "Many ranges can be pinned at once, and pages keep their contents when freed and can be pinned again at another size.", func(t *trial) {
		s := t.stream()
		r := t.zeroed(s)
		pages := get(shm.New(1 << 20))
		t.freeAtEnd(pages.Close)
		for i, size := range []int64{1 << 16, 1 << 20, 1 << 17} {
			t.apart(fmt.Sprintf("with %d bytes pinned", size), func(t *trial) {
				end := t.keep(get(t.Pin(pages.Bytes[:size])), size).Slice(size-small, small)
				t.set(s, r, byte(i+1))
				ok(t.Copy(s, end, r))
				t.sync(s)
			})
			same("pages that are no longer pinned", pages.Bytes[size-small:size], repeat(small, byte(i+1)))
		}
		var all []sdk.Region
		for i := range t.rounds(10, 80) {
			pinned, bytes := t.pinned(small)
			copy(bytes, noise(small, byte(i)))
			all = append(all, pinned)
		}
		for i, pinned := range all {
			ok(t.Copy(s, r, pinned))
			t.holds(s, fmt.Sprintf("a copy of pinned range number %d", i), r, noise(small, byte(i)))
		}
	}),
	rule("backend.exchange.stable-loans", sdk.CapDLPack|sdk.CapStableAddresses, "Memory of every size keeps one address, and any part of it can be borrowed at the declared alignment and written from both sides.", func(t *trial) {
		s := t.stream()
		for _, size := range pathSizes[2:] {
			a := t.arena(s, size, 1)
			addr := t.lend(a.Region)
			expect(addr%8 == 0 || t.info.DLPack.Type.HasHandles(), "memory of %d bytes lies at %#x, where no wide element can", size, addr)
			for i, at := range []int64{0, max(t.info.ImportAlignment, 1), max(t.info.ImportAlignment, 4), 0} {
				if n := min(size-at, int64(16*(i+1))); n > 0 && (at == 0 || !t.info.DLPack.Type.HasHandles()) {
					t.apart(fmt.Sprintf("with %d bytes borrowed at offset %d of %d", n, at, size), func(t *trial) {
						part := t.keep(get(t.Borrow(addr+uintptr(at), n, bytesOf(n))), n)
						expect(t.lend(part) == addr+uintptr(at), "the borrowed memory has another address")
						t.holds(s, "the borrowed memory", part, a.mirror[at:at+n])
						ok(t.Write(t.ctx, s, part, t.scramble(a.mirror[at:at+n])))
						t.sync(s)
					})
				}
			}
			t.holds(s, "the owner's memory", a.Region, a.mirror)
			ok(t.Write(t.ctx, s, a.Region, t.scramble(a.mirror)))
			t.sync(s)
			if t.info.DLPack.Type.IsHost() {
				same("the bytes at the address", ffi.Bytes(addr, size), a.mirror)
				copy(ffi.Bytes(addr, size), t.scramble(a.mirror))
				t.holds(s, "memory that was written at its address", a.Region, a.mirror)
			}
			expect(t.lend(a.Region) == addr, "memory of %d bytes has moved", size)
		}
	}),
	rule("backend.exchange.counted-loans", sdk.CapDLPack, "Memory is lent until each of its loans has ended, and can be written again afterwards.", func(t *trial) {
		s := t.stream()
		r, stable := t.holding(s, noise(small, 1)), t.has(sdk.CapStableAddresses)
		t.apart("while it is lent", func(t *trial) {
			view := t.keep(get(t.Borrow(t.lend(r), small, byteArray)), small)
			t.apart("with a second loan", func(t *trial) { t.lend(r) })
			err, want := cmp.Or(t.Write(t.ctx, s, r, noise(small, 2)), t.SyncStream(t.ctx, s)), noise(small, 2)
			if errors.Is(err, sdk.ErrReadOnly) && !stable {
				err, want = nil, noise(small, 1)
			}
			ok(err)
			t.holds(s, "the memory at the lent address", view, want)
		})
		t.set(s, r, 3)
		t.holds(s, "memory that is no longer lent", r, repeat(small, 3))
	}),
	rule("backend.exchange.freed-loans", sdk.CapDLPack|sdk.CapStableAddresses, "What was borrowed is never given out as new memory, and each of two handles for it stands alone.", func(t *trial) {
		s := t.stream()
		r := t.holding(s, noise(small, 1))
		addr := t.lend(r)
		first, second := get(t.Borrow(addr, small, byteArray)), t.keep(get(t.Borrow(addr, small, byteArray)), small)
		ok(t.Free(first))
		for i := range byte(4) {
			t.holding(s, noise(small, 2+i))
		}
		t.holds(s, "the other handle's memory", second, noise(small, 1))
	}),
	rule("backend.exchange.first-use", sdk.CapDLPack|sdk.CapStableAddresses, "Memory whose first write went past its handle holds those bytes, and can be zeroed.", func(t *trial) {
		s := t.stream()
		for i := range 4 {
			r := t.alloc(small)
			jobs := t.aliasJobs(r)
			j := jobs[i%len(jobs)]
			if j.queue(s); i < 2 {
				t.holds(s, "new memory after "+j.name, r, j.want)
			}
			t.set(s, r, 0)
			t.holds(s, "memory that was zeroed after "+j.name, r, repeat(small, 0))
		}
	}),
	rule("backend.exchange.many-opened", sdk.CapSharedMemory|sdk.CapDurableMemory, "Opened memories stay apart, although each file is closed before the next is made.", func(t *trial) {
		s := t.stream()
		var owned, opened []sdk.Region
		for i := range t.rounds(3, 40) {
			owned = append(owned, t.shareable(s, noise(small, byte(i))))
		}
		for _, r := range owned {
			shared := get(t.ShareMemory(r.Memory))
			opened = append(opened, t.keep(get(t.OpenMemory(shared)), small))
			ok(shared.File.Close())
		}
		for i, r := range opened {
			t.holds(s, fmt.Sprintf("opened memory number %d", i), r, noise(small, byte(i)))
		}
	}),
	rule("backend.exchange.shared-files", sdk.CapSharedMemory, "Shared memory of every size is named whole, as often as asked, and a file of host memory maps the memory itself.", func(t *trial) {
		s := t.stream()
		for i, size := range pathSizes {
			data := noise(size, byte(i))
			r := t.shareable(s, data)
			if first := get(t.ShareMemory(r.Memory)); first.File != nil {
				ok(first.File.Close())
			}
			shared := t.share(r)
			expect(shared.Size >= size, "memory of %d bytes is named as %d", size, shared.Size)
			if shared.File == nil || !t.info.DLPack.Type.IsHost() {
				continue
			}
			mapped := get(unix.Mmap(int(shared.File.Fd()), 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
			t.atEnd(release, func() { ok(unix.Munmap(mapped)) })
			expect(get(shared.File.Stat()).Size() >= size, "the file of %d bytes of memory is shorter", size)
			same("the mapped file", mapped, data)
			ok(t.Write(t.ctx, s, r, t.scramble(data)))
			t.sync(s)
			same("the mapped file, after a write", mapped, data)
			copy(mapped, t.scramble(data))
			t.holds(s, "memory that was written through its file", r, data)
		}
	}),
	rule("backend.exchange.opened-memory", sdk.CapSharedMemory|sdk.CapDurableMemory, "Durable memory can be opened many times, is one memory through all its handles, and leaves its file to the caller.", func(t *trial) {
		s := t.stream()
		for i, size := range []int64{small, 100, 3<<20 + 1} {
			data := noise(size, byte(i))
			var shared sdk.SharedMemory
			t.apart("while it is allocated", func(t *trial) {
				r := t.shareable(s, data)
				shared = get(t.ShareMemory(r.Memory))
				expect(shared.File != nil, "durable memory has no file")
				opened := t.keep(get(t.OpenMemory(shared)), size)
				ok(t.Write(t.ctx, s, opened, t.scramble(data)))
				t.holds(s, "the first handle's memory", r, data)
				ok(t.Write(t.ctx, s, r, t.scramble(data)))
				t.holds(s, "the opened memory", opened, data)
			})
			t.shareable(s, noise(size, 9))
			t.apart("after it was freed", func(t *trial) {
				first, last := get(t.OpenMemory(shared)), t.keep(get(t.OpenMemory(shared)), size)
				ok(t.Free(first))
				during("closing the caller's file", func() { ok(shared.File.Close()) })
				t.holds(s, "the memory, with its file closed", last, data)
			})
		}
	}),
}

package conformance

import (
	"cmp"
	"errors"
	"runtime"
	"sync/atomic"

	"github.com/backplane/backplane/internal/sys/ffi"
	"github.com/backplane/backplane/sdk"
)

var interopCases = []Case{
	rule("backend.dlpack.identity", sdk.CapDLPack, "The DLPack device is the true one: host memory unless it is an accelerator, and then with its own number.", func(t *trial) {
		for ordinal, d := range t.subject.info.Devices {
			ok(d.DLPack.Validate())
			expect(d.Accelerator || d.DLPack.Type.IsHost(), "device %d is no accelerator, and claims to be %v", ordinal, d.DLPack)
			for _, other := range t.subject.info.Devices[:ordinal] {
				expect(d.DLPack.Type.IsHost() || d.DLPack != other.DLPack, "two devices claim to be %v", d.DLPack)
			}
		}
	}),
	rule("backend.dlpack.lend", sdk.CapDLPack, "A lent address leads to the memory's contents.", func(t *trial) {
		s := t.stream()
		addr := t.lend(t.holding(s, noise(small, 1)))
		if t.info.DLPack.Type.IsHost() {
			same("the bytes at the address", ffi.Bytes(addr, small), noise(small, 1))
		}
		t.holds(s, "memory borrowed at the address", t.keep(get(t.Borrow(addr, small, byteArray)), small), noise(small, 1))
	}),
	rule("backend.dlpack.borrow", sdk.CapDLPack, "Borrowing copies nothing, and freeing what was borrowed leaves it with its owner.", func(t *trial) {
		s := t.stream()
		r := t.holding(s, noise(small, 1))
		addr := t.lend(r)
		borrowed := get(t.Borrow(addr, small, byteArray))
		again := get(t.Lend(t.ctx, borrowed))
		if !t.info.Capabilities.Has(sdk.CapStableAddresses) {
			ok(t.Reclaim(borrowed))
		}
		ok(t.Free(borrowed))
		expect(again == addr, "memory borrowed at %#x lies at %#x", addr, again)
		t.holding(s, noise(small, 2))
		t.holds(s, "the owner's memory", r, noise(small, 1))
	}),
	rule("backend.dlpack.write-while-lent", sdk.CapDLPack, "A write to lent memory shows at its address or is refused; it never ends the sharing.", func(t *trial) {
		s := t.stream()
		r := t.zeroed(s)
		view := t.keep(get(t.Borrow(t.lend(r), small, byteArray)), small)
		err := cmp.Or(t.Fill(s, r, 1, 1), t.SyncStream(t.ctx, s))
		if errors.Is(err, sdk.ErrReadOnly) && !t.info.Capabilities.Has(sdk.CapStableAddresses) {
			t.holds(s, "memory whose write was refused", r, repeat(small, 0))
			return
		}
		ok(err)
		t.holds(s, "the memory at the lent address", view, repeat(small, 1))
	}),
	rule("backend.native.wrap", sdk.CapNative, "A wrapped stream is the same queue as its owner's, and destroying it leaves that alone.", func(t *trial) {
		s := t.stream()
		wrapped, open := get(t.WrapStream(get(t.NativeStream(s)))), t.hold(s)
		t.blocked(wrapped, "the stream that it wraps is held")
		ok(t.DestroyStream(wrapped))
		open()
		t.holds(s, "a buffer on the owner's stream", t.holding(s, noise(small, 1)), noise(small, 1))
	}),
	rule("backend.native.bind", sdk.CapNative, "Unbinding puts the thread back as it was, and no other call changes it.", func(t *trial) {
		onFreshThread(func() {
			state := func() uintptr {
				previous := get(t.Bind())
				t.Unbind(previous)
				return previous
			}
			before, s := state(), t.stream()
			t.holds(s, "the buffer", t.holding(s, noise(small, 1)), noise(small, 1))
			expect(state() == before, "the thread's state went from %#x to %#x", before, state())
			runtime.UnlockOSThread()
		})
	}),
	rule("backend.native.capture-id", sdk.CapForeignCapture|sdk.CapCapture, "A stream has a capture id only while capturing, and each capture has its own.", func(t *trial) {
		s := t.stream()
		var ids [2]uint64
		for i := range ids {
			t.capture(s, func() { ids[i] = get(t.CaptureID(s)) })
		}
		after := get(t.CaptureID(s))
		expect(ids[0] != 0 && ids[1] != 0 && ids[0] != ids[1] && after == 0, "the ids were %v, and %d afterwards", ids, after)
	}),
	rule("backend.native.graph-release", sdk.CapForeignCapture|sdk.CapCapture, "A graph's release is told after the graph is destroyed, and not before.", func(t *trial) {
		s, r := t.stream(), t.alloc(small)
		var released atomic.Bool
		ok(t.BeginCapture(s))
		t.set(s, r, 1)
		err := t.OnGraphRelease(s, func() { released.Store(true) })
		g := get(t.EndCapture(s))
		ok(t.LaunchGraph(s, g))
		t.sync(s)
		early := released.Load()
		ok(t.DestroyGraph(g))
		if !errors.Is(err, sdk.ErrUnsupported) {
			ok(err)
			expect(!early, "the release was told while the graph was alive")
			eventually(t.ctx, "the release", released.Load)
		}
	}),
	rule("backend.sharing.names-memory", sdk.CapSharedMemory, "Shareable memory works like any other, and has a file or a token that covers it.", func(t *trial) {
		s, r := t.stream(), t.keep(get(t.Alloc(small, sdk.AllocOptions{Shareable: true})), small)
		ok(t.Write(t.ctx, s, r, noise(small, 1)))
		shared := get(t.ShareMemory(r.Memory))
		if shared.File != nil {
			ok(shared.File.Close())
		}
		expect((shared.File != nil || len(shared.Token) > 0) && shared.Size >= small, "the memory is named by %+v", shared)
		t.holds(s, "the memory", r, noise(small, 1))
	}),
	rule("backend.sharing.names-event", sdk.CapSharedEvents, "A shareable event works like any other, and has a token.", func(t *trial) {
		s, e := t.stream(), t.eventWith(sdk.EventOptions{Shareable: true})
		t.hold(s)
		ok(t.RecordEvent(e, s))
		expect(len(get(t.ShareEvent(e))) > 0, "the token is empty")
		t.pending(e, "its stream is held")
	}),
	rule("backend.sharing.durable", sdk.CapSharedMemory|sdk.CapDurableMemory, "Durable memory keeps its contents for as long as its file is open.", func(t *trial) {
		s, m := t.stream(), get(t.Alloc(small, sdk.AllocOptions{Shareable: true}))
		ok(t.Write(t.ctx, s, sdk.Region{Memory: m, Size: small}, noise(small, 1)))
		t.sync(s)
		shared := get(t.ShareMemory(m))
		ok(t.Free(m))
		expect(shared.File != nil, "durable memory has no file")
		defer shared.File.Close()
		t.holding(s, noise(small, 2))
		t.holds(s, "the memory, opened again", t.keep(get(t.OpenMemory(shared)), small), noise(small, 1))
	}),
}

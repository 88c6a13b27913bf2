package conformance

import (
	"os"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

func (t *trial) keep(m sdk.Memory, size int64) sdk.Region {
	expect(m != 0, "a memory handle is zero")
	t.freeAtEnd(func() error { return t.Free(m) })
	return sdk.Region{Memory: m, Size: size}
}

func (t *trial) alloc(size int64) sdk.Region {
	var opts sdk.AllocOptions
	if t.allocOptions != nil {
		opts = t.allocOptions(size)
	}
	return t.keep(get(t.Alloc(size, opts)), size)
}

// holding returns memory that has data in it, written through s.
func (t *trial) holding(s sdk.Stream, data []byte) sdk.Region {
	r := t.alloc(int64(len(data)))
	ok(t.Write(t.ctx, s, r, data))
	t.sync(s)
	return r
}

func (t *trial) zeroed(s sdk.Stream) sdk.Region { return t.holding(s, make([]byte, small)) }

func (t *trial) pinned(size int64) (sdk.Region, []byte) {
	pages := get(shm.New(max(size, int64(os.Getpagesize()))))
	t.freeAtEnd(pages.Close)
	return t.keep(get(t.Pin(pages.Bytes)), size), pages.Bytes[:size]
}

func (t *trial) shareable(s sdk.Stream, data []byte) sdk.Region {
	r := t.keep(get(t.Alloc(int64(len(data)), sdk.AllocOptions{Shareable: true})), int64(len(data)))
	ok(t.Write(t.ctx, s, r, data))
	t.sync(s)
	return r
}

// share names r to other processes, and closes the file at the end of the case.
func (t *trial) share(r sdk.Region) sdk.SharedMemory {
	shared := get(t.ShareMemory(r.Memory))
	if shared.File != nil {
		t.atEnd(release, func() { ok(shared.File.Close()) })
	}
	return shared
}

func (t *trial) lend(r sdk.Region) uintptr {
	addr := get(t.Lend(t.ctx, r.Memory))
	if !t.info.Capabilities.Has(sdk.CapStableAddresses) {
		t.atEnd(release, func() { ok(t.Reclaim(r.Memory)) })
	}
	expect(addr != 0, "the address is NULL")
	return addr
}

func bytesOf(size int64) sdk.AllocOptions {
	return sdk.AllocOptions{DType: dlpack.Uint8, Shape: []int64{size}}
}

var byteArray = sdk.AllocOptions{DType: dlpack.Uint8, Shape: []int64{small}}

func (t *trial) addressOf(r sdk.Region) uint64 { return get(ask(t, sdk.OpAddress, struct{}{}, 0, r)) }

func (t *trial) set(s sdk.Stream, r sdk.Region, value byte) { ok(t.Fill(s, r, uint32(value), 1)) }

func (t *trial) holds(s sdk.Stream, what string, r sdk.Region, want []byte) {
	got := unlike(want)
	t.look(s, got, r)
	same(what, got, want)
}

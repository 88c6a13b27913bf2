package memory

import (
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// A succession makes and frees memory of one size, in every order of two kinds. A backend may give a freed block, its handle or
// its addresses to the next request of that size, and forget that the two are not of one kind.
type succession struct {
	stream sdk.Stream
	size   int64
	// address is where ranges with an address lie. It is zero if the machine lacks it.
	address uint64
	// outliving checks the bytes that were there before a handle was freed and must stay, such as those of a file.
	outliving []func()
}

// unusedTail is how much longer a range with an address is than its usable part.
const unusedTail = 4 << 20

// A successor is a kind of memory. Its use makes such memory, checks what is special about it, and leaves it to the trial to free.
type successor struct {
	name string
	use  func(t *harness.Trial)
}

// write gives both ends of r new bytes, and returns a check that some handle of the same memory has them.
func (c *succession) write(t *harness.Trial, r sdk.Region) (expect func(t *harness.Trial, what string, r sdk.Region)) {
	data := t.Scramble(sample.Noise(2*small, 1))
	t.Store(c.stream, r.Slice(0, small), data[:small])
	t.Store(c.stream, r.Slice(r.Size-small, small), data[small:])
	expect = func(t *harness.Trial, what string, r sdk.Region) {
		t.Expect(c.stream, "the start of "+what, r.Slice(0, small), data[:small])
		t.Expect(c.stream, "the end of "+what, r.Slice(r.Size-small, small), data[small:])
	}
	expect(t, "the memory", r)
	return expect
}

// allocated returns the kind that is allocated with opts. It is grown, shared and opened as far as opts allow.
func (c *succession) allocated(name string, opts sdk.AllocOptions) successor {
	return successor{name, func(t *harness.Trial) {
		capacity := c.size
		if opts.Address != 0 { // Freeing must also give back the addresses that were never used.
			capacity += unusedTail
		}
		r := t.MemoryOf(capacity, opts).Slice(0, c.size)
		var shared sdk.SharedMemory
		if opts.Shareable { // A range is shared before any of it has grown.
			shared = t.Share(r)
			check.That(shared.Size >= c.size, "memory of %d bytes is named as %d", c.size, shared.Size)
		}
		if opts.Growing {
			t.Grow(r, r.Size)
		}
		expect := c.write(t, r)
		if opts.Address != 0 {
			check.That(t.AddressOf(r) == opts.Address, "the memory lies at %#x, not at %#x", t.AddressOf(r), opts.Address)
		}
		if opts.Shareable && t.Has(sdk.CapDurableMemory) {
			expect(t, "the memory, opened from its file,", t.Opened(shared, c.size))
		}
	}}
}

// filed returns a kind that reaches the memory of a file which outlives it. The trial outer keeps that file.
func (c *succession) filed(outer *harness.Trial, name string, reach func(t *harness.Trial, file sdk.SharedMemory) sdk.Region) successor {
	owner := outer.MemoryOf(c.size, sdk.AllocOptions{Shareable: true})
	file, expect := outer.Share(owner), c.write(outer, owner)
	c.outliving = append(c.outliving, func() { expect(outer, "the file of "+name+" memory", owner) })
	return successor{name, func(t *harness.Trial) {
		r := reach(t, file).Slice(0, c.size)
		expect(t, "the memory", r)
		expect = c.write(t, r)
		if t.Offers(&sdk.OpProtect.Operation) { // The next memory must not inherit this.
			t.Protect(r, sdk.ReadOnly)
		}
	}}
}

// kinds returns those that the device has. What they reach belongs to outer.
func (c *succession) kinds(outer *harness.Trial) []successor {
	var all []successor
	add := func(has bool, name string, opts sdk.AllocOptions) {
		if has {
			all = append(all, c.allocated(name, opts))
		}
	}
	shares, grows, shape := outer.Has(sdk.CapSharedMemory), outer.Offers(&sdk.OpGrow.Operation), []int64{4, c.size / 16}
	add(true, "plain", sdk.AllocOptions{})
	add(true, "typed", sdk.AllocOptions{DType: dlpack.Float32, Shape: shape})
	add(shares, "typed and shareable", sdk.AllocOptions{DType: dlpack.Float32, Shape: shape, Shareable: true})
	add(grows, "typed and growing", sdk.AllocOptions{DType: dlpack.Float32, Shape: shape, Growing: true})
	add(grows && shares && outer.Info.DLPack.Type.IsHost(), "growing and shareable", sdk.AllocOptions{Growing: true, Shareable: true})
	add(c.address != 0, "growing and addressed", sdk.AllocOptions{Growing: true, Address: c.address})
	add(c.address != 0 && outer.Info.DLPack.Type.IsHost(), "growing, addressed and shareable",
		sdk.AllocOptions{Growing: true, Shareable: true, Address: c.address})
	if outer.Has(sdk.CapDurableMemory) {
		all = append(all, c.filed(outer, "opened", func(t *harness.Trial, file sdk.SharedMemory) sdk.Region { return t.Opened(file, c.size) }))
	}
	if outer.Offers(&sdk.OpPlace.Operation) {
		all = append(all, c.filed(outer, "placed", func(t *harness.Trial, file sdk.SharedMemory) sdk.Region {
			r := t.MemoryOf(file.Size+unusedTail, sdk.AllocOptions{Growing: true, Address: c.address})
			return placeMore(t, r.Slice(0, 0), []sdk.SharedMemory{file}, sdk.ReadWrite)
		}))
	}
	if outer.Has(sdk.CapDLPack | sdk.CapStableAddresses) {
		owner := outer.MemoryOf(c.size, sdk.AllocOptions{})
		addr, expect := outer.Loan(owner), c.write(outer, owner)
		c.outliving = append(c.outliving, func() { expect(outer, "memory that was borrowed", owner) })
		all = append(all, successor{"borrowed", func(t *harness.Trial) {
			m := check.Get(t.Borrow(addr, c.size, sdk.AllocOptions{DType: dlpack.Float32, Shape: shape}))
			expect(t, "the memory", t.Keep(m, c.size))
			expect = c.write(t, sdk.Region{Memory: m, Size: c.size})
		}})
	}
	return all
}

// checkSuccessors runs a succession at a size that a pool is likely to serve, and at the size of a GPU's pages.
func checkSuccessors(t *harness.Trial) {
	s := t.Stream()
	t.OpenWindow(small)
	for round := range t.Rounds(1, 2) {
		c := &succession{stream: s, size: []int64{sdk.PlacementUnit, 2 << 20}[round], address: t.FreeAddress()}
		kinds := c.kinds(t)
		for i, first := range kinds {
			// The kinds alternate, so each pair comes in both orders.
			for _, second := range kinds[i:] {
				for _, kind := range []successor{first, second, first} {
					t.Apart(fmt.Sprintf("with %d bytes of %s memory, in turns of %s and %s", c.size, kind.name, first.name, second.name), kind.use)
				}
			}
		}
		for _, expect := range c.outliving {
			expect()
		}
	}
}

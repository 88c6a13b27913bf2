package memory

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// The checks here are about the ranges of addresses themselves, whatever lies in them.

// checkTakenAddresses asks for addresses that the device itself, another device or the program has taken.
func checkTakenAddresses(t *harness.Trial) {
	s := t.Stream()
	expectRefused := func(d *harness.Trial, options []sdk.AllocOptions, holder string) {
		for _, opts := range options {
			m, err := d.Alloc(sdk.AddressUnit, opts)
			if err == nil {
				d.Keep(m, 1)
			}
			check.Refused(fmt.Sprintf("asking %s for %+v, which %s has,", d.Name(), opts, holder), err, sdk.ErrOutOfRange)
		}
	}
	for range t.Rounds(2, 8) { // The addresses are multiples of different powers of two.
		options := t.PlacedRangeOptions()
		for _, holder := range options {
			t.Apart(fmt.Sprintf("with a range of %+v", holder), func(t *harness.Trial) {
				r := t.MemoryOf(sdk.AddressUnit, holder).Slice(0, small)
				t.Grow(r, small)
				check.That(t.AddressOf(r) == holder.Address, "it lies at %#x", t.AddressOf(r))
				t.Store(s, r, sample.Noise(small, 1))
				expectRefused(t, options, "the device")
				if t.SharesAddresses() && t.CanCopyWithPeer() && t.Peer().Offers(&sdk.OpPlace.Operation) {
					expectRefused(t.Peer(), options, "another device")
				}
				t.Expect(s, "the memory", r, sample.Noise(small, 1))
			})
		}
		if len(options) > 0 && t.SharesAddresses() {
			t.Apart("with a mapping of the program's", func(t *harness.Trial) {
				own := check.Get(shm.SparseAt(uintptr(options[0].Address), sdk.AddressUnit))
				t.FreeAtEnd(own.Close)
				expectRefused(t, options, "the program")
			})
		}
	}
	const nowhere = 1 << 62
	if m, err := t.Alloc(sdk.AddressUnit, sdk.AllocOptions{Growing: true, Address: nowhere}); err == nil {
		got := t.AddressOf(t.Keep(m, 1))
		check.That(got == nowhere, "memory that was asked for at %#x lies at %#x", uint64(nowhere), got)
	}
}

// checkHundredsOfMappings overflows a table of ranges, of a range's pieces, or of a file's handles. All map the same file, so
// they need no room.
func checkHundredsOfMappings(t *harness.Trial) {
	s, want, count := t.Stream(), sample.Noise(small, 1), t.Length(70, harness.Many)
	file := t.Share(t.Store(s, t.MemoryOf(sdk.PlacementUnit, sdk.AllocOptions{Shareable: true}).Slice(0, small), want))
	files := slices.Repeat([]sdk.SharedMemory{file}, count)
	t.Apart("with many pieces", func(t *harness.Trial) {
		r := placeMore(t, t.Reserve(int64(count)*file.Size).Slice(0, 0), files, sdk.ReadOnly)
		t.Expect(s, "the last piece", r.Slice(r.Size-file.Size, small), want)
		t.Protect(r, sdk.ReadWrite)
		t.Store(s, r.Slice(r.Size-file.Size, small), t.Scramble(want))
		t.Expect(s, "the first piece, after a write to the last,", r.Slice(0, small), want)
	})
	for i, add := range []func(t *harness.Trial) sdk.Region{
		func(t *harness.Trial) sdk.Region {
			return placeMore(t, t.Reserve(file.Size).Slice(0, 0), files[:1], sdk.ReadWrite)
		},
		func(t *harness.Trial) sdk.Region { return t.Opened(file, file.Size) },
	} {
		t.Apart("with many "+[]string{"ranges", "handles"}[i], func(t *harness.Trial) {
			all := sample.List(count, func(int) sdk.Region { return add(t) })
			t.Apart("after one more came and went", func(t *harness.Trial) { add(t) })
			for _, r := range []sdk.Region{all[0], all[count/2], all[count-1]} {
				t.Expect(s, "the memory", r.Slice(0, small), want)
			}
		})
	}
}

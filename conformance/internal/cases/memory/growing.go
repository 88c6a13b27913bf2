package memory

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// growingCapacity is several of the 2 MiB pages in which GPUs map memory, and a part of another.
const growingCapacity = 9<<20 + small

// growingRule returns a case of memory that grows.
func growingRule(id string, needs sdk.Capabilities, text string, run func(t *harness.Trial)) harness.Case {
	return harness.Rule("backend.growing."+id, needs, text, run).With(feature.GrowingMemory)
}

// freeMemory returns the device's free bytes, or zero if it does not say.
func freeMemory(t *harness.Trial) int64 {
	if !t.Has(sdk.CapMemoryInfo) {
		return 0
	}
	free, total, err := t.MemoryInfo()
	check.OK(err)
	check.That(free >= 0 && free <= total, "%d of %d bytes are said to be free", free, total)
	return free
}

// Growing checks memory that grows without moving.
var Growing = []harness.Case{
	growingRule("keeps", harness.Core,
		"Memory that grows keeps its address and its contents, and work can span the old part and the new.", func(t *harness.Trial) {
			s, r, other := t.Stream(), t.Reserve(growingCapacity), t.Reserve(growingCapacity)
			want := sample.Noise(growingCapacity, 1)
			var had int64
			var first uint64
			if t.Offers(&sdk.OpAddress.Operation) {
				first = t.AddressOf(r)
			}
			for _, size := range []int64{1, small, 2 << 20, 2<<20 + 1, 7 << 20, growingCapacity} {
				t.Grow(r, size)
				t.Grow(r, 1) // Asking for less takes nothing away.
				t.Grow(other, size)
				check.OK(t.Write(t.Ctx, s, r.Slice(had, size-had), want[had:size]))
				check.OK(t.Copy(s, other.Slice(0, size), r.Slice(0, size)))
				t.Expect(s, fmt.Sprintf("a copy of memory that grew to %d bytes", size), other.Slice(0, size), want[:size])
				if t.Offers(&sdk.OpAddress.Operation) {
					check.That(t.AddressOf(r.Slice(0, size)) == first, "the memory moved when it grew to %d bytes", size)
				}
				had = size
			}
		}),
	growingRule("graph", sdk.CapCapture,
		"A graph that was captured before memory grew works on that same memory afterwards.", func(t *harness.Trial) {
			s, r := t.Stream(), t.Reserve(growingCapacity)
			t.Grow(r, small)
			g := t.Capture(s, func() { t.Set(s, r.Slice(0, small), 7) })
			t.Grow(r, growingCapacity)
			t.Set(s, r, 1)
			check.OK(t.LaunchGraph(s, g))
			t.Expect(s, "the memory", r.Slice(0, 2*small), append(sample.Repeat(small, 7), sample.Repeat(small, 1)...))
		}),
	// Each size is near the one before, or near a boundary of pages, and the last byte is used at once.
	growingRule("steps", harness.Core,
		"Memory can grow hundreds of times by any amount, up to any capacity, and every byte that it has is its own.", func(t *harness.Trial) {
			s := t.Stream()
			t.OpenWindow(growingCapacity)
			for round := range t.Rounds(2, 8) {
				t.Apart("growing in steps", func(t *harness.Trial) {
					capacity := []int64{growingCapacity + 1, 1, 2 << 20, small + 1, 1<<16 - 1}[round%5]
					ranges := []sdk.Region{t.Reserve(capacity), t.Reserve(capacity)}
					want, sizes := sample.Noise(capacity+1, byte(round)), make([]int64, len(ranges))
					for slices.Min(sizes) < capacity {
						i := slices.Index(sizes, slices.Min(sizes))
						page := harness.Pick[int64](t, 1, 64, small, small, 1<<16, 1<<16, 1<<16, 1<<16) << (round / 5 * 5)
						had := sizes[i]
						sizes[i] = min((had/page+1)*page+harness.Pick[int64](t, 0, 0, 1, 7), capacity)
						t.Grow(ranges[i], sizes[i])
						check.OK(t.Write(t.Ctx, s, ranges[i].Slice(had, sizes[i]-had), want[int64(i)+had:int64(i)+sizes[i]]))
						if t.Rand.IntN(4) == 0 {
							t.Sync(s)
							t.Grow(ranges[i], 1+t.Rand.Int64N(sizes[i]))
						}
					}
					for i, r := range ranges {
						t.Expect(s, fmt.Sprintf("memory that has grown to %d bytes", capacity), r, want[i:][:capacity])
					}
				})
			}
		}),
	growingRule("in-use", harness.Core,
		"Memory can grow while work on it is held or is running, and loses none of that work.", func(t *harness.Trial) {
			s, side, r := t.Stream(), t.Stream(), t.Reserve(64<<20)
			t.Grow(r, small)
			t.Set(s, r.Slice(0, small), 0)
			copied, open := t.Memory(small), t.Gate(s)
			t.Set(s, r.Slice(0, small), 1)
			check.OK(t.Copy(s, copied, r.Slice(0, small)))
			added := r.Slice(3<<20-small, small)
			harness.WhileHeld(open, func() { t.Grow(r, 3<<20); t.Store(side, added, sample.Noise(small, 1)) })
			t.Expect(s, "what another stream wrote as soon as the memory had grown", added, sample.Noise(small, 1))
			t.Expect(s, "a copy that was queued before the memory grew", copied, sample.Repeat(small, 1))
			t.Expect(s, "what was filled before the memory grew", r.Slice(0, small), sample.Repeat(small, 1))

			const cell = 1 << 12
			t.Set(s, r.Slice(0, 3<<20), 0)
			var filled int64
			check.Together(2, func(thread int) {
				for i := range t.Rounds(60, []int{700, 60}[thread]) {
					if thread == 0 {
						t.Set(s, r.Slice(int64(i)*cell, cell), 2)
						filled += cell
					} else {
						t.Grow(r, int64(4+i)<<20)
					}
				}
			})
			t.Expect(s, "what was filled while the memory grew", r.Slice(0, filled), sample.Repeat(filled, 2))
		}),
	growingRule("threads", harness.Core, "Several threads can grow one memory, or one each, at once.", func(t *harness.Trial) {
		const threads, step = 4, 1<<18 + 64
		streams := t.Streams(threads)
		for range t.Rounds(1, 4) {
			t.Apart("growing on several threads", func(t *harness.Trial) {
				const rounds = 12
				common := t.Reserve(rounds * threads * step)
				check.Together(threads, func(thread int) {
					s, parts, own := streams[thread], []sdk.Region{}, t.Reserve(rounds*threads*step)
					for i := range int64(rounds) {
						for _, r := range []sdk.Region{common, own} {
							end := (i*threads + int64(thread) + 1) * step
							t.Grow(r, end)
							parts = append(parts, r.Slice(end-64, 64))
							t.Set(s, parts[len(parts)-1], byte(thread+1))
						}
					}
					for _, part := range parts {
						t.Expect(s, "the end of what a thread has grown", part, sample.Repeat(64, byte(thread+1)))
					}
				})
			})
		}
	}),
	growingRule("exhausted", harness.Core,
		"Growing beyond the device's memory gives the out-of-memory error, and changes nothing.", func(t *harness.Trial) {
			s, capacity := t.Stream(), cmp.Or(2*t.Info.TotalMemory, 1<<44)
			m, err := t.Alloc(capacity, sdk.AllocOptions{Growing: true})
			if err != nil { // A device may have few addresses too.
				check.Refused("reserving more than the device has", err, sdk.ErrOutOfMemory)
				return
			}
			r, want := t.Keep(m, capacity), sample.Noise(5<<20, 1)
			t.Grow(r, small)
			t.Store(s, r.Slice(0, small), want[:small])
			var taken int64
			for _, size := range []int64{capacity, capacity/2 + 1, capacity} {
				before := freeMemory(t)
				check.Refused("growing beyond the device's memory", check.ErrOf(harness.Ask(t, sdk.OpGrow, struct{}{}, 0, r.Slice(0, size))),
					sdk.ErrOutOfMemory)
				taken += before - freeMemory(t)
			}
			check.That(taken < 4*harness.MemorySlack, "growth that failed has taken %d bytes", taken)
			t.Apart("growing just beyond what is free", func(t *harness.Trial) {
				if !t.Has(sdk.CapMemoryInfo) || !t.MachineHasRoom(t.Info.TotalMemory) {
					return
				}
				t.Memory(min(4*harness.MemorySlack, freeMemory(t)/4+1)) // The size below is then less than the device has in all.
				other, before := t.Reserve(capacity), freeMemory(t)
				// A device may promise more than it has, and others may have freed some, so this may succeed.
				if _, err := harness.Ask(t, sdk.OpGrow, struct{}{}, 0, other.Slice(0, before+2*harness.MemorySlack)); err != nil {
					check.Refused("it", err, sdk.ErrOutOfMemory)
					check.That(freeMemory(t) >= before/4, "it failed, and has taken most of the %d bytes that were free", before)
				}
			})
			check.During("after that", func() {
				t.Expect(s, "what the memory had", r.Slice(0, small), want[:small])
				check.OK(t.TryAlloc(harness.MemorySlack))
				t.Grow(r, 5<<20)
				t.Store(s, r.Slice(small, 5<<20-small), want[small:])
				t.Expect(s, "the memory", r.Slice(0, 5<<20), want)
			})
		}),
	growingRule("nearly-full", sdk.CapMemoryInfo, "Memory can grow in small and large steps until it has most of what is free.",
		func(t *harness.Trial) {
			s, step := t.Stream(), freeMemory(t)/10&^0x1FFFFF
			if largest, declared := t.Info.Properties.Int(sdk.PropMaxAllocation); declared {
				step = min(step, largest/9&^0x1FFFFF)
			}
			m, err := t.Alloc(40*step+1, sdk.AllocOptions{Growing: true})
			if errors.Is(err, sdk.ErrOutOfMemory) {
				m, err = t.Alloc(8*step+1, sdk.AllocOptions{Growing: true})
			}
			r := t.Keep(check.Get(m, err), 8*step+1)
			for _, steps := range []int64{2, 4, 6, 7, 8} {
				for _, size := range []int64{steps * step, steps*step + 1} {
					if size > 0 && t.MachineHasRoom(2*step) {
						check.During(fmt.Sprintf("at %d bytes, of %d that were free", size, 10*step), func() {
							t.Grow(r, size)
							t.ExpectFillWorks(s, "the last byte", r.Slice(size-1, 1), byte(steps))
						})
					}
				}
			}
		}).Slowly(),
	growingRule("peer", sdk.CapPeer, "A peer reaches what memory has grown by since its last copy from there.", func(t *harness.Trial) {
		s, other, r := t.Stream(), t.Peer(), t.Reserve(growingCapacity)
		theirs, copied := other.Stream(), other.Memory(small)
		for i, size := range []int64{small, 2<<20 + small/2, growingCapacity} {
			t.Grow(r, size)
			end := t.Store(s, r.Slice(size-small, small), sample.Noise(small, byte(i)))
			check.OK(other.CopyPeer(theirs, copied, t.Ordinal, end))
			other.Expect(theirs, fmt.Sprintf("a peer's copy of the end of %d bytes", size), copied, sample.Noise(small, byte(i)))
		}
	}),
	growingRule("wide-range", harness.Core, "A range may have far more addresses than the device has memory.", func(t *harness.Trial) {
		s := t.Stream()
		for _, capacity := range []int64{1<<31 + 1, 1 << 32, 1<<32 + 1, 1 << 36} {
			t.Apart(fmt.Sprintf("with ranges of %#x bytes", capacity), func(t *harness.Trial) {
				var parts []harness.Arena
				for i := range byte(2) {
					m, err := t.Alloc(capacity, sdk.AllocOptions{Growing: true})
					if errors.Is(err, sdk.ErrOutOfMemory) && capacity > t.Info.TotalMemory {
						return // A device may have few addresses too.
					}
					r := t.Keep(check.Get(m, err), 3<<20)
					t.Grow(r, r.Size)
					parts = append(parts, harness.Arena{Region: r, Mirror: sample.Noise(r.Size, i)})
					t.Store(s, r, parts[i].Mirror)
				}
				for _, part := range parts {
					t.Expect(s, "the start of a range", part.Region, part.Mirror)
				}
				if t.Offers(&sdk.OpAddress.Operation) {
					a, b := t.AddressOf(parts[0].Region), t.AddressOf(parts[1].Region)
					check.That(max(a, b)-min(a, b) >= uint64(capacity), "the two ranges start at %#x and %#x", a, b)
				}
				checkWideRange(t, s, parts[0].Slice(0, capacity))
			})
		}
	}),
	growingRule("shared", sdk.CapSharedMemory,
		"Growing memory of the host can be shared, and its file shows what it grows by.", func(t *harness.Trial) {
			if !t.Info.DLPack.Type.IsHost() {
				return // A GPU's growing memory is in several pieces, and the host never asks to share it.
			}
			s, want := t.Stream(), sample.Noise(growingCapacity, 1)
			var pages *shm.Mapping
			t.Apart("while it is allocated", func(inner *harness.Trial) {
				r := inner.MemoryOf(growingCapacity, sdk.AllocOptions{Growing: true, Shareable: true})
				t.Grow(r, small)
				shared := inner.Share(r)
				check.That(shared.File != nil && shared.Size >= r.Size, "a range of %d bytes is named by %+v", r.Size, shared)
				pages = check.Get(shm.Adopt(check.Get(shm.Dup(shared.File)), r.Size))
				t.FreeAtEnd(pages.Close)
				t.Store(s, r.Slice(0, small), want[:small])
				t.Grow(r, r.Size)
				t.Store(s, r.Slice(small, r.Size-small), want[small:])
				check.Same("the mapped file", pages.Bytes[:r.Size], want)
			})
			if t.Has(sdk.CapDurableMemory) {
				t.Issued()()
				check.Same("the mapped file, after the memory was freed,", pages.Bytes[:growingCapacity], want)
			}
		}),
	growingRule("accounting", sdk.CapMemoryInfo,
		"Addresses take no memory, growing takes only what it adds, and freeing gives that back.", func(t *harness.Trial) {
			s, size := t.Stream(), min(4*harness.MemorySlack, freeMemory(t)/8)&^0x1FFFFF
			var free [4]int64
			for range 5 { // Other programs may use the device meanwhile, so one good try is enough.
				free[0] = freeMemory(t)
				t.Apart("growing", func(t *harness.Trial) {
					r := t.Reserve(4 * size)
					free[1] = freeMemory(t)
					for _, part := range []int64{size / 4, size / 2, size / 4, size, size} {
						t.Grow(r, part)
					}
					t.Set(s, r.Slice(0, size), 1)
					t.Sync(s)
					free[2] = freeMemory(t)
				})
				free[3] = freeMemory(t)
				near := func(got, want int64) bool { return max(got-want, want-got) < size/5 }
				if near(free[1], free[0]) && near(free[2], free[0]-size) && near(free[3], free[0]) {
					return
				}
			}
			check.Failf("%d bytes were free at first, %d with %d reserved, %d with a quarter of that grown, and %d at the end",
				free[0], free[1], 4*size, free[2], free[3])
		}),
	growingRule("argument", sdk.CapKernels|sdk.CapGrids,
		"A kernel's argument may span more than has grown, also in a graph that runs after the memory has grown.", func(t *harness.Trial) {
			s, k, r := t.Stream(), t.Probe("bp_iota"), t.Reserve(growingCapacity)
			t.Grow(r, small)
			check.OK(t.Launch(s, probes.Iota(k, r, 5)))
			harness.ExpectValues[uint32](t, s, "the output", r.Slice(0, small), probes.Counting(5))
			if t.Has(sdk.CapCapture) {
				const count = 1 << 20
				axpy, y, x := t.Probe("bp_axpy"), t.MemoryWith(s, make([]byte, 4*count)), t.Reserve(growingCapacity)
				t.Grow(x, small)
				g := t.Capture(s, func() {
					for _, l := range []*sdk.Launch{probes.Iota(k, r, 0), probes.Axpy(axpy, y, x, 1)} {
						l.Grid = probes.Line(count / 256)
						check.OK(t.Launch(s, l))
					}
				})
				t.Grow(r, 4*count)
				t.Grow(x, 4*count)
				input := sample.Series(count, func(i int) float32 { return float32(i) })
				t.Store(s, x.Slice(0, 4*count), input)
				check.OK(t.LaunchGraph(s, g))
				harness.ExpectValues[uint32](t, s, "the output of the graph", r.Slice(0, 4*count),
					sample.Series(count, func(i int) uint32 { return uint32(i) }))
				harness.ExpectValues[float32](t, s, "what the graph made of an input that has grown", y, input)
			}
		}),
	harness.Rule("backend.growing.large", harness.Core, "Memory can grow past 2 and 4 GiB, in steps or at once.", func(t *harness.Trial) {
		s := t.Stream()
		for _, steps := range [][]int64{{1<<31 - 1, 1<<31 + 1, 1 << 32, sample.Large}, {small, sample.Large}} {
			t.Apart(fmt.Sprintf("growing to %#x", steps), func(t *harness.Trial) {
				r := t.Reserve(2 * sample.Large)
				for i, size := range steps {
					t.Grow(r, size)
					t.Store(s, r.Slice(size-1, 1), []byte{byte(i + 1)})
				}
				for i, size := range steps {
					t.Expect(s, fmt.Sprintf("the byte before offset %#x", size), r.Slice(size-1, 1), []byte{byte(i + 1)})
				}
				checkOffsets(t, s, r.Slice(0, sample.Large))
			})
		}
	}).With(feature.LargeMemory).With(feature.GrowingMemory).Slowly(),
}

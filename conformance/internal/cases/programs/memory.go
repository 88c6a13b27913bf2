package programs

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/internal/sys/footprint"
	"github.com/backplane/backplane/sdk"
)

// A memory program makes and frees handles at random, several of which stand for the same bytes. It finds a backend that
// counts references wrongly, or that takes one memory for another which had its file's number, its address or its handle.

// store is the model of some bytes, which one or more handles reach.
type store struct {
	mirror []byte
	// shared is set for a store that has a file, while the program keeps that open.
	shared *sdk.SharedMemory
}

// view is a live handle.
type view struct {
	sdk.Region
	*store
	// start is where the handle's bytes lie in the store.
	start               int64
	shareable, readOnly bool
	// lender is the view that this one borrows from, and loans counts those that borrow from this one.
	lender *view
	loans  int
	name   string
}

// memoryProgram is the state of one memory program.
type memoryProgram struct {
	*harness.Trial
	stream sdk.Stream
	views  []*view
	// filed has the stores whose files are open.
	filed []*store
	log   []string
}

// add makes v live, and says in the log how it was made.
func (p *memoryProgram) add(v *view, how string) {
	v.name = fmt.Sprint("m", len(p.log))
	p.views, p.log = append(p.views, v), append(p.log, fmt.Sprintf("%s %d bytes as %s", how, v.Size, v.name))
}

// allocate makes a store, and its first handle.
func (p *memoryProgram) allocate() {
	size := harness.Pick[int64](p.Trial, 100, small, small, sdk.PlacementUnit, sdk.PlacementUnit+1)
	opts := sdk.AllocOptions{Shareable: p.Has(sdk.CapSharedMemory) && p.Rand.IntN(3) > 0}
	v := &view{Region: sdk.Region{Memory: check.Get(p.Alloc(size, opts)), Size: size}, store: &store{}, shareable: opts.Shareable}
	p.add(v, fmt.Sprintf("allocate (shareable: %t)", opts.Shareable))
	v.mirror = p.Scramble(make([]byte, size))
	p.Store(p.stream, v.Region, v.mirror)
}

// free releases the handle with that index.
func (p *memoryProgram) free(i int) {
	v := p.views[i]
	p.views, p.log = slices.Delete(p.views, i, i+1), append(p.log, "free "+v.name)
	check.OK(p.Free(v.Memory))
	if v.lender != nil {
		v.lender.loans--
	}
}

// closeFile closes the file of the store with that index among those that have one.
func (p *memoryProgram) closeFile(i int) {
	p.log = append(p.log, fmt.Sprint("close file ", p.filed[i].shared.File.Fd()))
	check.OK(p.filed[i].shared.File.Close())
	p.filed[i].shared = nil
	p.filed = slices.Delete(p.filed, i, i+1)
}

// step makes one random step. A choice that is not possible just now falls to a later branch.
func (p *memoryProgram) step() {
	if len(p.views) == 0 {
		p.allocate()
	}
	i := p.Rand.IntN(len(p.views))
	v, durable := p.views[i], p.Has(sdk.CapDurableMemory)
	switch choice := p.Rand.IntN(20); {
	case choice < 2 && len(p.views) < 8:
		p.allocate()
	case choice < 5 && durable && v.shareable && v.shared == nil:
		v.shared, p.filed = new(check.Get(p.ShareMemory(v.Memory))), append(p.filed, v.store)
		p.log = append(p.log, fmt.Sprintf("share %s as file %d", v.name, v.shared.File.Fd()))
	case choice < 8 && len(p.filed) > 0:
		st := harness.Pick(p.Trial, p.filed...)
		opened := sdk.Region{Memory: check.Get(p.OpenMemory(*st.shared)), Size: int64(len(st.mirror))}
		p.add(&view{Region: opened, store: st}, fmt.Sprintf("from file %d, open", st.shared.File.Fd()))
	case choice < 10 && len(p.filed) > 0:
		p.closeFile(p.Rand.IntN(len(p.filed)))
	case choice < 12 && p.Has(sdk.CapDLPack|sdk.CapStableAddresses) && !v.readOnly && !p.Info.DLPack.Type.HasHandles():
		at := harness.Pick(p.Trial, 0, 0, max(p.Info.ImportAlignment, 64))
		if at >= v.Size {
			at = 0
		}
		size := harness.Pick(p.Trial, v.Size-at, min(v.Size-at, 16))
		borrowed := sdk.Region{Memory: check.Get(p.Borrow(p.Loan(v.Region)+uintptr(at), size, harness.BytesOf(size))), Size: size}
		v.loans++
		p.add(&view{Region: borrowed, store: v.store, start: v.start + at, lender: v}, fmt.Sprintf("from %s+%d, borrow", v.name, at))
	case choice < 15 && v.loans == 0:
		p.free(i)
	case choice < 16 && p.Offers(&sdk.OpProtect.Operation) && !v.shareable && v.lender == nil && v.loans == 0 && v.shared != nil:
		v.readOnly = !v.readOnly
		p.log = append(p.log, fmt.Sprintf("make %s read-only: %t", v.name, v.readOnly))
		p.Protect(v.Region, map[bool]sdk.Protection{true: sdk.ReadOnly}[v.readOnly])
	case !v.readOnly:
		// A backend may skip a fill that it believes to change nothing, so many fills are alike.
		part := harness.Arena{Region: v.Region, Mirror: v.mirror[v.start:]}.Part(0, harness.Pick(p.Trial, v.Size, 1+p.Rand.Int64N(v.Size)))
		value := harness.Pick[byte](p.Trial, 0, 0, 1, byte(len(p.log)))
		p.log = append(p.log, fmt.Sprintf("fill %d bytes of %s with %#x", part.Size, v.name, value))
		p.Set(p.stream, part.Region, value)
		copy(part.Mirror, sample.Repeat(part.Size, value))
	}
	for range min(len(p.views), 2) {
		v := harness.Pick(p.Trial, p.views...)
		p.Expect(p.stream, v.name, v.Region, v.mirror[v.start:][:v.Size])
	}
}

// A placementStep is one step of a placement program.
type placementStep int

// The lowest bit of each of the first four steps is its protection.
const (
	placeWritable placementStep = iota
	placeReadOnly
	protectWritable
	protectReadOnly
	// growRange adds a piece by growing, which leaves the protection of the others as it is.
	growRange
)

// mostPieces is how many pieces the range of a placement program has room for.
const mostPieces = 6

// randomPlacement returns the steps of a random placement program.
func randomPlacement(t *harness.Trial) (steps []placementStep) {
	for pieces := 0; len(steps) < 12; {
		step := harness.Pick(t, placeReadOnly, placeWritable)
		if pieces == 0 || (pieces < mostPieces && t.Rand.IntN(3) > 0) {
			pieces++
		} else {
			step += protectWritable
		}
		steps = append(steps, step)
	}
	return steps
}

// shortPlacements returns every placement program of four steps that does not grow, and a few that do. A backend that skips a
// request which seems to change nothing is wrong in one of them.
func shortPlacements() [][]placementStep {
	all := [][]placementStep{
		{placeWritable, growRange, placeWritable, growRange, protectReadOnly, protectWritable},
		{placeReadOnly, growRange, protectReadOnly, growRange, placeReadOnly, protectWritable, growRange},
	}
	for i := range placementStep(128) {
		n := i * 37 % 128 // A brief run takes the first few, so those differ in every step.
		all = append(all, []placementStep{n % 2, n / 2 % 4, n / 8 % 4, n / 32})
	}
	return all
}

// placementProgram places pieces in one range and changes its protection. After each step it writes the pieces that the model
// says are writable, and checks that the others are not. If alike is set, each change of protection names the same region.
func placementProgram(t *harness.Trial, s sdk.Stream, steps []placementStep, alike bool, log *[]string) {
	r := t.Reserve(mostPieces*2<<20).Slice(0, 0)
	var pieces []harness.Arena
	var protections []sdk.Protection
	for _, step := range steps {
		switch p, data := sdk.Protection(step%2), t.Scramble(make([]byte, small)); step {
		case placeWritable, placeReadOnly:
			*log = append(*log, fmt.Sprintf("place piece %d with protection %d", len(pieces), p))
			piece, shared := t.Piece(sdk.PlacementUnit)
			t.Store(s, piece.Slice(0, small), data)
			t.Place(r, r.Size, piece, p)
			pieces, protections = append(pieces, harness.Arena{Region: r.Slice(r.Size, small), Mirror: data}), append(protections, p)
			r.Size += shared.Size
		case growRange:
			*log = append(*log, fmt.Sprint("grow by piece ", len(pieces)))
			size := r.Size / int64(len(pieces)) // The backend has rounded the other pieces to this, so it rounds no further.
			t.Grow(r, r.Size+size)
			grown := harness.Arena{Region: t.Store(s, r.Slice(r.Size, small), data), Mirror: data}
			pieces, protections = append(pieces, grown), append(protections, sdk.ReadWrite)
			r.Size += size
		case protectWritable, protectReadOnly:
			*log = append(*log, fmt.Sprint("protect all with ", p))
			t.Protect(r.Slice(0, map[bool]int64{true: 1, false: r.Size}[alike]), p)
			protections = slices.Repeat([]sdk.Protection{p}, len(pieces))
		}
		for i, piece := range pieces {
			check.During(fmt.Sprint("in piece ", i), func() {
				if protections[i] == sdk.ReadWrite {
					t.Set(s, piece.Slice(0, 4), byte(len(*log)))
					copy(piece.Mirror, sample.Repeat(4, byte(len(*log))))
				} else if !t.Info.Accelerator && !t.IsIsolated() && !footprint.IsReadOnly(uintptr(t.AddressOf(piece.Region))) {
					check.That(t.Refusal(s, t.Fill(s, piece.Region, 0, 1)) != nil, "a fill of read-only memory succeeded")
					_ = t.SyncStream(t.Ctx, s) // A call that was refused at once may also have marked its stream.
				}
				t.Expect(s, "the memory", piece.Region, piece.Mirror)
			})
		}
	}
}

// Memory checks the lifetimes of memory's handles, and the protection of placed pieces.
var Memory = []harness.Case{
	harness.Rule("backend.program.handles", harness.Core,
		"In random programs that share, open, borrow and free memory, each handle has the bytes that a model says.", func(t *harness.Trial) {
			s := t.Stream()
			for number := range t.Rounds(3, 40) {
				t.Apart("wrong memory", func(t *harness.Trial) {
					p := &memoryProgram{Trial: t, stream: s}
					explain(t, number, &p.log, func() {
						for range 60 {
							p.step()
						}
						for len(p.views) > 0 {
							p.free(len(p.views) - 1) // A borrower comes after its lender.
						}
						for len(p.filed) > 0 {
							p.closeFile(0)
						}
					})
				})
			}
		}),
	harness.Rule("backend.placement.programs", sdk.CapDurableMemory,
		"In short and random programs that place, grow and protect, exactly those pieces can be written that a model says.",
		func(t *harness.Trial) {
			s := t.Stream()
			t.OpenWindow(small)
			short := shortPlacements()
			for number := range t.Rounds(2, len(short)) {
				t.Apart("wrong protection", func(t *harness.Trial) {
					var log []string
					explain(t, number, &log, func() { placementProgram(t, s, short[number], true, &log) })
				})
			}
			for number := range t.Rounds(2, 12) {
				t.Apart("wrong protection", func(t *harness.Trial) {
					var log []string
					explain(t, len(short)+number, &log, func() { placementProgram(t, s, randomPlacement(t), false, &log) })
				})
			}
		}).With(feature.PlacedMemory),
}

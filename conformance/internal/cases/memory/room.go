package memory

import (
	"cmp"
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// tries is how often a check of free memory is made before it fails. Other programs may use the device meanwhile, so one
// good try is enough.
const tries = 5

// A taker is one way to take the device's memory.
type taker struct {
	name string
	// prepare returns the call that takes size bytes until the trial ends. If that call fails, it may be made again.
	prepare func(t *harness.Trial, size int64) (take func() error)
}

// allocating returns the taker that allocates with opts.
func allocating(name string, opts sdk.AllocOptions) taker {
	return taker{name, func(t *harness.Trial, size int64) func() error {
		return func() error {
			if opts.DType.Bits != 0 {
				opts.Shape = []int64{size / opts.DType.Size()}
			}
			m, err := t.Alloc(size, opts)
			if err == nil {
				t.Keep(m, size)
			}
			return err
		}
	}}
}

// takers returns those that the device has.
func takers(t *harness.Trial) []taker {
	all := []taker{allocating("plain", sdk.AllocOptions{}), allocating("typed", sdk.AllocOptions{DType: dlpack.Float32})}
	if t.Has(sdk.CapSharedMemory) {
		all = append(all, allocating("shareable", sdk.AllocOptions{Shareable: true}))
	}
	if t.Offers(&sdk.OpGrow.Operation) {
		all = append(all, taker{"growing", func(t *harness.Trial, size int64) func() error {
			r := t.Reserve(size)
			return func() error { return check.ErrOf(harness.Ask(t, sdk.OpGrow, struct{}{}, 0, r)) }
		}})
	}
	return all
}

// neighbourName is the name of the taker that uses a second device.
const neighbourName = "another device's"

// neighbours returns a taker that allocates on a second device, if that lowers this device's free memory too.
func neighbours(t *harness.Trial) (all []taker) {
	if t.Info.Accelerator || t.Ordinal != 0 || len(t.Subject.Devices) < 2 {
		return nil
	}
	neighbour := taker{neighbourName, func(t *harness.Trial, size int64) func() error {
		return allocating("", sdk.AllocOptions{}).prepare(t.On(1), size)
	}}
	t.Apart("allocating on another device", func(t *harness.Trial) {
		before := freeMemory(t)
		if neighbour.prepare(t, harness.MemorySlack)() == nil && before-freeMemory(t) > harness.MemorySlack/2 {
			all = append(all, neighbour)
		}
	})
	return all
}

// leaveRoom takes all of the device's free memory but about room bytes. It reports false if it could not, or if that would
// use up this machine's own memory.
func leaveRoom(t *harness.Trial, room, largest int64) bool {
	left := freeMemory(t) - room
	for block := min(left/8+1<<20, largest) &^ 0xFFFFF; left >= 1<<20; left -= block {
		block = min(block, left&^0xFFFFF)
		if !t.MachineHasRoom(block) || allocating("", sdk.AllocOptions{}).prepare(t, block)() != nil {
			return false
		}
	}
	return true
}

// tryRefusal fills three quarters of 16 free units with blocks of holder's kind, so that asker is refused eight units. It then
// frees the blocks, none of which is as large as the request, and asks again. It returns what was wrong, or "".
func tryRefusal(t *harness.Trial, holder, asker taker, unit int64, askForLess bool) (wrong string) {
	ask, refused := asker.prepare(t, 8*unit), false
	t.Apart("with the device nearly full", func(t *harness.Trial) {
		for range 12 {
			if err := holder.prepare(t, unit)(); err != nil {
				check.Refused("a block", err, sdk.ErrOutOfMemory)
				wrong = fmt.Sprintf("%d bytes were refused with %d free", unit, freeMemory(t))
				return
			}
		}
		isStrict := !t.Info.Accelerator && t.TryAlloc(8*unit) != nil // A device may promise more than it has.
		before, err := freeMemory(t), ask()
		refused = err != nil
		if !refused {
			if isStrict {
				wrong = fmt.Sprintf("%d bytes were given out, where as much plain memory is refused", 8*unit)
			}
			return
		}
		// A backend may forget a refusal whenever it frees something. So beside a neighbour, this device takes nothing more.
		takesMore := holder.name != neighbourName
		if takesMore && t.Offers(&sdk.OpGrow.Operation) {
			check.During("reserving more addresses than there is room for", func() { t.Reserve(8 * unit) })
		}
		check.Refused("a request with no room", err, sdk.ErrOutOfMemory)
		if !t.Info.Accelerator && ask() == nil { // On a GPU another program may have made room.
			wrong = fmt.Sprintf("%d bytes were refused, and given out when asked for again, with %d free", 8*unit, before)
		} else if taken := before - freeMemory(t); taken > 2*unit {
			wrong = fmt.Sprintf("a request that failed has taken %d bytes", taken)
		} else if takesMore && askForLess && asker.prepare(t, unit)() != nil {
			wrong = fmt.Sprintf("after a larger request failed, %d bytes were refused with %d free", unit, freeMemory(t))
		}
	})
	if refused && wrong == "" && ask() != nil {
		wrong = fmt.Sprintf("%d bytes are still refused after smaller blocks were freed, with %d free", 8*unit, freeMemory(t))
	}
	return wrong
}

// checkRoomReturns finds a backend that remembers a refusal for too long, or that keeps freed blocks for their own kind.
func checkRoomReturns(t *harness.Trial) {
	declared, _ := t.Info.Properties.Int(sdk.PropMaxAllocation)
	largest := cmp.Or(declared, freeMemory(t))
	room := min(freeMemory(t), largest, 32*harness.MemorySlack)
	if room < 4*harness.MemorySlack || !leaveRoom(t, room, largest) {
		return
	}
	for i, holder := range append(takers(t), neighbours(t)...) {
		for j, asker := range takers(t) {
			var wrong string
			what := fmt.Sprintf("asking for %s memory while %s memory takes the room", asker.name, holder.name)
			for range tries {
				wrong = ""
				if unit := (min(freeMemory(t), room)/16 + 1<<20) &^ 0x1FFFFF; unit >= 4<<20 && t.MachineHasRoom(room) {
					t.Apart(what, func(t *harness.Trial) { wrong = tryRefusal(t, holder, asker, unit, (i+j)%2 == 1) })
				}
				if wrong == "" {
					break
				}
			}
			check.That(wrong == "", "%s: %s", what, wrong)
		}
	}
}

// expectAccounted checks that free memory is as it was after use has run as a trial of its own. Unless takes is zero, it also
// checks that free memory had fallen by about that much when use returned. A difference below slack is none.
func expectAccounted(t *harness.Trial, what string, takes, slack int64, use func(t *harness.Trial)) {
	var before, during, after int64
	for range tries {
		before = freeMemory(t)
		t.Apart(what, func(t *harness.Trial) {
			use(t)
			during = freeMemory(t)
		})
		after = freeMemory(t)
		if fell := before - during; max(after-before, before-after) < slack && (takes == 0 || max(fell-takes, takes-fell) < slack) {
			return
		}
	}
	check.Failf("%d bytes were free at first, %d with %s, and %d afterwards", before, during, what, after)
}

// checkAccounting checks free memory around each kind of handle that Free takes.
func checkAccounting(t *harness.Trial) {
	s, size := t.Stream(), min(harness.MemorySlack, freeMemory(t)/16)&^0x1FFFFF
	if size == 0 {
		return
	}
	// This memory also keeps free memory below the total, so that a backend which gives back too much cannot cap its answer.
	owner := t.MemoryOf(size, sdk.AllocOptions{Shareable: t.Has(sdk.CapSharedMemory)})
	what := func(kind string) string { return fmt.Sprintf("%d bytes of %s memory", size, kind) }
	if t.Has(sdk.CapSharedMemory) {
		expectAccounted(t, what("shared"), size, size/2, func(t *harness.Trial) {
			r := t.MemoryOf(size, sdk.AllocOptions{Shareable: true})
			t.Set(s, r, 1)
			t.Sync(s)
			t.Share(r)
			t.Share(r)
		})
	}
	if t.Has(sdk.CapDurableMemory) {
		expectAccounted(t, what("opened"), 0, size/2, func(t *harness.Trial) { t.Opened(t.Share(owner), size) })
	}
	if t.Has(sdk.CapDLPack | sdk.CapStableAddresses) {
		expectAccounted(t, what("borrowed"), 0, size/2, func(t *harness.Trial) { t.Borrowed(t.Loan(owner), size) })
	}
	if t.Has(sdk.CapPinnedMemory) {
		expectAccounted(t, what("pinned"), 0, size/2, func(t *harness.Trial) { t.Pinned(size) })
	}
	if t.Offers(&sdk.OpGrow.Operation) {
		for _, opts := range t.RangeOptions() {
			expectAccounted(t, what("reserved"), 0, size/2, func(t *harness.Trial) { t.MemoryOf(size, opts) })
			expectAccounted(t, fmt.Sprintf("%s with %+v", what("grown"), opts), size, size/2, func(t *harness.Trial) {
				r := t.MemoryOf(4*size, opts).Slice(0, size)
				t.Grow(r, size)
				t.Set(s, r, 1)
				t.Sync(s)
			})
		}
	}
	if t.Offers(&sdk.OpPlace.Operation) {
		expectAccounted(t, what("placed"), size, size/2, func(t *harness.Trial) {
			piece, file := t.Piece(size)
			r := t.Reserve(4*file.Size).Slice(0, size)
			t.Place(r, 0, piece, sdk.ReadWrite)
			t.Set(s, r, 1)
			t.Sync(s)
		})
	}
	if t.IsRealAccelerator() || !t.Has(sdk.CapStableAddresses) {
		return // A GPU's driver takes memory for an open device, and memory that can move may not be counted until it is used.
	}
	// A backend may keep its counts in variables that all its devices or instances share, and clear them at an open or a close.
	// Each try has memory of its own, since the first would clear the count of any older memory for good.
	across := func(event string, disturb func(t *harness.Trial)) {
		expectAccounted(t, what("plain")+" across "+event, size, size/2, func(t *harness.Trial) {
			t.Set(s, t.Memory(size), 1)
			t.Sync(s)
			t.Apart(event, disturb)
		})
	}
	for _, other := range t.AllDevices()[1:] {
		across("the reopening of "+other.Name(), func(t *harness.Trial) { t.Subject.Reopen(t.Ctx, other.Tracked, func() {}) })
	}
	across("the life of a second instance", func(t *harness.Trial) {
		if other := t.Elsewhere(); other != nil {
			other.Memory(2 * size)
		}
	})
}

// overwrite writes r in each way that the device has.
func overwrite(t *harness.Trial, s sdk.Stream, r sdk.Region) {
	for _, w := range t.Writers(s, r) {
		check.OK(w.Queue(s))
	}
	t.Sync(s)
}

// readAll has r read by work of each kind that takes any memory as its input, and by a peer.
func readAll(t *harness.Trial, s sdk.Stream, r sdk.Region) {
	dst := t.Zeroed(s)
	t.ExpectFillWorks(s, "the input", r, 0)
	check.OK(t.Copy(s, dst, r))
	if t.Offers(&sdk.OpCopyStrided.Operation) {
		check.OK(t.CopyStrided(s, dst, r, harness.Dense(small)))
	}
	if t.Has(sdk.CapKernels) {
		check.OK(t.Launch(s, probes.Axpy(t.Probe("bp_axpy"), dst, r, 1)))
	}
	if t.Has(sdk.CapCapture) {
		t.RunAsGraph(s, func() { check.OK(t.Copy(s, dst, r)) })
	}
	t.Sync(s)
	if t.CanCopyWithPeer() {
		peer := t.Peer()
		theirs := peer.Stream()
		check.OK(peer.CopyPeer(theirs, peer.Zeroed(theirs), t.Ordinal, r))
		peer.Sync(theirs)
	}
}

// checkUsedMemoryReturns finds a backend that holds on to the last operand of some kind of work. That is one allocation
// however long the program runs, so the checks for leaks do not see it.
func checkUsedMemoryReturns(t *harness.Trial) {
	s, size := t.Stream(), min(2*harness.MemorySlack, freeMemory(t)/16)&^0x1FFFFF
	if size == 0 {
		return
	}
	t.PrepareStrided()
	for _, use := range []func(*harness.Trial, sdk.Stream, sdk.Region){overwrite, readAll} {
		try := func(size int64) (free int64) {
			t.Apart("using memory", func(t *harness.Trial) { use(t, s, t.Memory(size).Slice(0, small)) })
			return freeMemory(t)
		}
		kept := size
		for i := 0; i < tries && kept >= size/2; i++ {
			before := try(small) // This takes the place of the operand that an earlier try left.
			kept = before - try(size)
		}
		check.That(kept < size/2, "after work had used %d bytes and they were freed, %d bytes fewer are free", size, kept)
	}
}

package devices

import (
	"fmt"
	"maps"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// gather has one stream of each device copy from all the other devices in turn, twice over. A backend that remembers
// only its latest peer gets the wrong bytes.
func gather(devices []*harness.Trial) {
	devices[0].Apart("copying from each peer", func(t *harness.Trial) {
		var sources []sdk.Region
		for i, d := range devices {
			d = t.On(d.Ordinal)
			sources = append(sources, d.MemoryWith(d.Stream(), sample.Noise(small, byte(i))))
		}
		for _, to := range devices {
			to = t.On(to.Ordinal)
			s, dst := to.Stream(), to.Memory(small)
			for i, from := range slices.Concat(devices, devices) {
				i %= len(devices)
				if from.Ordinal != to.Ordinal {
					check.OK(to.CopyPeer(s, dst, from.Ordinal, sources[i]))
					to.Expect(s, fmt.Sprintf("a copy from %s to %s", from.Name(), to.Name()), dst, sample.Noise(small, byte(i)))
				}
			}
		}
	})
}

// checkPair has t's device wait for an event of source and copy from source, while the work before the event is held.
// The seed gives each pair its own bytes, so that a copy from the wrong device shows.
func checkPair(t *harness.Trial, source *harness.Trial, seed byte) {
	s, producer, e := t.Stream(), source.Stream(), source.Event()
	dst, src := t.Zeroed(s), source.MemoryWith(producer, sample.Noise(small, seed))
	check.OK(t.WaitPeerEvent(s, source.Ordinal, e))
	check.During("after a wait for an event that was never recorded", func() { t.Sync(s) })
	want, second := make([]byte, small), t.Stream()
	for round := range byte(2) {
		open := source.Gate(producer)
		source.Set(producer, src.Slice(8, 50), seed+round)
		check.OK(source.RecordEvent(e, producer))
		check.OK(t.WaitPeerEvent(s, source.Ordinal, e))
		check.OK(t.WaitPeerEvent(second, source.Ordinal, e))
		check.OK(t.CopyPeer(s, dst.Slice(40, 100), source.Ordinal, src.Slice(7, 100)))
		// The wait keeps its record, and does not take in later work.
		openLater := source.Gate(producer)
		check.OK(source.RecordEvent(e, map[byte]sdk.Stream{0: producer, 1: source.Stream()}[round]))
		t.ExpectUnfinished(second, t.Event(), "its only work is a wait for another device's event behind a gate")
		check.That(!check.Get(t.QueryStream(s)), "a stream finished although it waits for another device's event behind a gate")
		open()
		copy(want[40:], sample.Spliced(sample.Noise(small, seed), 8, sample.Repeat(50, seed+round))[7:107])
		t.Expect(s, "the destination", dst, want)
		t.Sync(second)
		openLater()
	}
}

// checkPairs checks each pair of the devices, in both directions.
func checkPairs(devices []*harness.Trial) {
	for i, to := range devices {
		for j, from := range devices {
			if i != j {
				to.Apart(fmt.Sprintf("from %s to %s", from.Name(), to.Name()),
					func(to *harness.Trial) { checkPair(to, to.On(from.Ordinal), byte(16*i+2*j+1)) })
			}
		}
	}
}

// Peers checks copies and waits between the devices of one backend.
var Peers = []harness.Case{
	harness.Rule("backend.peer.every-pair", sdk.CapPeer,
		"Waits and copies work between every two devices, in both directions.", func(t *harness.Trial) {
			gather([]*harness.Trial{t, t.Peer()}) // The others may not have been opened yet.
			checkPairs(t.Peers())
			gather(t.Peers())
		}),
	harness.Rule("backend.peer.waits", sdk.CapPeer,
		"A stream that waits for two records goes on only when both are complete, on whichever devices and streams they are.", checkPeerWaits),
	harness.Rule("backend.peer.runs", sdk.CapPeer,
		"Peer copies in a row each have their own source, also where one starts at the end of another.", checkPeerRuns),
	harness.Rule("backend.peer.sizes", sdk.CapPeer,
		"A peer copy of any size and alignment changes exactly its destination.", func(t *harness.Trial) {
			t.OpenWindow(harness.ArenaSize)
			s, other := t.Stream(), t.Peer()
			t.SweepCopies(s, other.Arena(other.Stream(), harness.ArenaSize, 1),
				func(dst, src sdk.Region) error { return t.CopyPeer(s, dst, other.Ordinal, src) })
		}),
	harness.Rule("backend.peer.kinds", sdk.CapPeer,
		"A peer copy reads and writes memory of every kind, and finds a handle on the device that it was told.", func(t *harness.Trial) {
			s, kinds := t.Stream(), t.MemoryKinds()
			for _, name := range slices.Sorted(maps.Keys(kinds)) {
				t.Apart("with "+name+" memory", func(t *harness.Trial) {
					other := t.Peer()
					t.Allocate, other.Allocate = kinds[name], kinds[name]
					theirs := other.Stream()
					dst, src := t.Arena(s, small, 1), other.Arena(theirs, small, 2)
					for range 2 {
						check.OK(t.CopyPeer(s, dst.Region, other.Ordinal, src.Region))
						t.Expect(s, "the destination", dst.Region, src.Mirror)
						other.Store(theirs, src.Region, t.Scramble(src.Mirror))
					}
				})
			}
		}),
	harness.Rule("backend.peer.other-work", sdk.CapPeer,
		"A peer copy waits for none of the source device's streams.", func(t *harness.Trial) {
			s, other := t.Stream(), t.Peer()
			theirs := other.Stream()
			src, dst := other.MemoryWith(theirs, sample.Noise(small, 1)), t.Zeroed(s)
			other.Gate(theirs)
			t.Promptly("a peer copy", func() {
				check.OK(t.CopyPeer(s, dst, other.Ordinal, src))
				t.Expect(s, "the destination", dst, sample.Noise(small, 1))
			})
		}),
	// A backend sets up access between peers when a device is opened or first used. The case closes and opens the devices
	// in different orders, so that access which was not set up again shows.
	harness.Rule("backend.peer.reopened", sdk.CapPeer,
		"Peers work while another device is closed, and with it once it is opened, whichever was opened first.", func(t *harness.Trial) {
			devices := t.Peers()
			devices = devices[:min(len(devices), 3)]
			gather(devices)
			for i, closed := range devices {
				rest := slices.Delete(slices.Clone(devices), i, i+1)
				t.Subject.Reopen(t.Ctx, closed.Tracked, func() {
					check.During("while "+closed.Name()+" is closed", func() {
						gather(rest)
						t.Subject.Reopen(t.Ctx, rest[0].Tracked, func() {})
						gather(rest)
					})
				})
				check.During("after "+closed.Name()+" was reopened", func() { gather(devices) })
			}
			checkPairs(devices[:2])
			checkWaitsAcrossReopening(t)
		}),
	harness.Rule("backend.peer.repeated", sdk.CapPeer,
		"A peer copy is done again when it is repeated, whatever has overwritten its source or its destination meanwhile.", checkPeerRepeats),
	harness.Rule("backend.peer.lockstep", sdk.CapPeer,
		"Devices that have made the same calls, and so may have the same numbers for everything, are not taken for each other.", checkLockstep),
}

package conformance

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/sdk"
)

// gather has one stream of each device copy from all the others in turn.
func gather(devices []*trial) {
	devices[0].apart("copying from each peer", func(t *trial) {
		var sources []sdk.Region
		for i, d := range devices {
			d = t.on(d.ordinal)
			sources = append(sources, d.holding(d.stream(), noise(small, byte(i))))
		}
		for _, to := range devices {
			to = t.on(to.ordinal)
			s, dst := to.stream(), to.alloc(small)
			for i, from := range slices.Concat(devices, devices) {
				if i %= len(devices); from.ordinal != to.ordinal {
					ok(to.CopyPeer(s, dst, from.ordinal, sources[i]))
					to.holds(s, fmt.Sprintf("a copy from %s to %s", from.name(), to.name()), dst, noise(small, byte(i)))
				}
			}
		}
	})
}

// checkPair has t wait for source and copy from it. Both hold other bytes than any other pair's.
func (t *trial) checkPair(source *trial, seed byte) {
	s, producer, e := t.stream(), source.stream(), source.event()
	dst, src := t.zeroed(s), source.holding(producer, noise(small, seed))
	ok(t.WaitPeerEvent(s, source.ordinal, e))
	during("after a wait for an event that was never recorded", func() { t.sync(s) })
	want, second := make([]byte, small), t.stream()
	for round := range byte(2) {
		open := source.hold(producer)
		source.set(producer, src.Slice(8, 50), seed+round)
		ok(source.RecordEvent(e, producer))
		ok(t.WaitPeerEvent(s, source.ordinal, e))
		ok(t.WaitPeerEvent(second, source.ordinal, e))
		ok(t.CopyPeer(s, dst.Slice(40, 100), source.ordinal, src.Slice(7, 100)))
		// The wait keeps its record, and does not take in later work.
		openLater := source.hold(producer)
		ok(source.RecordEvent(e, map[byte]sdk.Stream{0: producer, 1: source.stream()}[round]))
		t.unfinished(second, t.event(), "its only work is a wait for another device's event behind a gate")
		expect(!get(t.QueryStream(s)), "a stream finished although it waits for another device's event behind a gate")
		open()
		copy(want[40:], spliced(noise(small, seed), 8, repeat(50, seed+round))[7:107])
		t.holds(s, "the destination", dst, want)
		t.sync(second)
		openLater()
	}
}

// checkPairs checks each pair of the devices, in both directions.
func checkPairs(devices []*trial) {
	for i, to := range devices {
		for j, from := range devices {
			if i != j {
				to.apart(fmt.Sprintf("from %s to %s", from.name(), to.name()), func(to *trial) { to.checkPair(to.on(from.ordinal), byte(16*i+2*j+1)) })
			}
		}
	}
}

var peerCases = []Case{
	rule("backend.peer.every-pair", sdk.CapPeer, "Waits and copies work between every two devices, in both directions.", func(t *trial) {
		gather([]*trial{t, t.peer()}) // The others may not have been opened yet.
		checkPairs(t.peers())
		gather(t.peers())
	}),
	rule("backend.peer.sizes", sdk.CapPeer, "A peer copy of any size and alignment changes exactly its destination.", func(t *trial) {
		t.openWindow(arenaSize)
		s, other := t.stream(), t.peer()
		t.sweepCopies(s, other.arena(other.stream(), arenaSize, 1), func(dst, src sdk.Region) error { return t.CopyPeer(s, dst, other.ordinal, src) })
	}),
	rule("backend.peer.other-work", sdk.CapPeer, "A peer copy waits for none of the source device's streams.", func(t *trial) {
		s, other := t.stream(), t.peer()
		theirs := other.stream()
		src, dst := other.holding(theirs, noise(small, 1)), t.zeroed(s)
		other.hold(theirs)
		t.promptly("a peer copy", func() {
			ok(t.CopyPeer(s, dst, other.ordinal, src))
			t.holds(s, "the destination", dst, noise(small, 1))
		})
	}),
	rule("backend.peer.reopened", sdk.CapPeer, "Peers work while another device is closed, and with it once it is opened, whichever was opened first.", func(t *trial) {
		devices := t.peers()
		devices = devices[:min(len(devices), 3)]
		gather(devices)
		for i, closed := range devices {
			rest := slices.Delete(slices.Clone(devices), i, i+1)
			t.subject.reopen(t.ctx, closed.probe, func() {
				during("while "+closed.name()+" is closed", func() {
					gather(rest)
					t.subject.reopen(t.ctx, rest[0].probe, func() {})
					gather(rest)
				})
			})
			during("after "+closed.name()+" was reopened", func() { gather(devices) })
		}
		checkPairs(devices[:2])
	}),
}

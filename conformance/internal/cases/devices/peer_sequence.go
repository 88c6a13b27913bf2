package devices

import (
	"context"
	"errors"
	"fmt"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// producer is a stream of some device, on which a case records events.
type producer struct {
	*harness.Trial
	name   string
	stream sdk.Stream
}

// checkPeerWaits has a stream wait for two records, of which one is behind a gate. A backend may leave out a wait that it takes
// the other to cover, by a count of records that it keeps for a whole peer, or for all peers together.
func checkPeerWaits(t *harness.Trial) {
	peers := t.Peers()
	var producers []producer
	for i, d := range append([]*harness.Trial{peers[1]}, peers[:min(len(peers), 3)]...) {
		producers = append(producers, producer{d, fmt.Sprintf("stream %d, of %s", i, d.Name()), d.Stream()})
	}
	consumer, n := t.Stream(), len(producers)
	for _, i := range t.Rand.Perm(8 * n * n)[:t.Length(8, 8*n*n)] {
		held, free := producers[i/8%n], producers[i/8/n]
		isHeldOlder, isHeldAwaitedFirst, isFreeComplete := i&1 != 0, i&2 != 0, i&4 != 0
		if held == free && isHeldOlder {
			continue
		}
		t.Apart(fmt.Sprintf("with a held record on %s (older: %t, awaited first: %t), and a free one on %s (complete: %t)",
			held.name, isHeldOlder, isHeldAwaitedFirst, free.name, isFreeComplete), func(t *harness.Trial) {
			inOrder := func(isHeldFirst bool, ofHeld, ofFree func()) {
				if isHeldFirst {
					ofHeld()
					ofFree()
				} else {
					ofFree()
					ofHeld()
				}
			}
			wait := func(p producer, e sdk.Event) {
				if p.Ordinal == t.Ordinal {
					check.OK(t.WaitEvent(consumer, e))
				} else {
					check.OK(t.WaitPeerEvent(consumer, p.Ordinal, e))
				}
			}
			holder := t.On(held.Ordinal)
			heldEvent, freeEvent := holder.Event(), t.On(free.Ordinal).Event()
			var open func()
			inOrder(isHeldOlder, func() {
				open = holder.Gate(held.stream)
				check.OK(held.RecordEvent(heldEvent, held.stream))
			}, func() { check.OK(free.RecordEvent(freeEvent, free.stream)) })
			if isFreeComplete {
				check.OK(free.SyncEvent(t.Ctx, freeEvent))
			}
			inOrder(isHeldAwaitedFirst, func() { wait(held, heldEvent) }, func() { wait(free, freeEvent) })
			check.OK(free.SyncEvent(t.Ctx, freeEvent))
			ctx, cancel := context.WithTimeout(t.Ctx, check.Patience/10)
			defer cancel()
			check.Refused("a wait for the stream", t.SyncStream(ctx, consumer), context.DeadlineExceeded)
			open()
			t.Sync(consumer)
			held.Sync(held.stream)
		})
	}
}

// peerSource is memory of some device that a case copies from.
type peerSource struct {
	harness.Arena
	ordinal int
}

// checkPeerRuns has each device queue runs of copies on two held streams. In a run each copy continues the one before, at the
// same offset on both sides, but may have another allocation or device as its source. The last copy is long, since a device
// that cannot reach a peer directly moves it in pieces through a buffer, which the two streams must not share.
func checkPeerRuns(t *harness.Trial) {
	const copies, long = 40, 1<<20 + 4099
	const size = copies*small + long
	devices := t.Peers()
	devices = devices[:min(len(devices), 3)]
	var sources []peerSource
	for _, d := range devices {
		s := d.Stream()
		for range 2 {
			sources = append(sources, peerSource{d.Arena(s, size, byte(len(sources)+1)), d.Ordinal})
		}
	}
	for _, d := range devices {
		d.Apart("copying to "+d.Name(), func(d *harness.Trial) {
			streams := d.Streams(2)
			targets := sample.List(2, func(i int) harness.Arena { return d.Arena(streams[i], size, 99) })
			queue := func(i int, from peerSource, at, length int64) {
				dst, src := targets[i].Part(at, length), from.Part(at, length)
				if from.ordinal == d.Ordinal {
					check.OK(d.Copy(streams[i], dst.Region, src.Region))
				} else {
					check.OK(d.CopyPeer(streams[i], dst.Region, from.ordinal, src.Region))
				}
				copy(dst.Mirror, src.Mirror)
			}
			var distant []peerSource
			for _, from := range sources {
				if from.ordinal != d.Ordinal {
					distant = append(distant, from)
					queue(0, from, 0, 1) // The first copy from a peer may set up access, which waits for the device.
				}
			}
			d.Sync(streams[0])
			gates := sample.List(2, func(i int) func() { return d.Gate(streams[i]) })
			for i := range streams {
				at := int64(1)
				for range d.QueueDepth(copies) - 2 {
					length := harness.Pick[int64](d, 7, 64, 64, small)
					queue(i, harness.Pick(d, sources...), at, length)
					at += length
				}
				queue(i, distant[i*(len(distant)-1)], at, long)
			}
			for _, open := range gates {
				open()
			}
			for i, target := range targets {
				d.Expect(streams[i], "the destination", target.Region, target.Mirror)
			}
		})
	}
}

// checkWaitsAcrossReopening has one stream wait for the first record of a peer, which is then closed and opened again. The wait
// that is queued must outlast the closing, and the next one must not be taken for it.
func checkWaitsAcrossReopening(t *harness.Trial) {
	s := t.Stream()
	waitForPeer := func(t *harness.Trial) {
		peer := t.Peer()
		theirs := peer.Stream()
		peer.Gate(theirs)
		check.OK(t.WaitPeerEvent(s, peer.Ordinal, peer.Recorded(theirs)))
		t.ExpectBlocked(s, "it waits for a peer that is held")
	}
	for range t.CostlyRounds(2, 3) {
		t.Apart("after the peer was opened", waitForPeer)
		t.Sync(s)
		open := func() {}
		if !t.Info.Accelerator { // Closing a GPU may wait for its peers' work.
			open = t.Gate(s)
			t.Apart("before the peer is closed", waitForPeer)
		}
		t.Subject.Reopen(t.Ctx, t.Peer().Tracked, func() {})
		open()
		t.Sync(s)
	}
}

// checkLockstep opens the devices afresh and makes the same calls on each, so that their handles and their counts agree. The
// first device then waits for each, and copies from each, right after it has done so with another.
func checkLockstep(t *harness.Trial) {
	devices := t.Peers()[:min(len(t.Peers()), 3)]
	for _, d := range devices {
		t.Subject.Reopen(t.Ctx, d.Tracked, func() {})
	}
	count := len(devices)
	producers := sample.List(count, func(i int) sdk.Stream { return devices[i].Stream() })
	events := sample.List(count, func(i int) sdk.Event { return devices[i].Event() })
	sources := sample.List(count, func(i int) sdk.Region { return devices[i].MemoryWith(producers[i], sample.Noise(small, byte(i))) })
	s, copied := t.Stream(), t.Memory(small)
	follow := func(i int) {
		if i == 0 {
			check.OK(errors.Join(t.WaitEvent(s, events[i]), t.Copy(s, copied, sources[i])))
		} else {
			check.OK(errors.Join(t.WaitPeerEvent(s, devices[i].Ordinal, events[i]), t.CopyPeer(s, copied, devices[i].Ordinal, sources[i])))
		}
	}
	for pair := range count * count {
		first, last := pair/count, pair%count
		if first == last {
			continue
		}
		opens := sample.List(count, func(i int) func() {
			open := devices[i].Gate(producers[i])
			check.OK(devices[i].RecordEvent(events[i], producers[i]))
			return open
		})
		follow(first)
		follow(last)
		opens[first]()
		t.ExpectBlocked(s, fmt.Sprintf("it waits for %s, which is held, after %s", devices[last].Name(), devices[first].Name()))
		for _, open := range opens {
			open()
		}
		t.Expect(s, "the copy from "+devices[last].Name(), copied, sample.Noise(small, byte(last)))
	}
}

// checkPeerRepeats repeats a peer copy after each way of overwriting its source, and then its destination. A backend may
// skip a copy whose two sides it believes to be unchanged.
func checkPeerRepeats(t *harness.Trial) {
	other := t.Peer()
	s, theirs := t.Stream(), other.Stream()
	ours, peers := t.Zeroed(s), other.Zeroed(theirs)
	for _, w := range t.Writers(s, ours) {
		t.Set(s, ours, 1)
		t.Sync(s)
		check.OK(other.CopyPeer(theirs, peers, t.Ordinal, ours))
		other.Sync(theirs)
		check.OK(w.Queue(s))
		t.Sync(s)
		check.OK(other.CopyPeer(theirs, peers, t.Ordinal, ours))
		other.Sync(theirs)
		other.Expect(theirs, "a copy whose source was overwritten by "+w.Name, peers, t.Contents(s, ours))

		other.Store(theirs, peers, sample.Noise(small, 3))
		check.OK(t.CopyPeer(s, ours, other.Ordinal, peers))
		check.OK(w.Queue(s))
		check.OK(t.CopyPeer(s, ours, other.Ordinal, peers))
		t.Expect(s, "a copy whose destination was overwritten by "+w.Name, ours, sample.Noise(small, 3))
	}
}

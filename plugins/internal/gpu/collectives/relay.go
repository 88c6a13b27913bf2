package collectives

import (
	"cmp"
	"slices"

	"github.com/backplane/backplane/plugins/internal/agreement"
	"github.com/backplane/backplane/sdk"
)

// A rank may pass on what it has received, to ranks that never hear from the one that failed. That takes a receive, or
// a second group. The host sees the withdrawn note too late, since the stream goes straight on. So each group has a
// note of its own, its health. A small kernel withdraws the health after an operation that got a wrong note, and
// withdraws the notes of each later operation that comes after such a group's work.

// notesAt is some notes that lie side by side.
type notesAt struct {
	address uintptr
	count   int
	// wanted is the address of what the notes are if all is well. It is zero for outgoing notes.
	wanted uintptr
}

// relay queues withdrawing all of dst if any of src is not as wanted: withdrawn, garbled, or for another call.
func (d *Device) relay(s sdk.Stream, dst, src notesAt) error {
	if dst.count == 0 || src.count == 0 {
		return nil
	}
	pointer := func(address uintptr) sdk.Arg {
		return sdk.Arg{Region: sdk.Region{Memory: sdk.Memory(address), Size: 4}}
	}
	return d.gpu.LaunchRelay(s, int64(src.count), []sdk.Arg{
		pointer(dst.address + agreement.StandingOffset), {Bits: uint64(dst.count)},
		pointer(src.address), pointer(src.wanted), {Bits: uint64(src.count)}, {Bits: uint64(agreement.NoteSize / 4)},
	})
}

// healthAt returns the group's health. Its strip has that note, and then a copy that is never withdrawn.
func (g *group) healthAt() notesAt {
	return notesAt{address: g.health.device, count: min(len(g.health.notes), 1), wanted: g.health.at(1)}
}

// heed queues withdrawing outgoing, which are notes of g, if any of the groups whose work comes before has failed.
func (g *group) heed(s sdk.Stream, outgoing notesAt, earlier []*group) (err error) {
	for _, other := range earlier {
		if other.device == g.device && (other != g || g.receives.Load()) {
			err = cmp.Or(err, g.device.relay(s, outgoing, other.healthAt()))
		}
	}
	return err
}

// record queues withdrawing the group's health if any of incoming is not as wanted. A device's only group can do
// without, as long as all its ranks hear from each other in every operation.
func (g *group) record(s sdk.Stream, incoming notesAt) error {
	if g.receives.Load() || g.device.liveGroups.Load() > 1 {
		return g.device.relay(s, g.healthAt(), incoming)
	}
	return nil
}

// groupsBefore returns the groups that have work before the next on s, which may have failed without the program knowing.
func (d *Device) groupsBefore(s sdk.Stream) (groups []*group) {
	for _, w := range d.backend.Outcomes.Before(d.key(s)) {
		if !w.succeeded.Load() && !slices.Contains(groups, w.group) {
			groups = append(groups, w.group)
		}
	}
	return groups
}

// relayAround calls replay, which queues a graph with those batches, between heed and record for all their notes.
func (d *Device) relayAround(s sdk.Stream, batches []*batch, replay func() error) (err error) {
	earlier := d.groupsBefore(s)
	each := func(do func(g *group, sheet *sheet) error) {
		for _, b := range batches {
			for _, sheet := range b.sheets {
				err = cmp.Or(err, do(b.group, sheet))
			}
		}
	}
	each(func(g *group, sheet *sheet) error { return g.heed(s, sheet.sentSince(0), earlier) })
	if err != nil {
		return err
	}
	if err = replay(); err == nil {
		each(func(g *group, sheet *sheet) error { return g.record(s, sheet.expectedSince(0)) })
	}
	return err
}

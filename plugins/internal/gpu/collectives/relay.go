package collectives

import (
	"cmp"
	"slices"

	"github.com/backplane/backplane/plugins/internal/agreement"
	"github.com/backplane/backplane/sdk"
)

// This file passes a failure on from rank to rank inside the streams.
//
// A rank may send on data that it has received, to ranks that never hear from the rank that failed. That can happen
// after a receive, or when the device is in a second group. The host of the middle rank would see the withdrawn note
// too late, because its stream goes straight on to the next operation.
//
// So each group has one more note, its health, and a small kernel, the relay, does the checking on the device. After an
// operation, the relay withdraws the group's health if a note that arrived is wrong. Before an operation, the relay
// withdraws the outgoing notes if the health of a group with earlier work has been withdrawn.

// notesAt is count notes that lie side by side at an address on the device.
type notesAt struct {
	address uintptr
	count   int
	// wanted is the address of the values that the notes have if all is well. It is zero for outgoing notes.
	wanted uintptr
}

// relay queues the kernel that withdraws every note of dst if any note of src is not as wanted. A note differs if it
// was withdrawn, is garbled, or describes another call.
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

// healthAt returns the group's health, which is no note at all in a group of one rank. The strip holds the health, and
// after it a copy that is never withdrawn, which is the wanted value.
func (g *group) healthAt() notesAt {
	return notesAt{address: g.health.device, count: min(len(g.health.notes), 1), wanted: g.health.at(1)}
}

// heed queues the relay before an operation of g. The relay withdraws the operation's outgoing notes if the health of
// any of the earlier groups on this device has been withdrawn. g's own health counts only once g has had a receive.
func (g *group) heed(s sdk.Stream, outgoing notesAt, earlier []*group) (err error) {
	for _, other := range earlier {
		if other.device == g.device && (other != g || g.receives.Load()) {
			err = cmp.Or(err, g.device.relay(s, outgoing, other.healthAt()))
		}
	}
	return err
}

// record queues the relay after an operation of g. The relay withdraws the group's health if any incoming note is not
// as wanted. A device's only group can do without this until it has had a receive, because until then all its ranks
// hear from each other in every operation.
func (g *group) record(s sdk.Stream, incoming notesAt) error {
	if g.receives.Load() || g.device.liveGroups.Load() > 1 {
		return g.device.relay(s, g.healthAt(), incoming)
	}
	return nil
}

// groupsBefore returns the groups that have work before the end of s which may have failed without the program knowing.
func (d *Device) groupsBefore(s sdk.Stream) (groups []*group) {
	for _, w := range d.backend.Outcomes.Before(d.key(s)) {
		if !w.succeeded.Load() && !slices.Contains(groups, w.group) {
			groups = append(groups, w.group)
		}
	}
	return groups
}

// relayAround calls replay, which queues a graph with those batches. It queues heed before the graph and record after
// it, for all the notes of the batches.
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

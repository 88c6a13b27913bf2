package collectives

import (
	"cmp"
	"sync/atomic"

	"github.com/backplane/backplane/plugins/internal/agreement"
	"github.com/backplane/backplane/sdk"
)

// batch is what one operation, or one graph, asks of one group. It has the notes by which the ranks check each
// other, as package agreement explains. A batch changes only until it is first queued.
type batch struct {
	group *group
	// replayed is set for the batch of a graph.
	replayed bool
	tickets  []sdk.Ticket
	sheets   []*sheet
	// users counts the graph and the queued work that have the batch.
	users atomic.Int32
}

// sheet has the notes of some of a batch's operations.
type sheet struct {
	outgoing, incoming strip
	// wanted has, for the relay, what each incoming note is if all is well.
	wanted strip
	// sent is how many outgoing notes are in use.
	sent int
	// expected says what each incoming note that is in use must confirm.
	expected []expectation
}

type expectation struct {
	sender int32
	own    agreement.Call
}

// graphSheetNotes is the least room of a graph's sheet. Operations share sheets, since each sheet costs every
// replay two launches.
const graphSheetNotes = 512

func newBatch(g *group, replayed bool) *batch {
	b := &batch{group: g, replayed: replayed}
	b.users.Store(1)
	return b
}

func (b *batch) release() {
	if b.users.Add(-1) == 0 {
		for _, s := range b.sheets {
			b.group.device.paper.put(s.outgoing, s.incoming, s.wanted)
		}
	}
}

// room returns a sheet that has room for so many more notes.
func (b *batch) room(outgoing, incoming int) (*sheet, error) {
	if b.group.member.Size == 1 {
		return new(sheet), nil // It has nobody to send a note to.
	}
	if n := len(b.sheets); n > 0 {
		if s := b.sheets[n-1]; s.sent+outgoing <= len(s.outgoing.notes) && len(s.expected)+incoming <= len(s.incoming.notes) {
			return s, nil
		}
	}
	if b.replayed {
		outgoing, incoming = max(outgoing, graphSheetNotes/4), max(incoming, graphSheetNotes)
	}
	d, s := b.group.device, new(sheet)
	var err error
	s.outgoing, err = d.takeStrip(outgoing)
	if err != nil {
		return nil, err
	}
	s.incoming, err = d.takeStrip(incoming)
	if err != nil {
		d.paper.put(s.outgoing)
		return nil, err
	}
	s.wanted, err = d.takeStrip(incoming)
	if err != nil {
		d.paper.put(s.outgoing, s.incoming)
		return nil, err
	}
	b.sheets = append(b.sheets, s)
	return s, nil
}

// tell writes the note for a call, and returns its address on the device.
func (s *sheet) tell(c agreement.Call) uintptr {
	s.outgoing.notes[s.sent] = agreement.NewNote(c)
	s.sent++
	return s.outgoing.at(s.sent - 1)
}

// expect returns where the device must put a note from sender. Calls in a row return neighbouring places.
func (s *sheet) expect(sender int32, own agreement.Call) uintptr {
	theirs := own
	theirs.Rank = sender
	s.wanted.notes[len(s.expected)] = agreement.NewNote(theirs)
	s.expected = append(s.expected, expectation{sender, own})
	return s.incoming.at(len(s.expected) - 1)
}

// sentSince and expectedSince return the notes that are in use, from the one with that index on.
func (s *sheet) sentSince(first int) notesAt {
	return notesAt{address: s.outgoing.at(first), count: s.sent - first}
}

func (s *sheet) expectedSince(first int) notesAt {
	return notesAt{address: s.incoming.at(first), count: len(s.expected) - first, wanted: s.wanted.at(first)}
}

// withdraw makes the peers fail in whatever part of the batch has not run yet.
func (b *batch) withdraw() {
	for _, s := range b.sheets {
		for i := range s.sent {
			s.outgoing.notes[i].Withdraw()
		}
	}
}

// difference returns how a peer's call differs from this rank's, as far as the notes have arrived.
func (b *batch) difference() error {
	for _, s := range b.sheets {
		for i, e := range s.expected {
			if err := s.incoming.notes[i].Difference(e.own); err != nil {
				return err
			}
		}
	}
	return nil
}

// confirm checks a run of the batch that has ended. received has the incoming notes of each sheet.
func (b *batch) confirm(received []strip) error {
	var failure error
	for n, s := range b.sheets {
		for i, e := range s.expected {
			if err := received[n].notes[i].Confirm(e.sender, e.own); err != nil {
				if difference := received[n].notes[i].Difference(e.own); difference != nil {
					return difference // It is the cause, and the other ranks that gave up are its effect.
				}
				failure = cmp.Or(failure, err)
			}
		}
	}
	return failure
}

// receivingStrips returns where one run of the batch will leave its incoming notes. A replay gets strips of its
// own, since the next replay overwrites the graph's, perhaps before anybody has read them.
func (b *batch) receivingStrips() (strips []strip, err error) {
	d := b.group.device
	for _, s := range b.sheets {
		received := s.incoming
		if b.replayed {
			received, err = d.takeStrip(len(s.expected))
			if err != nil {
				d.paper.put(strips...)
				return nil, err
			}
		}
		strips = append(strips, received)
	}
	return strips, nil
}

// handOver queues moving a replay's incoming notes to received. It uses kernels, since the driver would make a
// copy between two places in host memory wait for the stream.
func (b *batch) handOver(stream sdk.Stream, received []strip) error {
	d := b.group.device
	for i, s := range b.sheets {
		if n := len(s.expected); b.replayed && n > 0 {
			notes := s.incoming.region(n)
			err := cmp.Or(d.gpu.CopyByKernel(stream, received[i].region(n), notes), d.gpu.FillByKernel(stream, notes, 0, 4))
			if err != nil {
				return err
			}
		}
	}
	return nil
}

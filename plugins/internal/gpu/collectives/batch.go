package collectives

import (
	"cmp"
	"sync/atomic"

	"github.com/backplane/backplane/plugins/internal/agreement"
	"github.com/backplane/backplane/sdk"
)

// batch is what one operation, or one whole graph, asks of one group. It holds the notes by which the ranks check each
// other, as package agreement explains. Operations are added to a batch only until it is first queued.
type batch struct {
	group *group
	// replayed is set for the batch of a graph, which runs once for each replay.
	replayed bool
	// tickets are the host's numbers for the batch's operations, by which a failure names them.
	tickets []sdk.Ticket
	sheets  []*sheet
	// users counts the batch's creator (the call or the graph), and each of its runs that is still queued.
	users atomic.Int32
}

// sheet holds the notes of some of a batch's operations. A batch gets another sheet when its last one is full.
type sheet struct {
	// outgoing has the notes that this rank sends, and incoming is where the peers' notes arrive.
	outgoing, incoming strip
	// wanted has the value that each incoming note will have if all is well. The relay kernel compares the two.
	wanted strip
	// sent is the number of outgoing notes in use.
	sent int
	// expected has an entry for each incoming note in use.
	expected []expectation
}

// expectation says what an incoming note must confirm: that the rank sender has made a call which matches this rank's
// own.
type expectation struct {
	sender int32
	own    agreement.Call
}

// graphSheetNotes is the least number of incoming notes for which a graph's sheet has room. A graph's operations share
// sheets, because each sheet costs every replay two launches.
const graphSheetNotes = 512

// newBatch returns an empty batch, which the caller releases.
func newBatch(g *group, replayed bool) *batch {
	b := &batch{group: g, replayed: replayed}
	b.users.Store(1)
	return b
}

// release gives up one use of the batch. The last release returns the batch's notes to the device's pool.
func (b *batch) release() {
	if b.users.Add(-1) == 0 {
		for _, s := range b.sheets {
			b.group.device.paper.put(s.outgoing, s.incoming, s.wanted)
		}
	}
}

// room returns a sheet with room for that many more outgoing and incoming notes. It adds a sheet if the last one is too
// full.
func (b *batch) room(outgoing, incoming int) (*sheet, error) {
	if b.group.member.Size == 1 {
		return new(sheet), nil // A single rank has nobody to send a note to.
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

// tell writes the outgoing note for a call, and returns the note's address on the device.
func (s *sheet) tell(c agreement.Call) uintptr {
	s.outgoing.notes[s.sent] = agreement.NewNote(c)
	s.sent++
	return s.outgoing.at(s.sent - 1)
}

// expect reserves an incoming note for the rank sender, and returns the address at which the device must store it.
// Successive calls return neighbouring addresses, as an all-gather needs.
func (s *sheet) expect(sender int32, own agreement.Call) uintptr {
	theirs := own
	theirs.Rank = sender
	s.wanted.notes[len(s.expected)] = agreement.NewNote(theirs)
	s.expected = append(s.expected, expectation{sender, own})
	return s.incoming.at(len(s.expected) - 1)
}

// sentSince returns the outgoing notes in use, from the index first on.
func (s *sheet) sentSince(first int) notesAt {
	return notesAt{address: s.outgoing.at(first), count: s.sent - first}
}

// expectedSince returns the incoming notes in use, from the index first on.
func (s *sheet) expectedSince(first int) notesAt {
	return notesAt{address: s.incoming.at(first), count: len(s.expected) - first, wanted: s.wanted.at(first)}
}

// withdraw withdraws all the batch's outgoing notes. The peers then fail in whatever part of the batch has not run yet.
func (b *batch) withdraw() {
	for _, s := range b.sheets {
		for i := range s.sent {
			s.outgoing.notes[i].Withdraw()
		}
	}
}

// difference returns an error if a note that has arrived shows that a peer's call differs from this rank's. The batch
// may still be running.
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

// confirm checks the notes of a run that has ended, and returns nil if every peer has confirmed every operation.
// received has the incoming notes of each sheet.
func (b *batch) confirm(received []strip) error {
	var failure error
	for n, s := range b.sheets {
		for i, e := range s.expected {
			if err := received[n].notes[i].Confirm(e.sender, e.own); err != nil {
				if difference := received[n].notes[i].Difference(e.own); difference != nil {
					return difference // A difference is the cause, and any ranks that gave up are its effect.
				}
				failure = cmp.Or(failure, err)
			}
		}
	}
	return failure
}

// receivingStrips returns, for each sheet, the strip in which one run of the batch will leave its incoming notes. A
// replay gets strips of its own. The graph always writes to the sheets' strips, and the next replay may overwrite those
// before the host has read them.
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

// handOver queues a copy of a replay's incoming notes to received, and then clears the sheets' strips for the next
// replay. It uses kernels, because the driver's own copy from host memory to host memory would wait for the stream.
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

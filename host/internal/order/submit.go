package order

import (
	"cmp"
	"context"
	"errors"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/tape"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// Operation describes work that is being submitted, apart from its accesses. The zero Operation is plain work that a
// capture can take.
//
// The accesses are a separate argument for the sake of speed. The journal keeps Script, so the compiler would move
// everything that an Operation points at to the heap, the caller's accesses included.
type Operation struct {
	// Uncapturable is the name under which a capture refuses the work, such as "a callback". It is empty for work that
	// a capture can take.
	Uncapturable string
	Kind         damage.Kind
	// Script lists what a replay uses. It is nil for any other work.
	Script *damage.Script

	// mayRun has the scripts of the graphs that an extension's operation was given, and may or may not replay.
	mayRun []*damage.Script
	// variables are those of the module that the work uses, and call is nil unless the work is an extension's operation.
	variables *variables
	call      *sdk.Call
}

// Submit is the path of all queued work that uses a resource. It checks that the accesses are allowed now, and then
// runs call under the stream's lock. call hands one operation to the backend. The caller holds a reference to the owner
// of each access.
//
// If the stream is capturing, the capture keeps the accesses, or refuses the operation if op says that it cannot be
// captured.
//
// Submit blocks while the driver's queue for the stream is full, and while [Device.WhileUnused] has paused the
// accesses' memory. In a foreign capture, it also blocks until the previous users of that memory have finished.
func (s *Stream) Submit(ctx context.Context, op Operation, accesses []Access, call func() error) error {
	c, err := s.begin(ctx, &op, accesses)
	if err != nil {
		return err
	}
	defer s.mu.Unlock()
	return s.endLocked(c, &op, accesses, call())
}

// begin is the first half of Submit. If it succeeds, the caller holds the stream's lock, and s.ticket names the
// operation. It returns the capture that the operation goes into, or nil.
func (s *Stream) begin(ctx context.Context, op *Operation, accesses []Access) (*Capture, error) {
	if len(accesses) > 0 {
		if err := s.prepareAccesses(ctx, accesses); err != nil {
			return nil, err
		}
	}
	for {
		c, err := s.lock(ctx)
		if err != nil {
			return nil, err
		}
		pause, err := s.admitUnlessPausedLocked(c, op, accesses)
		if pause == nil && err == nil {
			return c, nil
		}
		s.mu.Unlock()
		if err := cmp.Or(err, awaitResumption(ctx, pause)); err != nil {
			return nil, err
		}
	}
}

// prepareAccesses does the part of begin that may take other streams' locks, and so must come before this stream's
// lock.
func (s *Stream) prepareAccesses(ctx context.Context, accesses []Access) error {
	if err := s.followPreviousUsers(ctx, accesses); err != nil {
		return err
	}
	for i := range accesses {
		a := &accesses[i]
		if a.Mode&damage.Reads != 0 && a.Resource.producer.Load() != s {
			if err := s.hearOfWriters(ctx, a); err != nil {
				return err
			}
		}
		if a.Resource.Ledger.Published() && s.capture.Load() == nil {
			a.Resource.Ledger.PollDevices() // A write needs this too, or a failure that is judged later would undo its repair.
		}
	}
	return nil
}

// hearOfWriters lets the journal learn how other streams' writes to the bytes of a have ended, before s reads those.
//
// If s follows the writer on the same device, the writer's failure will reach s by itself. But the program may have
// ordered the two streams by its own means, such as a callback. And a writer on another device reports to that device's
// journal, which never sees this read. In those two cases the host polls the writer now.
func (s *Stream) hearOfWriters(ctx context.Context, a *Access) error {
	last := a.Resource.producer.Load()
	if last == nil || s.capture.Load() != nil {
		return nil
	}
	if last.finished.Load() < last.submitted.Load() {
		var room [4]Position
		for _, p := range a.Resource.pendingWrites(room[:0]) {
			if p.Stream != s && (p.Stream.Device != s.Device || !s.follows(p)) {
				p.poll()
			}
		}
	}
	if last.Device == s.Device || last.Device.Enter() != nil {
		return nil
	}
	defer last.Device.Exit()
	return last.Device.awaitClaims(ctx, a)
}

// admitLocked makes every check of queued work whose answer can change over time. Memory that is written must not be
// sealed or belong to a spare, memory that is read must not be damaged, and memory whose address a graph has must not
// have moved.
//
// Real work that is admitted goes into the journal, and becomes a use of each of its resources. Captured work only gets
// a ticket here, and goes into the capture's script in endLocked.
func (s *Stream) admitLocked(c *Capture, op *Operation, accesses []Access) (err error) {
	journal := &s.Device.Journal
	switch {
	case c != nil && op.Uncapturable != "":
		return errCapturing(op.Uncapturable)
	case c == nil && len(accesses) == 0 && op.Script == nil && !op.variables.anyFound() && !journal.ReachesMarks(op.Kind):
		s.ticket = damage.Harmless
		return nil
	}
	if err := refuseWrites(accesses, c != nil); err != nil {
		return err
	}
	if s.uses, err = op.appendUses(s.uses[:0], accesses); err != nil {
		return err
	}
	if c != nil {
		s.ticket = journal.NewTicket()
		if c.foreign != 0 {
			return damage.CheckReads(s.uses) // The host will not see that graph's replays.
		}
		return nil
	}
	next := s.NextLocked()
	s.ticket, err = journal.Add(&damage.Operation{Lane: &s.lane, Seq: next.Seq, Kind: op.Kind, Uses: s.uses, Script: op.Script})
	if err != nil {
		return cmp.Or(s.Device.Instance.Err(), err)
	}
	s.usedMemory = s.usedMemory || len(accesses) > 0
	// The uses are added before the backend's call, because a call that fails may have begun its work.
	for i := range accesses {
		accesses[i].Resource.AddUse(next, accesses[i].writes())
	}
	return nil
}

// appendUses appends all the bytes that the operation and its accesses use. It fails if a graph that the operation may
// run uses memory that has moved.
func (op *Operation) appendUses(uses []damage.Use, accesses []Access) ([]damage.Use, error) {
	for _, script := range op.mayRun {
		if err := script.CheckMoved(); err != nil {
			return uses, err
		}
		uses = script.AppendUses(uses)
	}
	return appendUses(op.variables.appendUses(uses, op.call), accesses), nil
}

// lock takes the stream's lock once an operation can be queued, and returns the capture that the stream is in, or nil.
// While the driver's queue is full, it waits without the lock.
func (s *Stream) lock(ctx context.Context) (*Capture, error) {
	for {
		s.mu.Lock()
		if s.takesWorkLocked() {
			return nil, nil
		}
		c, locked, err := s.keepLockIfReady()
		if locked {
			return c, nil
		}
		if err == nil {
			err = s.waitForRoom(ctx)
		}
		if err != nil {
			return nil, err
		}
	}
}

// takesWorkLocked reports the usual case, in which the stream is open, is sure not to be capturing, and has room.
func (s *Stream) takesWorkLocked() bool {
	return s.Device.Instance.Err() == nil && !s.retired && !s.MayCapture() && s.slotsLocked() < s.window.free
}

// keepLockIfReady keeps the stream's lock, which the caller holds, if an operation can be queued now. If it gives
// the lock up and there is no error, the queue is full.
func (s *Stream) keepLockIfReady() (c *Capture, locked bool, err error) {
	c, err = s.checkOpenLocked()
	if err == nil && (c != nil || s.hasRoomLocked()) {
		return c, true, nil
	}
	s.mu.Unlock()
	return nil, false, err
}

// checkOpenLocked returns an error if the stream takes no more work. Otherwise it returns the capture that the stream
// is in, or nil.
func (s *Stream) checkOpenLocked() (*Capture, error) {
	if err := s.Device.Instance.Err(); err != nil {
		return nil, err
	}
	if s.retired {
		return nil, ErrClosed("stream")
	}
	return s.capturing()
}

// QueuerLocked returns where a capturable operation must be sent. That is the backend, except in a capture that the
// host began. There it is the capture's tape, which remembers the operation and passes it on at once, and the backend
// records the operation instead of running it. QueuerLocked is for the call that Submit makes.
func (s *Stream) QueuerLocked() tape.Queuer {
	if c := s.capture.Load(); c != nil && c.Tape != nil {
		return c.Tape
	}
	return &s.Device.Driver
}

// endLocked is the second half of Submit. err is the result of the backend's call, and endLocked returns it. Real work
// is counted even if the call failed, because its resources have its position already.
func (s *Stream) endLocked(c *Capture, op *Operation, accesses []Access, err error) error {
	switch {
	case c == nil:
		if err != nil {
			s.Device.takeBack(s.ticket, err)
		}
		if op.call != nil {
			s.window.extra += uint64(driver.Slots(op.call) - 1)
		}
		s.countLocked()
		op.countPeerReads(accesses, -1)
	case err == nil:
		c.keep(s, accesses)
		c.Script.Add(s.ticket, op.Kind, s.uses)
	}
	return err
}

// countLocked counts an operation that the backend has been given. The count moves only after the backend's call, so
// that a wait which has read the count is sure to cover the operation.
func (s *Stream) countLocked() {
	s.submitted.Add(1)
	if s.progress != nil {
		s.addMilestoneLocked()
	}
}

// takeBack tells the journal that the backend's call for an operation has returned err.
func (d *Device) takeBack(t sdk.Ticket, err error) {
	switch {
	case errors.Is(err, sdk.ErrDeviceLost): // The operation stays undecided, so its memory counts as torn.
	case errors.Is(err, sdk.ErrWorkFailed):
		d.Journal.Fail(t, err)
	default:
		d.Journal.Withdraw(t)
	}
}

// addUnfinished puts an operation into the journal that is not queued in one step, such as a blocking call. It stays
// undecided until finish is called. lane is nil if the operation belongs to no stream.
func (d *Device) addUnfinished(lane *damage.Lane, uses ...damage.Use) (sdk.Ticket, error) {
	t, err := d.Journal.Add(&damage.Operation{Lane: lane, Seq: damage.Unfinished, Uses: uses})
	if err != nil {
		return 0, cmp.Or(d.Instance.Err(), err)
	}
	return t, nil
}

// finish ends what addUnfinished began. seq is the operation's number on its stream. err is not nil if the operation
// was given up.
func (d *Device) finish(t sdk.Ticket, seq uint64, err error) {
	switch {
	case !d.Instance.Alive(): // The operation stays undecided, so its memory counts as torn.
	case err != nil:
		d.Journal.Withdraw(t)
	default:
		d.Journal.Finish(t, seq)
	}
}

// CountUnseenWork counts one operation that did not pass through Submit, such as another library's, and returns its
// position. No earlier wait or fence is then taken to cover that work.
func (s *Stream) CountUnseenWork() Position {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.window.slotless++
	s.hostsOperations.Add(1)
	return Position{s, s.submitted.Add(1)}
}

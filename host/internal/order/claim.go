package order

import (
	"context"
	"slices"
	"time"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/base/lock"
)

// claim is a call to the backend that takes a stream's failure, if the stream has one: a wait for the stream, a query
// of the stream, or a blocking copy.
//
// The backend reports a stream's failure once, and then forgets it. So there is a moment, after the backend has
// answered a claim and before the caller has told the journal, in which nobody knows of the failure. In that moment
// another goroutine could see the stream succeed, and read what the failed work has left behind.
//
// To see the stream succeed, that other goroutine needs a fence that was recorded while the claim was open. The first
// such fence is called the claim's witness. Once the witness has passed, the claim is about to end. Whoever hands data
// to the program waits for those claims first, in [Device.awaitClaims].
type claim struct {
	id     uint64
	stream *Stream
	// When the claim began, the stream had finished its operations up to after, and had been given those up to seq.
	after, seq uint64
	// witness is nil until a fence has been recorded. The claim holds a reference to it.
	witness *Fence
}

// claimList has the open claims of a device.
type claimList struct {
	// mu guards the fields below, and each change of a stream's count of claims.
	mu     lock.Mutex[lock.Leaf]
	open   []claim
	lastID uint64
}

// claim makes call, which is a claim, and tells the journal of any failure that call returns. seq counts the operations
// that had been submitted before the call. The caller has entered the device.
func (s *Stream) claim(ctx context.Context, call func() error) (seq uint64, err error) {
	own, began := s.beginClaim(false)
	for !began {
		// This call would let the caller see the stream succeed too, so the other claims need a witness first.
		f, err := s.Tail(ctx)
		if err != nil {
			return 0, err
		}
		if f != nil {
			s.witness(f)
			f.Release()
		}
		own, began = s.beginClaim(f == nil)
	}
	if err = s.refuseClaim(); err == nil {
		err = call()
	}
	if IsWorkFailure(err) {
		// The backend's wait may have covered operations that were submitted while it began.
		s.judge(damage.Failure{After: own.after, Seen: own.seq, UpTo: Unbounded, Backend: err})
	}
	if witness := s.endClaim(own.id); witness != nil {
		witness.poll() // A later claim may have taken a failure that this claim's wait covered. The witness has that failure too.
		s.Device.Journal.Doubts.Add(-1)
		witness.Release()
	}
	return own.seq, err
}

// refuseClaim keeps a claim away from a capture that another goroutine has begun since the caller last looked. A driver
// would answer a wait by ending that capture with an error, and would take a blocking copy into it.
func (s *Stream) refuseClaim() error {
	beginning := s.beginningCaptures.Load() > 0 // The count is read first, because it falls only after the capture is set.
	if c := s.capture.Load(); beginning || (c != nil && c.foreign == 0) {
		return errCapturing("waiting for the stream")
	}
	return nil
}

// excludeClaims is the other side of refuseClaim, for a capture that is beginning. It refuses new claims until the
// caller calls done. It also blocks until the stream's open claims have ended, or have had ample time to reach the
// backend.
func (s *Stream) excludeClaims() (done func()) {
	s.beginningCaptures.Add(1)
	for waited := time.Duration(0); s.claims.Load() > 0 && waited < briefPatience; waited += time.Millisecond {
		time.Sleep(time.Millisecond)
	}
	return func() { s.beginningCaptures.Add(-1) }
}

// beginClaim lists a new claim. It refuses while another claim on the stream has no witness, because the new claim
// would let its caller see the stream succeed. idle says that the stream has no unfinished work, so that no failure can
// be lost.
func (s *Stream) beginClaim(idle bool) (_ claim, began bool) {
	l := &s.Device.claims
	l.mu.Lock()
	defer l.mu.Unlock()
	if !idle && s.claims.Load() > 0 && slices.ContainsFunc(l.open, func(c claim) bool { return c.stream == s && c.witness == nil }) {
		return claim{}, false
	}
	s.claims.Add(1)
	l.lastID++
	l.open = append(l.open, claim{id: l.lastID, stream: s, after: s.finished.Load(), seq: s.submitted.Load()})
	return l.open[len(l.open)-1], true
}

// endClaim takes a claim off the list. It returns the claim's witness, which the caller releases, or nil.
func (s *Stream) endClaim(id uint64) *Fence {
	l := &s.Device.claims
	l.mu.Lock()
	defer l.mu.Unlock()
	i := l.indexLocked(id)
	witness := l.open[i].witness
	l.open = slices.Delete(l.open, i, i+1)
	s.claims.Add(-1)
	return witness
}

func (l *claimList) indexLocked(id uint64) int {
	return slices.IndexFunc(l.open, func(c claim) bool { return c.id == id })
}

// witness makes f the witness of each open claim on the stream that has none yet, and whose work f covers.
func (s *Stream) witness(f *Fence) {
	l := &s.Device.claims
	l.mu.Lock()
	defer l.mu.Unlock()
	for i := range l.open {
		// A stream that is frozen has no real work after its tail, whatever its count says.
		if c := &l.open[i]; c.stream == s && c.witness == nil && (c.seq <= f.Seq || s.MayCapture()) {
			c.witness = f.retain()
			s.Device.Journal.Doubts.Add(1)
		}
	}
}

// awaitClaims blocks until the claims whose witness has passed have ended, so that the journal knows every failure that
// they took. A caller that hands out data passes nil for only, and waits for the claims of all streams. A wait for one
// stream passes that stream. It hands out no data, and so waits only briefly. The caller has entered the device.
func (d *Device) awaitClaims(ctx context.Context, only *Stream) (err error) {
	if d.Journal.Doubts.Load() == 0 {
		return nil
	}
	var witnessed []claim
	d.claims.mu.Lock()
	for _, c := range d.claims.open {
		if c.witness != nil && (only == nil || c.stream == only) {
			c.witness.retain()
			witnessed = append(witnessed, c)
		}
	}
	d.claims.mu.Unlock()
	for _, c := range witnessed {
		if err == nil && c.witness.poll() {
			err = c.await(ctx, only != nil)
		}
		c.witness.Release()
	}
	return err
}

// briefPatience is how long the host waits for a claim before it considers that a gate may be holding the claim.
const briefPatience = 250 * time.Millisecond

// mayBeHeld reports whether the claim may be waiting for work that came after its witness. That happens if the claim
// reached the backend late, and a gate can then hold it for good. Any other claim whose witness has passed is sure to
// end.
func (c claim) mayBeHeld() bool {
	s := c.stream
	return (s.latestWait.Load() > c.witness.Seq || s.exposed.Load()) && !s.End().poll()
}

// await blocks until a claim whose witness has passed has ended. If the claim seems to be held, await stops waiting,
// and the stream's next fence becomes the claim's witness.
func (c claim) await(ctx context.Context, briefly bool) error {
	d := c.stream.Device
	for start := time.Now(); ; {
		late := time.Since(start) > briefPatience
		held := late && c.mayBeHeld()
		d.claims.mu.Lock()
		i := d.claims.indexLocked(c.id)
		over := i < 0 || d.claims.open[i].witness != c.witness
		if !over && held {
			d.claims.open[i].witness = nil // The stream's next fence becomes the witness.
			d.Journal.Doubts.Add(-1)
		}
		d.claims.mu.Unlock()
		if over {
			return nil
		}
		if held {
			c.witness.Release()
		}
		if held || (late && briefly) {
			return nil
		}
		if err := d.waits.pause(ctx, time.Since(start)); err != nil {
			return err
		}
	}
}

// judge tells the journal of a failure on the stream, so that the journal marks the bytes which the failure has
// damaged.
func (s *Stream) judge(f damage.Failure) {
	f.Lane = &s.lane
	s.Device.Journal.Judge(f)
}

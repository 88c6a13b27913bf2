package order

import (
	"context"
	"slices"
	"time"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/internal/base/lock"
)

// A claim is a call to the backend that takes a stream's failure, if there is one: a wait for the stream, a query
// of it, or a blocking copy. The backend forgets the failure a moment before the caller can tell the journal. In that
// moment another goroutine could see the stream succeed, and read what the failed work has left behind.
//
// So each claim gets a witness, which is the first fence that is recorded on its stream while it is open. Nobody can
// see the stream succeed behind the claim's back without such a fence. Once the witness has passed, the claim is
// about to end, and whoever hands data to the program waits for that.
type claim struct {
	id     uint64
	stream *Stream
	// The stream had finished the operations up to after, and was given those up to seq, when the claim began.
	after, seq uint64
	witness    *Fence
}

// claimList has the open claims of a device.
type claimList struct {
	// mu guards the fields below, and each change of a stream's count of claims.
	mu     lock.Mutex[lock.Leaf]
	open   []claim
	lastID uint64
}

// claim makes call, which is a claim, and tells the journal of any failure that it returns. seq counts the
// operations that had been submitted before the call. The caller has entered the device.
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
		witness.poll() // A later claim may have taken a failure that came before this one. The witness has that too.
		s.Device.Journal.Doubts.Add(-1)
		witness.Release()
	}
	return own.seq, err
}

// refuseClaim keeps a claim away from a capture that another goroutine has begun since the caller looked. A driver
// would end the capture with an error, or take a copy into it.
func (s *Stream) refuseClaim() error {
	beginning := s.beginningCaptures.Load() > 0 // It is read first, since it falls only once the capture is set.
	if c := s.capture.Load(); beginning || (c != nil && c.foreign == 0) {
		return errCapturing("waiting for the stream")
	}
	return nil
}

// excludeClaims is the other side of refuseClaim. It blocks until the stream's open claims have ended, or have had time
// to reach the backend, and refuses new ones until the caller calls done.
func (s *Stream) excludeClaims() (done func()) {
	s.beginningCaptures.Add(1)
	for waited := time.Duration(0); s.claims.Load() > 0 && waited < briefPatience; waited += time.Millisecond {
		time.Sleep(time.Millisecond)
	}
	return func() { s.beginningCaptures.Add(-1) }
}

// beginClaim begins none while another claim on the stream lacks a witness, unless the stream is idle.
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

// endClaim returns the claim's witness, which the caller releases, or nil.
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

// witness makes f the witness of the stream's claims that it covers, and that have none.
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

// awaitClaims blocks until the claims whose witness has passed have ended: those of one stream, or all if that is nil.
// A wait for one stream hands out no data, and so waits only briefly. The caller has entered the device.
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

// briefPatience bounds a wait for a claim that may itself be waiting for work behind a gate.
const briefPatience = 250 * time.Millisecond

// mayBeHeld reports whether the claim may be waiting for work after its witness, as it does if it reached the backend late.
// A gate can hold such work for good. Any other claim whose witness has passed is sure to end.
func (c claim) mayBeHeld() bool {
	s := c.stream
	return !s.End().poll()
}

// await blocks until a claim whose witness has passed has ended. It stops waiting for one that seems to be held.
func (c claim) await(ctx context.Context, briefly bool) error {
	d := c.stream.Device
	for start := time.Now(); ; {
		late := time.Since(start) > briefPatience
		held := late && c.mayBeHeld()
		d.claims.mu.Lock()
		i := d.claims.indexLocked(c.id)
		over := i < 0 || d.claims.open[i].witness != c.witness
		if !over && held {
			d.claims.open[i].witness = nil // The stream's next fence takes its place.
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

// judge tells the journal of a failure on the stream.
func (s *Stream) judge(f damage.Failure) {
	f.Lane = &s.lane
	s.Device.Journal.Judge(f)
}

package order

import (
	"errors"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/blame"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/sdk"
)

// failureLog has those failures of a stream that its backend cannot know of. They are a callback that panicked, a wait
// through the host for work that failed, and a wait for another stream that has either.
//
// The log keeps the rule that package sdk sets for the backend's own failures: a fence completes with any failure that
// came before it, and the stream reports each failure once. When the stream reports one, it starts a new log, and the
// fences that were recorded until then keep the old log.
type failureLog struct {
	// latest is the number of the latest operation that can add to the log.
	latest atomic.Uint64
	// filled is set while either list has an entry, so that most waits need no lock.
	filled atomic.Bool
	// failed has the failures that are known, and waits has the waits whose outcome is not known yet. Both are in the
	// order of the stream.
	failed []failure
	waits  []dependency
}

// failureLogs guards the lists of all logs. One mutex serves them all, because logs refer to each other across streams
// and devices.
var failureLogs lock.Mutex[lock.Leaf]

// failure is the failure of the operation with the number seq. The zero failure stands for none.
type failure struct {
	seq uint64
	err error
}

// dependency says that the operation seq is a wait for a fence whose outcome was not known at the time. The fence has
// the number fenceSeq on the stream whose log is fenceLog.
type dependency struct {
	seq      uint64
	fenceLog *failureLog
	fenceSeq uint64
}

// mayFailLocked announces that the operation which is being submitted can fail in the host, and returns that
// operation's position.
func (s *Stream) mayFailLocked() Position {
	p := s.NextLocked()
	failureLogs.Lock()
	defer failureLogs.Unlock()
	if s.failures.Load() == nil {
		s.failures.Store(new(failureLog))
	}
	s.failures.Load().latest.Store(p.Seq)
	return p
}

// fail says that the operation at p has failed with err. The caller still keeps the stream from passing p.
func (p Position) fail(err error) {
	failureLogs.Lock()
	defer failureLogs.Unlock()
	p.Stream.failures.Load().addLocked(failure{p.Seq, err})
}

func (l *failureLog) addLocked(f failure) {
	i := len(l.failed)
	for i > 0 && l.failed[i-1].seq > f.seq {
		i--
	}
	l.failed = slices.Insert(l.failed, i, f)
	l.filled.Store(true)
}

// dependOnLocked makes the wait for f that is being submitted fail, if f turns out to have a failure that only the host
// knows.
func (s *Stream) dependOnLocked(f *Fence) {
	if l := f.failures; l == nil || (l.latest.Load() <= f.Stream.finished.Load() && !l.filled.Load()) {
		return // All that could have failed has finished.
	}
	p := s.mayFailLocked()
	failureLogs.Lock()
	defer failureLogs.Unlock()
	l := s.failures.Load()
	l.waits = append(l.waits, dependency{p.Seq, f.failures, f.Seq})
	l.filled.Store(true)
}

// firstUpTo returns the first failure among the operations up to seq, which the stream has passed. l may be nil.
func (l *failureLog) firstUpTo(seq uint64) failure {
	if l == nil || !l.filled.Load() {
		return failure{}
	}
	failureLogs.Lock()
	defer failureLogs.Unlock()
	defer l.updateFilledLocked()
	return l.firstUpToLocked(seq)
}

// updateFilledLocked must not be called while firstUpToLocked is at work. The wait that it is looking into is in
// neither list, and the log must not seem empty to a reader meanwhile.
func (l *failureLog) updateFilledLocked() { l.filled.Store(len(l.waits)+len(l.failed) > 0) }

func (l *failureLog) firstUpToLocked(seq uint64) failure {
	// The stream has passed these waits, so the outcome of their fences is settled.
	for len(l.waits) > 0 && l.waits[0].seq <= seq {
		w := l.waits[0]
		l.waits[0], l.waits = dependency{}, l.waits[1:]
		if err := w.fenceLog.firstUpToLocked(w.fenceSeq).err; err != nil {
			l.addLocked(failure{w.seq, err})
		}
	}
	if len(l.failed) > 0 && l.failed[0].seq <= seq {
		return l.failed[0]
	}
	return failure{}
}

// takeHostFailure returns the first failure in the stream's log up to seq, and makes the stream forget all failures up
// to there.
func (s *Stream) takeHostFailure(seq uint64) error {
	if l := s.failures.Load(); l == nil || !l.filled.Load() {
		return nil
	}
	failureLogs.Lock()
	defer failureLogs.Unlock()
	old := s.failures.Load()
	err := old.firstUpToLocked(seq).err
	old.updateFilledLocked()
	if err != nil {
		later := &failureLog{waits: old.waits, failed: slices.DeleteFunc(slices.Clone(old.failed), func(f failure) bool { return f.seq <= seq })}
		later.latest.Store(old.latest.Load())
		later.updateFilledLocked()
		old.waits = nil
		s.failures.Store(later)
	}
	return err
}

// firstAfterWait is firstUpTo after a wait to which the backend has answered err. It finds nothing if err may be the
// wait's own error, because the stream need not have passed seq then.
func (l *failureLog) firstAfterWait(seq uint64, err error) failure {
	if err == nil || errors.Is(err, sdk.ErrWorkFailed) || blame.Of(err) != nil {
		return l.firstUpTo(seq)
	}
	return failure{}
}

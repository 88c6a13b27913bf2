package soft

import (
	"errors"
	"runtime/debug"
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/sdk"
)

// step is one entry of a stream.
type step struct {
	work func() error
	// then runs under the stream's lock once the step counts as finished, so a
	// query by whoever it wakes agrees that it did.
	then func(s *stream)
}

type stream struct {
	workers *sync.WaitGroup
	capture atomic.Pointer[capture]

	mu           sync.Mutex
	queue, spare []step
	unfinished   int
	running      bool
	failure      error
}

func (s *stream) push(st step) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unfinished == 0 && st.work == nil {
		st.then(s)
		return
	}
	s.queue = append(s.queue, st)
	if s.unfinished++; s.unfinished == 1 {
		s.workers.Go(s.drain)
	}
}

// drain runs steps until none is left, unless someone else is doing so.
func (s *stream) drain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.unfinished > 0 && !s.running {
		s.runQueued()
	}
}

// help runs what is queued on a waiter's goroutine, if the stream's own has not
// started yet. That spares short work two hand-overs between threads.
func (s *stream) help() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unfinished > 0 && !s.running {
		if s.runQueued(); s.unfinished > 0 {
			s.workers.Go(s.drain)
		}
	}
}

// runQueued needs the lock, and drops it while work runs.
func (s *stream) runQueued() {
	batch := s.queue
	s.queue, s.spare, s.running = s.spare, nil, true
	for i, st := range batch {
		batch[i] = step{}
		if st.work != nil {
			s.mu.Unlock()
			err := protect(st.work)
			s.mu.Lock()
			if s.failure == nil {
				s.failure = err
			}
		}
		s.unfinished--
		if st.then != nil {
			st.then(s)
		}
	}
	s.spare, s.running = batch[:0], false
}

func (s *stream) query() (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unfinished > 0 {
		return false, nil
	}
	return true, s.takeFailure()
}

func (s *stream) takeFailure() error {
	err := s.failure
	if err != nil && !errors.Is(err, sdk.ErrDeviceLost) {
		s.failure = nil
	}
	return err
}

// protect runs task and gives its error, or its panic, a portable code.
func protect(task func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			err = sdk.Errorf(sdk.ErrWorkFailed, "panic: %v\n%s", p, debug.Stack())
		}
	}()
	if err = task(); err == nil {
		return nil
	}
	coded := sdk.AsError(err)
	if coded.Code == sdk.ErrInternal || coded.Code == sdk.ErrCanceled {
		coded.Code = sdk.ErrWorkFailed
	}
	return coded
}

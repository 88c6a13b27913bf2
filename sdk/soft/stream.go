package soft

import (
	"errors"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/sdk"
)

// step is one entry of a stream.
type step struct {
	work   func() error
	ticket sdk.Ticket
	// then runs under the stream's lock once the step counts as finished, so a
	// query by whoever it wakes agrees that it did.
	then func(s *stream)
}

// run returns the failure of the step's work. Without a ticket of its own, the step passes on those of the
// failure, as a wait for a failed event must.
func (st step) run() error {
	err := protect(st.work)
	if st.ticket == 0 {
		return err
	}
	return sdk.Blame(err, st.ticket)
}

type stream struct {
	workers *sync.WaitGroup
	capture atomic.Pointer[capture]

	mu         sync.Mutex
	queue      []step
	unused     []step
	unfinished int
	running    bool
	failure    error

	started   bool
	busySince time.Time
	// expectWait is set while the caller waits at once for each thing that it queues.
	expectWait bool
	timerSet   bool
}

// A caller who waits within promptWait runs the work itself, and waking a thread for
// it would only cost time. Should that caller not come, the work starts after lateStart.
const (
	promptWait = 20 * time.Microsecond
	lateStart  = 200 * time.Microsecond
)

func (s *stream) push(st step) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unfinished == 0 && st.work == nil {
		st.then(s)
		return
	}
	s.queue = append(s.queue, st)
	s.unfinished++
	if s.unfinished == 1 {
		s.busySince = time.Now()
	}
	switch {
	case !s.expectWait || s.unfinished > 1:
		s.start()
	case !s.timerSet:
		s.timerSet = true
		s.workers.Add(1)
		time.AfterFunc(lateStart, s.startLate)
	}
}

// start needs the lock.
func (s *stream) start() {
	if !s.started && !s.running {
		s.started, s.expectWait = true, false
		s.workers.Go(s.drain)
	}
}

func (s *stream) startLate() {
	defer s.workers.Done()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timerSet = false
	if s.unfinished > 0 {
		s.start()
	}
}

// drain runs steps until none is left, unless someone else is doing so.
func (s *stream) drain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.unfinished > 0 && !s.running {
		s.runQueued()
	}
	s.started = false
}

// finish runs the queue for a caller who will wait whatever happens, which spares
// short work two changes of thread. It returns false if the queue is running already.
func (s *stream) finish() (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.running {
		return false, nil
	}
	if s.unfinished > 0 {
		s.runForWaiter(s.unfinished)
	}
	return true, s.takeFailure()
}

// pushAndFinish is push for such a caller.
func (s *stream) pushAndFinish(st step) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queue = append(s.queue, st)
	s.unfinished++
	if !s.running {
		s.runForWaiter(s.unfinished - 1)
	}
}

func (s *stream) runForWaiter(awaited int) {
	s.expectWait = awaited == 1 && time.Since(s.busySince) < promptWait
	s.runQueued()
	if s.unfinished > 0 {
		s.start()
	}
}

// runQueued needs the lock, and drops it while work runs.
func (s *stream) runQueued() {
	batch := s.queue
	s.queue, s.unused, s.running = s.unused, nil, true
	for i, st := range batch {
		batch[i] = step{}
		if st.work != nil {
			s.mu.Unlock()
			err := st.run()
			s.mu.Lock()
			s.failure = sdk.JoinFailures(s.failure, err)
		}
		s.unfinished--
		if st.then != nil {
			st.then(s)
		}
	}
	s.unused, s.running = batch[:0], false
}

func (s *stream) query() (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unfinished > 0 {
		s.start()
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
	err = task()
	if err == nil {
		return nil
	}
	coded := sdk.AsError(err)
	if coded.Code == sdk.ErrInternal || coded.Code == sdk.ErrCanceled {
		coded.Code = sdk.ErrWorkFailed
	}
	return coded
}

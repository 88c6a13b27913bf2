package soft

import (
	"errors"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/sdk"
)

// step is one entry in a stream's queue.
type step struct {
	// work is nil for a step that only marks a point, such as the record of an event.
	work   func() error
	ticket sdk.Ticket
	// then, if it is set, runs under the stream's lock once the step counts as finished. So if then wakes a goroutine, a
	// query by that goroutine agrees that the step has finished.
	then func(s *stream)
}

// run calls the step's work, and returns its failure, blamed on the step's ticket. A step without a ticket passes on
// the tickets that the failure already has, as a wait for a failed event must.
func (st step) run() error {
	err := protect(st.work)
	if st.ticket == 0 {
		return err
	}
	return sdk.Blame(err, st.ticket)
}

// stream is a queue of steps, which one goroutine at a time runs in order. That is usually a worker, which is started
// when work arrives and ends when the queue is empty. But a caller who is about to wait for the work anyway may run
// it, and so save two changes of thread.
type stream struct {
	workers *sync.WaitGroup
	// capture is the capture that the stream is in, or nil. It changes only under Queues.capturing.
	capture atomic.Pointer[capture]

	// mu guards all the fields below.
	mu sync.Mutex
	// queue has the steps that nobody has taken to run yet.
	queue []step
	// unused is the emptied slice of the last batch, which becomes the next queue so that pushing need not allocate.
	unused []step
	// unfinished counts the steps in queue, and those of the running batch that have not finished.
	unfinished int
	// running is set while a worker or a waiting caller is running a batch of steps.
	running bool
	// failure is the failure of queued work that no call has reported yet.
	failure error

	// started is set while a worker is sure to run the queue to its end.
	started bool
	// busySince is when push last gave the idle stream a step.
	busySince time.Time
	// expectWait is set while the caller's habit is to queue one step and wait for it at once. push then starts no
	// worker for a single step, and leaves the step for that caller to run.
	expectWait bool
	// timerSet is set while a call of startLate is due.
	timerSet bool
}

// A caller who waits within promptWait of queuing a step is expected to do so again. That caller runs the work
// itself, and waking a worker would only cost time. If the expected wait does not come, a worker starts after
// lateStart.
const (
	promptWait = 20 * time.Microsecond
	lateStart  = 200 * time.Microsecond
)

// push queues st, and sees to it that st will run. On an idle stream, a step with no work finishes at once.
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

// start starts a worker, unless one has been started or a batch is running. The caller holds s.mu.
func (s *stream) start() {
	if !s.started && !s.running {
		s.started, s.expectWait = true, false
		s.workers.Go(s.drain)
	}
}

// startLate runs on a timer, and starts the work that push left for a wait which has not come.
func (s *stream) startLate() {
	defer s.workers.Done()
	s.mu.Lock()
	defer s.mu.Unlock()
	s.timerSet = false
	if s.unfinished > 0 {
		s.start()
	}
}

// drain is the worker. It runs steps until none is left, unless a waiting caller is running them.
func (s *stream) drain() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for s.unfinished > 0 && !s.running {
		s.runQueued()
	}
	s.started = false
}

// finish runs the queued steps on the goroutine of a caller who will wait whatever happens, and then takes the
// stream's failure. It returns false, and does nothing, if another goroutine is running steps already.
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

// pushAndFinish is push for a caller who will wait for st whatever happens. It runs the queue on that caller's
// goroutine, unless another goroutine is running steps already.
func (s *stream) pushAndFinish(st step) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.queue = append(s.queue, st)
	s.unfinished++
	if !s.running {
		s.runForWaiter(s.unfinished - 1)
	}
}

// runForWaiter runs the queued steps on a waiting caller's goroutine, and leaves any that arrive meanwhile to a
// worker. awaited is how many steps were queued before the wait. The caller holds s.mu.
func (s *stream) runForWaiter(awaited int) {
	s.expectWait = awaited == 1 && time.Since(s.busySince) < promptWait
	s.runQueued()
	if s.unfinished > 0 {
		s.start()
	}
}

// runQueued runs, as one batch, the steps that are queued now. The caller holds s.mu, which runQueued drops while
// each step's work runs.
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

// query reports whether the stream is idle, and if so takes its failure. Otherwise it starts any work that push left
// for a wait.
func (s *stream) query() (bool, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.unfinished > 0 {
		s.start()
		return false, nil
	}
	return true, s.takeFailure()
}

// takeFailure returns the stream's failure and clears it, unless it is the loss of the device. The caller holds s.mu.
func (s *stream) takeFailure() error {
	err := s.failure
	if err != nil && !errors.Is(err, sdk.ErrDeviceLost) {
		s.failure = nil
	}
	return err
}

// protect runs task, and returns its error or its panic as an error with an [sdk.Code]. A panic, an error with no
// code of its own, and a context's error all become [sdk.ErrWorkFailed].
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

package soft

import (
	"maps"

	"github.com/backplane/backplane/sdk"
)

// clock describes a point in a capture. For each stream, it counts the captured tasks that the point comes after.
type clock map[*stream]int

// capture is a capture in progress. It keeps the tasks of all its streams in one list, in the order of their calls.
// Every wait refers to an earlier call, so a replay that runs the list in order respects all the waits.
//
// Queues.capturing guards the fields.
type capture struct {
	// origin is the stream on which the capture began.
	origin *stream
	tasks  []step
	// members has the current point of each stream in the capture. It is nil once the capture has ended.
	members map[*stream]clock
}

// add appends a task that was queued on s.
func (c *capture) add(s *stream, task step) {
	c.tasks = append(c.tasks, task)
	c.members[s][s]++
}

// mark makes r stand for the point that s has reached in the capture.
func (c *capture) mark(s *stream, r *record) {
	r.capture, r.covers = c, maps.Clone(c.members[s])
}

// captured reports whether s is capturing, and if so calls fn with the capture, while it holds q.capturing.
func (q *Queues) captured(s *stream, fn func(*capture)) bool {
	if s.capture.Load() == nil {
		return false
	}
	q.capturing.Lock()
	defer q.capturing.Unlock()
	c := s.capture.Load()
	if c != nil {
		fn(c)
	}
	return c != nil
}

// join makes s wait for r, a record that was made in a capture. If s is not in that capture yet, it becomes a member.
func (q *Queues) join(s *stream, r *record) error {
	q.capturing.Lock()
	defer q.capturing.Unlock()
	c := r.capture
	switch current := s.capture.Load(); {
	case c.members == nil:
		return sdk.Errorf(sdk.ErrCapture, "the event was recorded in a capture that has ended")
	case current == nil:
		c.members[s] = clock{}
		s.capture.Store(c)
	case current != c:
		return sdk.Errorf(sdk.ErrCapture, "a wait cannot merge two captures")
	}
	for other, n := range r.covers {
		c.members[s][other] = max(c.members[s][other], n)
	}
	return nil
}

// BeginCapture implements [sdk.Capturer].
func (q *Queues) BeginCapture(h sdk.Stream) error {
	q.capturing.Lock()
	defer q.capturing.Unlock()
	s, err := q.live(h, "beginning a capture")
	if err != nil {
		return err
	}
	s.capture.Store(&capture{origin: s, members: map[*stream]clock{s: {}}})
	return nil
}

// EndCapture implements [sdk.Capturer].
func (q *Queues) EndCapture(h sdk.Stream) (sdk.Graph, error) {
	s, err := lookup(&q.streams, h, "stream")
	if err != nil {
		return 0, err
	}
	q.capturing.Lock()
	defer q.capturing.Unlock()
	c := s.capture.Load()
	if c == nil || c.origin != s {
		return 0, sdk.Errorf(sdk.ErrCapture, "no capture began on this stream")
	}
	// The origin must have waited for every task of every member. All members leave the capture either way.
	for member, own := range c.members {
		member.capture.Store(nil)
		if c.members[s][member] < own[member] {
			err = sdk.Errorf(sdk.ErrCapture, "a stream joined the capture and was not waited for")
		}
	}
	tasks := c.tasks
	c.members, c.tasks = nil, nil
	if err != nil {
		return 0, err
	}
	return q.graphs.Add(tasks), nil
}

// LaunchGraph implements [sdk.Capturer].
func (q *Queues) LaunchGraph(s sdk.Stream, g sdk.Graph) error {
	tasks, err := lookup(&q.graphs, g, "graph")
	if err != nil {
		return err
	}
	return q.Enqueue(s, func() (failure error) {
		for _, task := range tasks {
			failure = sdk.JoinFailures(failure, task.run())
		}
		return failure
	})
}

// DestroyGraph implements [sdk.Capturer].
func (q *Queues) DestroyGraph(g sdk.Graph) error {
	if _, ok := q.graphs.Remove(g); !ok {
		return unknown("graph", uint64(g))
	}
	return nil
}

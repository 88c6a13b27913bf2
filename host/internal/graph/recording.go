package graph

import (
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/host/internal/tape"
	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/sdk"
)

// recording is this package's part in one capture that the host began. It knows the capture's temporaries.
type recording struct {
	capture *order.Capture
	heap    *memory.Heap
	// ownPool serves this capture alone. sharedPool is the pool that the program has named, or nil.
	ownPool, sharedPool *Pool

	// mu guards the fields below, and the state of the capture's temporaries.
	mu lock.Mutex[lock.Temporaries]
	// tentative has the temporaries that are in that state. No more are added once ending is set.
	tentative map[*Temporary]struct{}
	ending    bool
	// withheld has the blocks that a temporary has left, and that no other temporary of this capture may have.
	withheld []poolBlock
	// moves has the temporaries that have settled at another address than their captured work has.
	moves []tape.Move
}

// BeginCapture makes s record its work instead of running it. Temporaries get their memory from pool, or from a pool
// of the capture's own if that is nil. heap is the device memory of the stream's device.
func BeginCapture(s *order.Stream, heap *memory.Heap, pool *Pool) error {
	if pool != nil {
		if err := pool.beginCapture(); err != nil {
			return err
		}
	}
	r := &recording{heap: heap, ownPool: new(Pool), sharedPool: pool, tentative: map[*Temporary]struct{}{}}
	r.capture = order.NewCapture(s, r)
	return r.capture.Begin()
}

// EndCapture ends the capture that began on s, even if it fails to make a graph. The caller closes the graph, and
// has entered the device.
func EndCapture(s *order.Stream) (*Graph, error) {
	r := recordingOn(s)
	if r == nil {
		return nil, order.ErrNoCapture
	}
	moves, refusal := r.settleAll()
	handle, kept, err := r.capture.End(moves, refusal)
	if err != nil {
		return nil, err
	}
	return r.newGraph(handle, kept), nil
}

// recordingOn returns the recording of the capture that began on s, or nil.
func recordingOn(s *order.Stream) *recording {
	r, _ := s.Recorder().(*recording)
	return r
}

// Substitute implements [order.Recorder]. A temporary may be closed long before its graph is, so the graph keeps the
// slab that the temporary is a part of, and not the temporary itself.
func (r *recording) Substitute(a order.Access) order.Access {
	if st, isMemory := a.Owner.(*memory.Storage); isMemory {
		if l, isLease := st.Origin().(*lease); isLease && l.recording == r {
			return memory.Span{Storage: l.slab}.Access(a.Mode)
		}
	}
	return a
}

// Ended implements [order.Recorder]. It gives the pools their blocks back. A temporary is still tentative only if
// the capture has failed. No work will ever write that temporary, so it simply has no memory again.
func (r *recording) Ended() {
	r.mu.Lock()
	r.ending = true
	for t := range r.tentative {
		r.withheld = append(r.withheld, t.leaveLocked())
	}
	for _, b := range r.withheld {
		b.pool.put(b.block)
	}
	r.withheld, r.moves = nil, nil
	r.mu.Unlock()
	r.ownPool.Close()
	if r.sharedPool != nil {
		r.sharedPool.endCapture()
	}
}

// settleAll is the first step in ending the capture. The temporaries that are still open are results or inputs after
// all, so each gets its final memory. settleAll returns every move that the captured work has to follow.
func (r *recording) settleAll() (moves []tape.Move, err error) {
	var open []*Temporary
	r.mu.Lock()
	r.ending = true
	for t := range r.tentative {
		if t.refs.TryRetain() {
			open = append(open, t)
		}
	}
	r.mu.Unlock()
	for _, t := range open {
		if err == nil {
			err = t.Bind(Use{})
		}
		t.Release()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.moves, err
}

// pool returns the pool from which temporaries get their memory now. A buffer can leave a shared pool only by a
// move, so the shared pool serves only while the capture can be recorded a second time.
func (r *recording) pool() *Pool {
	if r.sharedPool != nil && r.capture.Repeatable() {
		return r.sharedPool
	}
	return r.ownPool
}

// alloc takes memory from the cache of the stream where the capture began. A temporary can outlive that stream, and
// then the default stream's cache serves.
func (r *recording) alloc(size int64) (*memory.Storage, error) {
	s := r.capture.Root
	if !s.IsOpen() {
		s = s.Device.Default
	}
	return r.heap.Alloc(s, size, sdk.AllocOptions{})
}

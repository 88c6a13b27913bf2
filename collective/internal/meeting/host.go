package meeting

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/backplane/backplane/sdk"
)

// room is rank 0's side of one meeting.
type room struct {
	size int
	// full is closed when all ranks have come, and over when the outcome is known.
	full, over chan struct{}
	outcome    outcome
	ending     sync.Once
	// answering counts the ranks that have entered, and have not had their answer.
	answering sync.WaitGroup

	// mu guards present, which has the ranks that are waiting, and left, which has those that gave up or died.
	mu            sync.Mutex
	present, left map[int]bool
}

func (p Place) host(ctx context.Context, g Guest, newID func() (sdk.GroupID, error)) outcome {
	start, job := time.Now(), p.Job
	if p.Store && job.Secret == "" {
		job.Secret = rand.Text()
	}
	credentials, err := job.credentials()
	if err != nil {
		return failure(sdk.ErrUnavailable, "rank 0 has no key: %v", err)
	}
	listener, err := p.listen(ctx, job)
	if errors.Is(err, syscall.EADDRINUSE) {
		asking, cancel := context.WithTimeout(ctx, brief)
		defer cancel()
		// If another rank 0 of this job has the port, it says so, and ends its own meeting too.
		if o, _ := knock(asking, p.Address, credentials, g); o.Code == sdk.ErrInvalidArgument {
			return o
		}
	}
	if errors.Is(err, sdk.ErrInvalidArgument) {
		return failure(sdk.ErrInvalidArgument, "%v", sdk.AsError(err).Err)
	} else if err != nil {
		return failure(sdk.ErrUnavailable, "rank 0 cannot listen for the others at %s: %v", p.Address, err)
	}
	r := &room{size: g.Size, full: make(chan struct{}), over: make(chan struct{}), present: map[int]bool{0: true}, left: map[int]bool{}}
	open, closeDoors := context.WithCancel(context.WithoutCancel(ctx))
	defer closeDoors()
	go r.admit(open, tls.NewListener(listener, credentials))

	select {
	case <-r.full:
		id, err := newID()
		if err != nil {
			r.end(failure(sdk.AsError(err).Code, "rank 0 has no id for the group: %v", err))
		}
		r.end(outcome{ID: id})
	case <-ctx.Done():
		o := r.missing("before rank 0's timeout or cancellation, after", time.Since(start))
		o.Message += p.describe(listener)
		r.end(o)
	case <-r.over:
	}
	_ = listener.Close() // A guest that got no answer tries again, or gives up.
	if p.Store {
		leaving, cancel := context.WithTimeout(open, brief)
		defer cancel()
		_ = p.publish(leaving, notice{}) // Guests would only try the old port, in vain.
	}
	return r.awaitAnswers()
}

// awaitAnswers returns the outcome of a meeting that is over, once all who entered have been told.
func (r *room) awaitAnswers() outcome {
	defer r.answering.Wait()
	r.mu.Lock() // It waits out a rank that is entering. No other can enter after it.
	defer r.mu.Unlock()
	return r.outcome
}

// describe says where rank 0 has listened, for the error of a meeting to which a rank did not come.
func (p Place) describe(listener net.Listener) string {
	if isLoopback(hostOf(listener.Addr())) && !isLoopbackByName(p.Address) {
		return fmt.Sprintf(". Here %s means %v, which other machines cannot reach; if the job has some, give it rank 0's IP address",
			p.Address, listener.Addr())
	}
	return fmt.Sprint(". Rank 0 listened at ", listener.Addr())
}

// listen listens on one address, and tells the store of it if there is one.
func (p Place) listen(ctx context.Context, job Job) (net.Listener, error) {
	host, port, _ := net.SplitHostPort(p.Address) // Attend has checked it.
	if !p.Store {
		return listenAt(ctx, net.JoinHostPort(cmp.Or(p.Listen, host), port), job)
	}
	host, err := p.addressTowardStore(ctx)
	if err != nil {
		return nil, err
	}
	listener, err := listenAt(ctx, net.JoinHostPort(cmp.Or(p.Listen, host), "0"), job)
	if err != nil {
		return nil, err
	}
	n := notice{Address: listener.Addr().String()}
	if p.Job.Secret == "" {
		n.Secret = job.Secret
	}
	if err := p.publish(ctx, n); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// admit serves each client on a goroutine of its own, so that a stray one holds up nobody. It returns when the
// listener is closed, and the connections are closed when ctx ends.
func (r *room) admit(ctx context.Context, listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(retryPause) // Stray clients may have taken all descriptors, until greetingLimit ends them.
			continue
		}
		go func() {
			defer conn.Close()
			defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
			r.serve(conn)
		}()
	}
}

// end settles the outcome, unless that has been done.
func (r *room) end(o outcome) {
	r.ending.Do(func() {
		r.outcome = o
		close(r.over)
	})
}

// serve turns a client away without a word unless it is a rank of the job.
func (r *room) serve(conn net.Conn) {
	var g Guest
	err := cmp.Or(conn.SetDeadline(time.Now().Add(greetingLimit)), receive(conn, &g), conn.SetDeadline(time.Time{}))
	if err != nil || g.Rank < 0 || g.Rank >= g.Size || !r.enter(g) {
		return
	}
	defer r.answering.Done()
	gone := make(chan struct{})
	go func() {
		_, _ = io.Copy(io.Discard, conn) // A guest sends nothing more, so this returns when it hangs up.
		close(gone)
	}()
	var o outcome
	select {
	case <-r.over:
		o = r.outcome
	case <-time.After(g.Patience):
		o = r.missing("within the timeout of", g.Patience)
	case <-gone:
		o = failure(sdk.ErrUnavailable, "rank %d has hung up", g.Rank)
	}
	if !r.leave(g) {
		<-r.over
		o = r.outcome
	}
	_, _ = conn.SetWriteDeadline(time.Now().Add(brief)), json.NewEncoder(conn).Encode(o) // They fail only if the guest has gone.
}

// enter ends the meeting for all if g shows that the ranks were set up wrongly. It reports false if the meeting
// was over already, and otherwise the caller owes g an answer.
func (r *room) enter(g Guest) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case <-r.over:
		return false
	default:
		r.answering.Add(1)
	}
	switch {
	case g.Size != r.size:
		r.end(failure(sdk.ErrInvalidArgument, "the ranks disagree on the group's size: rank 0 has %d, and a rank %d has %d",
			r.size, g.Rank, g.Size))
	case r.present[g.Rank]:
		r.end(failure(sdk.ErrInvalidArgument, "rank %d was given twice", g.Rank))
	default:
		r.present[g.Rank] = true
		if len(r.present) == r.size {
			close(r.full)
		}
	}
	return true
}

// leave makes room for g to come again, as after a restart. It reports false if it is too late, since all have come.
func (r *room) leave(g Guest) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	select {
	case <-r.over:
		return false
	case <-r.full:
		return false
	default:
		delete(r.present, g.Rank)
		r.left[g.Rank] = true
		return true
	}
}

// missing blames a rank that has left only if all have come, since it may have tired of waiting for the others.
func (r *room) missing(when string, waited time.Duration) outcome {
	r.mu.Lock()
	defer r.mu.Unlock()
	who, what := r.nameLocked(func(rank int) bool { return !r.present[rank] && !r.left[rank] }), "did not come to"
	if who == "" {
		who, what = r.nameLocked(func(rank int) bool { return !r.present[rank] }), "left, and did not come back to"
	}
	return failure(sdk.ErrUnavailable, "%s %s a group of %d %s %v", who, what, r.size, when, waited.Round(time.Millisecond))
}

// nameLocked names the first few ranks that match, if any.
func (r *room) nameLocked(match func(rank int) bool) string {
	const mostNamed = 8
	var ranks []int
	for rank := 0; rank < r.size && len(ranks) <= mostNamed; rank++ {
		if match(rank) {
			ranks = append(ranks, rank)
		}
	}
	switch {
	case len(ranks) == 0:
		return ""
	case len(ranks) == 1:
		return fmt.Sprint("rank ", ranks[0])
	case len(ranks) > mostNamed:
		return fmt.Sprintf("ranks %v and more", ranks[:mostNamed])
	}
	return fmt.Sprint("ranks ", ranks)
}

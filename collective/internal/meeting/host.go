package meeting

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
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

	// mu guards present, which has the ranks that are waiting, and left, which has those that gave up or died.
	mu            sync.Mutex
	present, left map[int]bool
}

func (p Place) host(ctx context.Context, g Guest, newID func() (sdk.GroupID, error)) outcome {
	start := time.Now()
	listener, err := p.listen(ctx)
	if errors.Is(err, syscall.EADDRINUSE) {
		asking, cancel := context.WithTimeout(ctx, brief)
		defer cancel()
		// If another rank 0 has the port, it says so, and ends its own meeting too.
		if o, _ := post(asking, p.Address, g); o.Code == sdk.ErrInvalidArgument {
			return o
		}
	}
	if err != nil {
		return failure(sdk.ErrUnavailable, "rank 0 cannot listen for the others at %s: %v", p.Address, err)
	}
	r := &room{size: g.Size, full: make(chan struct{}), over: make(chan struct{}), present: map[int]bool{0: true}, left: map[int]bool{}}
	routes := http.NewServeMux()
	routes.Handle("POST "+path, http.MaxBytesHandler(r, 1<<10))
	server := &http.Server{Handler: routes, ReadHeaderTimeout: g.Patience}
	go server.Serve(listener) //nolint:errcheck // It ends at the Close below.

	select {
	case <-r.full:
		id, err := newID()
		if err != nil {
			r.end(failure(sdk.AsError(err).Code, "rank 0 has no id for the group: %v", err))
		}
		r.end(outcome{ID: id})
	case <-ctx.Done():
		r.end(r.missing("before rank 0's timeout or cancellation, after", time.Since(start)))
	case <-r.over:
	}
	answering, cancel := context.WithTimeout(context.WithoutCancel(ctx), brief)
	defer cancel()
	if p.Store {
		_ = p.publish(answering, "") // Guests would only try the old port, in vain.
	}
	_, _, _ = server.Shutdown(answering), server.Close(), listener.Close() // A guest that got no answer tries again, or gives up.
	return r.outcome
}

// listen takes only loopback if the address is plainly that. Any other name may be that of a load
// balancer, or mean loopback on this machine alone, so it takes all interfaces.
func (p Place) listen(ctx context.Context) (net.Listener, error) {
	host, port, _ := net.SplitHostPort(p.Address) // Attend has checked it.
	if host != "localhost" && !net.ParseIP(host).IsLoopback() {
		host = ""
	}
	if p.Store {
		port = "0"
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", net.JoinHostPort(host, port))
	if err != nil || !p.Store {
		return listener, err
	}
	_, port, _ = net.SplitHostPort(listener.Addr().String())
	if err := p.publish(ctx, port); err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

// end settles the outcome, unless that has been done.
func (r *room) end(o outcome) {
	r.ending.Do(func() {
		r.outcome = o
		close(r.over)
	})
}

func (r *room) ServeHTTP(w http.ResponseWriter, request *http.Request) {
	var g Guest
	if err := json.NewDecoder(request.Body).Decode(&g); err != nil || g.Rank < 0 || g.Rank >= g.Size {
		http.Error(w, "that is no rank", http.StatusBadRequest)
		return
	}
	w.Header().Set("Server", path)
	r.enter(g)
	var o outcome
	select {
	case <-r.over:
		o = r.outcome
	case <-time.After(g.Patience):
		o = r.missing("within the timeout of", g.Patience)
	case <-request.Context().Done():
	}
	if !r.leave(g) {
		<-r.over
		o = r.outcome
	}
	if request.Context().Err() == nil {
		_ = json.NewEncoder(w).Encode(o) // It fails only if the guest has gone.
	}
}

// enter ends the meeting for all if g shows that the ranks were set up wrongly.
func (r *room) enter(g Guest) {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case g.Size != r.size:
		r.end(failure(sdk.ErrInvalidArgument, "the ranks disagree on the group's size: rank 0 has %d, and a rank %d has %d", r.size, g.Rank, g.Size))
	case r.present[g.Rank]:
		r.end(failure(sdk.ErrInvalidArgument, "rank %d was given twice", g.Rank))
	default:
		if r.present[g.Rank] = true; len(r.present) == r.size {
			close(r.full)
		}
	}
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

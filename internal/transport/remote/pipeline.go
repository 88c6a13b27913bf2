package remote

import (
	"context"
	"sync"

	"google.golang.org/grpc"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/transport/wire"
	"github.com/backplane/backplane/sdk/proto"
)

// lane carries commands, in order, and the queries and waits that follow them.
// Commands are passed by value to keep them off the heap.
type lane interface {
	// submit blocks only while too many commands are waiting.
	submit(c wire.Command) error
	// flush blocks until the commands submitted so far have been issued.
	flush(ctx context.Context) error
	// ask runs a query or a wait after those commands.
	ask(ctx context.Context, op wire.Op, handle uint64) (done bool, err error)
	// settle blocks until the waits that were given up have left the backend, where it can tell.
	settle() error
	progress() (submitted, issued uint64)
	// close wakes every waiter, once the client has ended.
	close()
}

const (
	maxUnissued = 1 << 14
	// A full batch of the longest launches stays under gRPC's usual 4 MiB.
	maxBatch = 1024
)

// pipeline is the lane over the Submit stream. The stream also brings callbacks,
// so it is open beside a ring too.
type pipeline struct {
	client *Client
	stream grpc.BidiStreamingClient[proto.Commands, proto.Progress]
	kick   chan struct{}

	mu                sync.Mutex
	unsent            []*proto.Command
	submitted, issued uint64
	// moved is closed and replaced whenever issued grows.
	moved chan struct{}
}

func newPipeline(c *Client) (*pipeline, error) {
	stream, err := c.rpc.Submit(c.ctx)
	if err != nil {
		return nil, err
	}
	p := &pipeline{client: c, stream: stream, kick: make(chan struct{}, 1), moved: make(chan struct{})}
	c.workers.Go(p.send)
	c.workers.Go(p.receive)
	return p, nil
}

func (p *pipeline) submit(c wire.Command) error {
	submitted, _ := p.progress()
	if err := p.awaitIssued(context.Background(), max(submitted, maxUnissued)-maxUnissued); err != nil {
		return err
	}
	m := c.Proto()
	p.mu.Lock()
	p.unsent = append(p.unsent, m)
	p.submitted++
	p.mu.Unlock()
	select {
	case p.kick <- struct{}{}:
	default:
	}
	return nil
}

// send batches whatever has piled up while the last message was on its way.
func (p *pipeline) send() {
	for {
		select {
		case <-p.kick:
		case <-p.client.ctx.Done():
			return
		}
		p.mu.Lock()
		unsent := p.unsent
		p.unsent = nil
		p.mu.Unlock()
		for len(unsent) > 0 {
			n := batchLength(unsent)
			if p.stream.Send(&proto.Commands{Commands: unsent[:n]}) != nil {
				return // receive gets the reason.
			}
			unsent = unsent[n:]
		}
	}
}

func batchLength(commands []*proto.Command) (n int) {
	for payload := 0; n < min(len(commands), maxBatch) && payload < wire.MaxInline; n++ {
		payload += len(commands[n].GetCall().GetPayload())
	}
	return n
}

func (p *pipeline) receive() {
	c := p.client
	for {
		m, err := p.stream.Recv()
		if err != nil {
			_ = c.broken(err) // Calls report it.
			return
		}
		p.mu.Lock()
		honest := m.GetIssued() <= p.submitted
		if honest && m.GetIssued() > p.issued {
			close(p.moved)
			p.issued, p.moved = m.GetIssued(), make(chan struct{})
		}
		p.mu.Unlock()
		if !honest {
			_ = c.lose(driver.Crash, 0, "it claims to have issued commands that were never sent")
		}
		for _, id := range m.GetCallbacks() {
			if fn, ok := c.callbacks.Remove(id); ok {
				go func() {
					fn()
					_, _ = call(c, c.rpc.FinishCallback, &proto.Handle{Handle: id}) // Only a lost plugin fails it.
				}()
			}
		}
	}
}

func (p *pipeline) awaitIssued(ctx context.Context, n uint64) error {
	for {
		p.mu.Lock()
		issued, moved := p.issued, p.moved
		p.mu.Unlock()
		if err := p.client.Err(); err != nil || issued >= n {
			return err
		}
		select {
		case <-moved:
		case <-p.client.ctx.Done():
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (p *pipeline) flush(ctx context.Context) error {
	submitted, _ := p.progress()
	return p.awaitIssued(ctx, submitted)
}

func (p *pipeline) ask(ctx context.Context, op wire.Op, handle uint64) (bool, error) {
	c := p.client
	if op == wire.OpSyncStream || op == wire.OpSyncEvent {
		method := c.rpc.SyncStream
		if op == wire.OpSyncEvent {
			method = c.rpc.SyncEvent
		}
		if err := c.lane.flush(ctx); err != nil {
			return false, err
		}
		req := &proto.SyncRequest{Handle: handle, Patient: ctx.Done() == nil, Call: c.callID(ctx)}
		lasting, end := c.interruptible(ctx, req.GetCall(), mayCancel)
		defer end()
		_, err := method(lasting, req)
		return err == nil, err
	}
	method := c.rpc.QueryStream
	if op == wire.OpQueryEvent {
		method = c.rpc.QueryEvent
	}
	resp, err := ordered(c, method, &proto.Handle{Handle: handle})
	return resp.GetDone() || (err != nil && c.Err() == nil), err
}

// settle leaves it to the plugin, since a gRPC call that had to be canceled gets no answer.
func (*pipeline) settle() error { return nil }

func (p *pipeline) progress() (submitted, issued uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.submitted, p.issued
}

func (*pipeline) close() {}

package serve

import (
	"context"

	"github.com/backplane/backplane/sdk/proto"
)

// interruptible returns the context that the backend gets for the call which the host has named id. It ends with ctx, and also
// on Interrupt, after which the host still hears the answer. The caller calls end when the backend has returned.
func (s *server) interruptible(ctx context.Context, id uint64) (limit context.Context, end func()) {
	if id == 0 {
		return ctx, func() {}
	}
	limit, interrupt := context.WithCancel(ctx)
	s.interrupts.Put(id, interrupt)
	return limit, func() {
		s.interrupts.Remove(id)
		interrupt()
	}
}

func (s *server) Interrupt(_ context.Context, req *proto.Handle) (*proto.Empty, error) {
	if interrupt, running := s.interrupts.Get(req.GetHandle()); running {
		interrupt()
	}
	return empty, nil
}

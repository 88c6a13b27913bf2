package remote

import (
	"context"
	"time"

	"github.com/backplane/backplane/internal/base/awake"
	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/sdk/proto"
)

// lastResort says what becomes of a call that does not answer when it is interrupted.
type lastResort bool

const (
	// mayCancel cancels the gRPC call, so that a backend which ignores its context does not hold the caller.
	mayCancel lastResort = true
	// neverCancel is for a write, which would otherwise overtake the caller's later work.
	neverCancel lastResort = false
)

// callID returns a new name for a call that lasts as long as ctx allows, or zero if the call will not be interrupted.
func (c *Client) callID(ctx context.Context) uint64 {
	if ctx.Done() == nil || !c.interrupts {
		return 0
	}
	return handle.Next()
}

// callerKey finds the caller's own context in one that interruptible has returned.
type callerKey struct{}

// interruptible returns the gRPC context for the call named id, which may take a stream's failure. The caller calls end when
// the call has returned.
//
// A stream reports a failure once, and gRPC drops the answer of a canceled call. So when ctx ends, the call goes on, and the
// plugin is asked to end the backend's context instead. The caller then gets what a linked backend would have returned.
func (c *Client) interruptible(ctx context.Context, id uint64, resort lastResort) (lasting context.Context, end func()) {
	switch {
	case id != 0:
	case resort == mayCancel:
		return ctx, func() {}
	default:
		return context.WithoutCancel(ctx), func() {}
	}
	lasting, cancel := context.WithCancel(context.WithValue(context.WithoutCancel(ctx), callerKey{}, ctx))
	stop := context.AfterFunc(ctx, func() {
		c.interrupt(lasting, id)
		if resort == mayCancel {
			cancel()
		}
	})
	return lasting, func() {
		stop()
		cancel()
	}
}

// interrupt blocks until the call has answered, which ends lasting, or has had a fifth of the heartbeat's time to do so.
// The request is repeated because it may overtake the call itself.
func (c *Client) interrupt(lasting context.Context, id uint64) {
	ctx, cancel := awake.WithTimeout(lasting, c.config.Heartbeat/5, nil)
	defer cancel()
	for pause := time.Millisecond; ; pause *= 2 {
		if _, err := c.rpc.Interrupt(ctx, &proto.Handle{Handle: id}); err != nil {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-time.After(pause):
		}
	}
}

// interruption returns the error of the caller's own context if interruptible has made ctx, and otherwise nil.
func interruption(ctx context.Context) error {
	if caller, ok := ctx.Value(callerKey{}).(context.Context); ok {
		return caller.Err()
	}
	return nil
}

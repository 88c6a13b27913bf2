package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"

	"github.com/backplane/backplane/internal/base/awake"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/transport/wire"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

// A connection breaks a moment before its process can be reaped. The exit status
// is the better explanation, so it is waited for this long.
const exitPatience = 300 * time.Millisecond

// Lost implements driver.Supervised.
func (c *Client) Lost() <-chan struct{} { return c.ctx.Done() }

// Exited implements driver.Supervised.
func (c *Client) Exited() <-chan struct{} { return c.process.exited }

// Kill implements driver.Supervised.
func (c *Client) Kill(cause driver.Cause, why string) { _ = c.lose(cause, 0, why) } // Calls report it.

// Err implements driver.Supervised.
func (c *Client) Err() error {
	if cause := c.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}

func (c *Client) end(cause error) bool {
	first := c.cause.CompareAndSwap(nil, &cause)
	c.cancel()
	return first
}

// lose gives the plugin up, and returns the error that every call now gives.
func (c *Client) lose(cause driver.Cause, vendorCode int64, why string) error {
	if c.Err() == nil {
		loss := &driver.Loss{Cause: cause, Err: fmt.Errorf("plugin %s: %s%s", c.config.Path, why, c.process.output.quote())}
		if c.end(&sdk.Error{Code: sdk.ErrDeviceLost, VendorCode: vendorCode, Err: loss}) {
			c.process.kill()
		}
	}
	return c.Err()
}

func (c *Client) exitsWithin(d time.Duration) bool {
	select {
	case <-c.process.exited:
	case <-c.ctx.Done():
	case <-time.After(d):
	}
	select { // The exit also ends the context, and a select picks either.
	case <-c.process.exited:
		return true
	default:
		return false
	}
}

// broken is lose for a failure of the transport.
func (c *Client) broken(err error) error {
	if c.exitsWithin(exitPatience) {
		return c.lose(driver.Crash, 0, "it died: "+c.process.status)
	}
	return c.lose(driver.Crash, 0, fmt.Sprintf("the connection broke: %v", err))
}

// checked gives the plugin up if its own error says that the device is lost.
func (c *Client) checked(err error) error {
	if !errors.Is(err, sdk.ErrDeviceLost) {
		return err
	}
	_, vendorCode, message := wire.Flatten(sdk.Blame(err, 0)) // All work is lost, so tickets mean nothing.
	return c.lose(driver.Fault, vendorCode, message)
}

func (c *Client) intercept(
	ctx context.Context, method string, req, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption,
) error {
	var trailer metadata.MD
	err := invoke(ctx, method, req, reply, conn, append(opts, grpc.Trailer(&trailer))...)
	switch own := wire.ErrorOf(err, trailer); {
	case err == nil:
		return nil
	case c.Err() != nil:
		return c.Err()
	case own != nil && !errors.Is(own, sdk.ErrCanceled):
		return c.checked(own)
	case own != nil && interruption(ctx) != nil:
		return interruption(ctx)
	}
	// The plugin may see a deadline pass a moment before this process does.
	if deadline, ok := ctx.Deadline(); ok && time.Until(deadline) < 10*time.Millisecond {
		<-ctx.Done()
	}
	if ctx.Err() != nil {
		return cmp.Or(interruption(ctx), ctx.Err())
	}
	return c.broken(err)
}

type rpc[Req, Resp any] func(context.Context, *Req, ...grpc.CallOption) (*Resp, error)

var errHung = errors.New("the call hung")

// call makes a call that should not wait for queued work, and gives the plugin up
// if it does not answer.
func call[Req, Resp any](c *Client, method rpc[Req, Resp], req *Req) (*Resp, error) {
	ctx, cancel := awake.WithTimeout(c.ctx, c.config.Stall, errHung)
	defer cancel()
	resp, err := method(ctx, req)
	if err != nil && errors.Is(context.Cause(ctx), errHung) {
		return nil, c.lose(driver.Unresponsive, 0, fmt.Sprintf("a call hung for %v", c.config.Stall))
	}
	return resp, err
}

// ordered is call, after the commands submitted so far.
func ordered[Req, Resp any](c *Client, method rpc[Req, Resp], req *Req) (*Resp, error) {
	if err := c.lane.flush(context.Background()); err != nil {
		return nil, err
	}
	return call(c, method, req)
}

// supervise notices an exit, a process that does not answer, and a driver that
// takes no more commands.
func (c *Client) supervise() {
	c.workers.Go(func() {
		<-c.process.exited
		_ = c.lose(driver.Crash, 0, "it died: "+c.process.status) // Calls report it.
	})
	period := max(min(c.config.Heartbeat, c.config.Stall)/5, 1)
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	var lastIssued uint64
	var stalled time.Duration // It counts ticks, of which a suspended process misses all but one.
	for c.Err() == nil {
		select {
		case <-c.ctx.Done():
			return
		case <-ticker.C:
		}
		if !c.answers() {
			_ = c.lose(driver.Unresponsive, 0, fmt.Sprintf("it did not answer for %v", c.config.Heartbeat))
		}
		if submitted, issued := c.lane.progress(); issued >= submitted || issued != lastIssued {
			lastIssued, stalled = issued, 0
			continue
		}
		stalled += period
		if stalled > c.config.Stall {
			_ = c.lose(driver.Unresponsive, 0, fmt.Sprintf("it issued no command for %v", c.config.Stall))
		}
	}
}

// answers tries twice, since a ping also times out if this process was suspended.
func (c *Client) answers() bool {
	for range 2 {
		ctx, cancel := context.WithTimeout(c.ctx, c.config.Heartbeat/2)
		_, err := c.rpc.Ping(ctx, &proto.Empty{})
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			return true
		}
	}
	return false
}

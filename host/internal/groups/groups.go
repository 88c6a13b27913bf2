// Package groups lets a device close while one of its collectives is waiting for a peer.
//
// Closing a device waits for its queued work. A collective whose peer has gone would never finish, so the backend is
// first asked to give such collectives up.
package groups

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// patience is how long a collective may still wait for a peer once its device is closing.
const patience = 3 * time.Second

// Closer ends the groups of one device. The zero Closer is ready.
type Closer struct {
	// used is set once the program has called the extension for collectives. Until then, closing calls no backend.
	used atomic.Bool
	// ended is made by Begin. It receives the failure of any work that was given up, and is then closed.
	ended chan error
}

// Observe tells the Closer of a blocking call that the program is about to make.
func (c *Closer) Observe(op *sdk.Operation) {
	if op.Extension == sdk.ExtCollective {
		c.used.Store(true)
	}
}

// Begin asks the backend of d, which is shutting down, to give up the collectives that wait too long. It does not block.
func (c *Closer) Begin(d *order.Device) {
	c.ended = make(chan error, 1)
	number, err := driver.Find(d.Info.Operations, &sdk.OpCloseGroups.Operation)
	if err != nil || !c.used.Load() || errors.Is(d.Instance.Err(), sdk.ErrDeviceLost) {
		close(c.ended)
		return
	}
	go func() {
		defer close(c.ended)
		call := sdk.Call{Op: &d.Info.Operations[number], Payload: plain.Bytes(new(patience))}
		if err := d.Driver.Invoke(context.Background(), &call); errors.Is(err, sdk.ErrWorkFailed) {
			c.ended <- d.Fail("close", err)
		}
	}()
}

// Wait blocks until the backend has answered Begin, and returns the failure of any work that it gave up.
func (c *Closer) Wait(ctx context.Context) error {
	select {
	case err := <-c.ended:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

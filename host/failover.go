package host

import (
	"context"

	"github.com/backplane/backplane/host/internal/failover"
	"github.com/backplane/backplane/host/internal/supervise"
	"github.com/backplane/backplane/sdk"
)

// Failover keeps what a program has set up on a device, a T, across losses of that device. After a loss it
// makes a new T in the background, with the function that made the first. With a spare it does so ahead of the loss.
type Failover[T any] struct {
	// first is the device that it began with, and may be long lost.
	first  *Device
	keeper *failover.Keeper[T]
}

// FailoverOptions qualifies a [Failover]. Nil means the defaults.
type FailoverOptions struct {
	// Spare keeps a second plugin process ready. A spare uses memory of its own, for its context and for whatever
	// prepare allocates, and shares durable memory. The device must be isolated. One backend's failovers share a spare.
	Spare bool
}

// NewFailover calls prepare for d, and blocks meanwhile. The caller closes the result.
//
// prepare loads modules, opens libraries, attaches durable memory and captures graphs. It runs again for
// each successor of d, never twice at once. Those calls are made on another goroutine, beside the program's
// work. Their context has the values of ctx, and prepare must return when it ends: see [Timeouts.Prepare]. A spare
// is ready once the work that prepare queued there has finished.
//
// A T that [Failover.Current] has returned is the caller's. If a later T is never returned, and is
// an [io.Closer], it is closed.
func NewFailover[T any](ctx context.Context, d *Device, prepare func(context.Context, *Device) (T, error), opts *FailoverOptions) (*Failover[T], error) {
	switch {
	case d == nil || d.core == nil:
		return nil, errNil("device")
	case prepare == nil:
		return nil, errNil("function")
	case d.IsSpare():
		return nil, d.fail("failover", sdk.Errorf(sdk.ErrInvalidArgument, "the device is a spare"))
	}
	spare := opts != nil && opts.Spare
	if spare {
		if err := d.needIsolation("have a spare"); err != nil {
			return nil, d.fail("failover", err)
		}
	}
	value, err := prepare(ctx, d)
	if err != nil {
		return nil, err
	}
	keeper := failover.Keep(ctx, d.core.Instance, value, failover.Config[T]{
		Spare: spare,
		Limit: d.runtime.timeouts.Prepare,
		Prepare: func(ctx context.Context, inst *supervise.Instance) (none T, _ error) {
			successor, err := d.successorIn(ctx, inst)
			if err != nil {
				return none, err
			}
			return prepare(ctx, successor)
		},
		Settle: func(ctx context.Context, inst *supervise.Instance) error {
			return inst.Opened(d.info.Ordinal).(opened).public.Synchronize(ctx)
		},
	})
	return &Failover[T]{d, keeper}, nil
}

// successorIn opens the same hardware as d in a later instance of its backend.
func (d *Device) successorIn(ctx context.Context, inst *supervise.Instance) (*Device, error) {
	was := &d.info
	if devices := inst.Info.Devices; was.Ordinal >= len(devices) || devices[was.Ordinal].UUID != was.UUID {
		return nil, sdk.Errorf(sdk.ErrNotFound, "the new plugin does not have the device %q as %s", was.UUID, was.Name)
	}
	return d.runtime.open(ctx, inst, was.Ordinal)
}

// IsSpare reports whether the device stands by for another. The function that prepares it then leaves out
// whatever writes durable memory.
func (d *Device) IsSpare() bool { return d.core.Instance.IsSpare() }

// Current returns the T of the live device. That is the same one, at once, until the device is lost. Current
// then blocks until the spare has taken over, or else until a new plugin has started and been prepared;
// [Health.LastFallback] says why. If ctx ends first, the recovery goes on. Work is never replayed.
//
// A plugin that dies or hangs while it starts or is prepared is tried again a few times, and then Current gives
// [sdk.ErrUnavailable]. An error of prepare is returned as it is. After either, the next call begins another recovery.
func (f *Failover[T]) Current(ctx context.Context) (T, error) {
	value, err := f.keeper.Current(ctx)
	if err != nil {
		err = f.first.runtime.explain(ctx, err)
	}
	return value, err
}

// WaitSpare blocks until a spare is ready. If the latest did not start or could not be prepared, it
// returns why, with [sdk.ErrUnavailable]. More are tried in the background, and until one is ready a loss
// means a cold start.
func (f *Failover[T]) WaitSpare(ctx context.Context) error { return f.keeper.WaitSpare(ctx) }

// Close stops the spare and any recovery, and blocks until a call of prepare has returned. The live device stays open.
func (f *Failover[T]) Close() error {
	if f == nil || f.keeper == nil {
		return errNil("failover")
	}
	return f.keeper.Close()
}

package host

import (
	"context"

	"github.com/backplane/backplane/host/internal/failover"
	"github.com/backplane/backplane/host/internal/supervise"
	"github.com/backplane/backplane/sdk"
)

// Failover keeps a device set up across losses. T is whatever the program makes when it sets a device up, such as a
// struct with its kernels, buffers and graphs. After a loss, the Failover makes a new T in the background, with the
// function that made the first. With a spare, which is a second plugin process, it makes the new T before the loss.
type Failover[T any] struct {
	// first is the device that the Failover began with. It may have been lost long ago.
	first  *Device
	keeper *failover.Keeper[T]
}

// FailoverOptions qualifies a [Failover]. Nil means the defaults.
type FailoverOptions struct {
	// Spare keeps a second plugin process ready to take over. The device must be isolated. A spare uses device memory
	// of its own, for its driver context and for whatever prepare allocates. Durable memory is shared with the device
	// that serves. All failovers of one backend share one spare.
	Spare bool
}

// NewFailover calls prepare for d, and blocks meanwhile. The caller closes the result.
//
// prepare loads modules, opens libraries, attaches durable memory and captures graphs. It is called again for each
// device that follows d, but never twice at once. Those later calls run on another goroutine, beside the program's own
// work. Their context has the values of ctx, and prepare must return when that context ends: see [Timeouts.Prepare]. A
// spare is ready once the work that prepare has queued on it has finished.
//
// A T that [Failover.Current] has returned belongs to the caller. If a later T is never returned and is an [io.Closer],
// the Failover closes it.
func NewFailover[T any](ctx context.Context, d *Device, prepare func(context.Context, *Device) (T, error),
	opts *FailoverOptions) (*Failover[T], error) {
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
		WaitPrepared: func(ctx context.Context, inst *supervise.Instance) error {
			return inst.Opened(d.info.Ordinal).(opened).public.Synchronize(ctx)
		},
	})
	return &Failover[T]{d, keeper}, nil
}

// successorIn opens the same hardware as d in a later instance of d's backend.
func (d *Device) successorIn(ctx context.Context, inst *supervise.Instance) (*Device, error) {
	was := &d.info
	if devices := inst.Info.Devices; was.Ordinal >= len(devices) || devices[was.Ordinal].UUID != was.UUID {
		return nil, sdk.Errorf(sdk.ErrNotFound, "the new plugin does not have the device %q as %s", was.UUID, was.Name)
	}
	return d.runtime.open(ctx, inst, was.Ordinal)
}

// IsSpare reports whether the device stands by for another. The function that prepares a device asks this, and on a
// spare leaves out whatever would write durable memory. That function is not called again at the takeover, so the
// program makes any such writes after [Failover.Current] has returned.
func (d *Device) IsSpare() bool { return d.core.Instance.IsSpare() }

// Current returns the T of the device that is alive. Until that device is lost, Current returns the same T at once.
//
// After a loss, Current blocks until the spare has taken over. If there is no spare that is ready, it blocks until a
// new plugin has started and has been prepared, and [Health.LastFallback] says why. If ctx ends first, the recovery
// goes on in the background. Work that was queued on the lost device is never run again.
//
// A plugin that dies or hangs while it starts or is prepared is tried again a few times, and then Current gives
// [sdk.ErrUnavailable]. If prepare returns an error, Current returns that error. In both cases the next call begins
// another recovery.
// A plugin that did not start is not tried again for two seconds, and Current gives the same error meanwhile.
func (f *Failover[T]) Current(ctx context.Context) (T, error) {
	value, err := f.keeper.Current(ctx)
	if err != nil {
		err = f.first.runtime.explain(ctx, err)
	}
	return value, err
}

// WaitSpare blocks until a spare is ready. If the latest spare did not start or could not be prepared, WaitSpare
// returns the reason, with [sdk.ErrUnavailable]. More spares are then tried in the background. Until one is ready, a
// loss means a cold start.
func (f *Failover[T]) WaitSpare(ctx context.Context) error { return f.keeper.WaitSpare(ctx) }

// Close stops the spare and any recovery, and blocks until a running call of prepare has returned. The device that is
// alive stays open.
func (f *Failover[T]) Close() error {
	if f == nil || f.keeper == nil {
		return errNil("failover")
	}
	return f.keeper.Close()
}

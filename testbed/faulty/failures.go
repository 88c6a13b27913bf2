package faulty

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/sdk"
)

// failureBugs lose or misplace an error.
var failureBugs = []Bug{
	blind("finished-peer-event-loses-failure", "A wait for a peer's event that is already complete does not pass on the event's failure.",
		"backend.failure.peer", func(f *hooks, d device) {
			f.waitPeerEvent = func(s sdk.Stream, ordinal int, e sdk.Event) error {
				if peer, ok := f.backend.devices.get(ordinal); ok {
					if done, err := peer.QueryEvent(e); done && err != nil {
						return nil
					}
				}
				return d.WaitPeerEvent(s, ordinal, e)
			}
		}),
	blind("callback-dropped-on-marked-stream", "A callback never runs if it is queued on a stream whose work has already failed.",
		"backend.failure.reported-once", func(f *hooks, d device) {
			f.callback = func(s sdk.Stream, fn func()) error {
				e := must(d.NewEvent(sdk.EventOptions{}))
				defer func() { _ = d.DestroyEvent(e) }()
				if !capturing(d, s) && d.RecordEvent(e, s) == nil {
					ctx, cancel := context.WithTimeout(context.Background(), time.Millisecond)
					defer cancel()
					if errors.Is(d.SyncEvent(ctx, e), sdk.ErrWorkFailed) {
						return nil
					}
				}
				return d.Callback(s, fn)
			}
		}),
	blind("new-stream-inherits-failure", "The unreported failure of a destroyed stream marks the next stream that is made.",
		"backend.failure.kept", func(f *hooks, d device) {
			spare := make(pool[sdk.Stream], 1)
			f.destroyStream = func(s sdk.Stream) error {
				if done, err := peek(d, s); done && err != nil && spare.offer(s) {
					return nil
				}
				return d.DestroyStream(s)
			}
			f.newStream = func(opts sdk.StreamOptions) (sdk.Stream, error) {
				return spare.reuse(func() (sdk.Stream, error) { return d.NewStream(opts) })
			}
		}),
	blind("refused-allocation-fails-next-launch", "A refused allocation stays behind as the last error, which the next launch returns.",
		"backend.error.leaves-nothing", func(f *hooks, d device) {
			var last atomic.Pointer[error]
			f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				m, err := d.Alloc(size, opts)
				if errors.Is(err, sdk.ErrOutOfMemory) {
					last.Store(&err)
				} else {
					last.Store(nil)
				}
				return m, err
			}
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				if err := last.Swap(nil); err != nil {
					return *err
				}
				return d.Launch(s, l)
			}
		}),
	blind("captured-tickets-share-a-slot",
		"The launches of one kernel in a capture all carry the ticket of the first, so blame goes astray.",
		"backend.failure.tickets", func(f *hooks, d device) {
			tickets := tableUntil[*table[sdk.Kernel, sdk.Ticket]](&f.destroyStream)
			before(&f.beginCapture, func(s sdk.Stream) { tickets.put(s, new(table[sdk.Kernel, sdk.Ticket])) })
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				own := *l
				if slots, ok := tickets.get(s); ok && capturing(d, s) {
					own.Ticket = slots.first(l.Kernel, l.Ticket)
				}
				return d.Launch(s, &own)
			}
		}),
	blind("close-clears-marks-of-peers",
		"Closing a device polls the streams of the other devices for peer copies, and so swallows their failures.", "backend.failure.bystanders",
		func(f *hooks, d device) {
			type owned struct {
				device device
				stream sdk.Stream
			}
			streams := shared(f.backend, new(table[sdk.Stream, owned]))
			after(&f.newStream, func(_ sdk.StreamOptions, s sdk.Stream) { streams.put(s, owned{d, s}) })
			before(&f.destroyStream, func(s sdk.Stream) { streams.take(s) })
			f.close = func() error {
				for _, o := range streams.values() {
					_, _ = o.device.QueryStream(o.stream)
				}
				return d.Close()
			}
		}),
	blind("abandoned-write-takes-failure",
		"A Write whose context ends leaves its wait running, and that wait takes the stream's failure with it.", "backend.failure.kept",
		func(f *hooks, d device) {
			f.write = func(ctx context.Context, s sdk.Stream, dst sdk.Region, src []byte) error {
				waits := ctx.Err() == nil
				err := d.Write(ctx, s, dst, src)
				if waits && err != nil && errors.Is(err, ctx.Err()) {
					go func() { _ = d.Read(context.Background(), s, make([]byte, 0), dst.Slice(0, 0)) }()
				}
				return err
			}
		}),
	blind("captured-ticket-kept-in-sixteen-bits",
		"A graph's node keeps only sixteen bits of its launch's ticket, so a failure in a replay is blamed on another operation.",
		"backend.failure.tickets", func(f *hooks, d device) {
			f.launch = func(s sdk.Stream, l *sdk.Launch) error {
				own := *l
				if l.Ticket > 0xffff && capturing(d, s) {
					own.Ticket = sdk.Ticket(uint16(l.Ticket))
				}
				return d.Launch(s, &own)
			}
		}),
	blind("failed-write-leaks-staging", "A Write that reports a failure of earlier work does not give back its staging buffer.",
		"backend.leak.failures", func(f *hooks, d device) {
			const staging = 4096
			var lost table[*[staging]byte, bool]
			f.write = func(ctx context.Context, s sdk.Stream, dst sdk.Region, src []byte) error {
				err := d.Write(ctx, s, dst, src)
				if errors.Is(err, sdk.ErrWorkFailed) {
					lost.put(new([staging]byte), true)
				}
				return err
			}
		}),
}

package faulty

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// deviceBugs are in what a device says of itself, and in the state that belongs to a whole device or backend.
var deviceBugs = []Bug{
	misdescribed("no-model", "The device has no model name.",
		"backend.device.described", func(info *sdk.DeviceInfo) { info.Model = "" }),
	misdescribed("formats-without-kernels", "The device lists formats of modules, and does not declare kernels.",
		"backend.device.capabilities", func(info *sdk.DeviceInfo) { info.Capabilities &^= sdk.CapKernels }),
	misdescribed("priorities-lacking", "The device declares priorities that it lacks.",
		"backend.stream.priorities", func(info *sdk.DeviceInfo) { info.Capabilities |= sdk.CapPriorities }),
	misdescribed("timing-undeclared", "The device times events without declaring that it does.",
		"backend.event.elapsed-pending", func(info *sdk.DeviceInfo) { info.Capabilities &^= sdk.CapTiming }),
	misdescribed("wrong-dlpack-type", "The CPU device gives CUDA as its type in DLPack.",
		"backend.dlpack.identity", func(info *sdk.DeviceInfo) { info.DLPack.Type = dlpack.CUDA }),
	blind("uuid-made-up-per-backend", "Each backend makes up its devices' UUIDs, so the same device has another one in the next.",
		"backend.devices.second-backend", nil).
		describing(func(b *backend, i int, info *sdk.DeviceInfo) {
			info.UUID = fmt.Sprintf("%s-%d", shared(b, rand.Text()), i)
		}),
	blind("uuid-of-the-board", "The two devices of one board have the same UUID.",
		"backend.limit.properties", nil).
		describing(func(_ *backend, i int, info *sdk.DeviceInfo) { info.UUID = fmt.Sprintf("board-%d", (i+1)/2) }),
	blind("highest-priority-refused", "PriorityRange gives the number of levels as the highest priority, which NewStream then refuses.",
		"backend.stream.priorities", func(f *hooks, d device) {
			const levels = 3
			f.priorityRange = func() (lowest, highest int, err error) { return 0, levels, nil }
			f.newStream = func(opts sdk.StreamOptions) (sdk.Stream, error) {
				if opts.Priority < 0 || opts.Priority >= levels {
					return 0, sdk.Errorf(sdk.ErrInvalidArgument, "no queue has the priority %d", opts.Priority)
				}
				return d.NewStream(opts)
			}
		}).describing(func(_ *backend, _ int, info *sdk.DeviceInfo) { info.Capabilities |= sdk.CapPriorities }),

	aimed("driver-context-bound-to-thread", "Alloc works only on the thread that last made a stream.",
		"backend.device.any-thread", func(f *hooks, d device) {
			var thread int
			f.newStream = func(opts sdk.StreamOptions) (sdk.Stream, error) {
				thread = unix.Gettid()
				return d.NewStream(opts)
			}
			f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				if unix.Gettid() != thread {
					return 0, errors.New("invalid driver context")
				}
				return d.Alloc(size, opts)
			}
		}),
	blind("close-unloads-shared-compiler", "Closing any device unloads the compiler that the backend's other open devices use.",
		"backend.devices.reopen-beside", func(f *hooks, d device) {
			loaded := shared(f.backend, new(atomic.Bool))
			loaded.Store(true)
			f.loadModule = func(ctx context.Context, src sdk.Source) (sdk.Module, error) {
				if !loaded.Load() {
					return 0, sdk.Errorf(sdk.ErrUnavailable, "the compiler is not loaded")
				}
				return d.LoadModule(ctx, src)
			}
			f.close = func() error {
				loaded.Store(false)
				return d.Close()
			}
		}),
	blind("close-opens-every-gate", "Closing a device opens the gates of the backend's other devices.",
		"backend.devices.reopen-beside", func(f *hooks, d device) {
			type gate struct {
				owner  *hooks
				handle sdk.Gate
			}
			closed := shared(f.backend, new(table[gate, bool]))
			after(&f.hold, func(_ sdk.Stream, g sdk.Gate) { closed.put(gate{f, g}, true) })
			f.release = func(g sdk.Gate) error {
				if _, ok := closed.take(gate{f, g}); !ok {
					return nil
				}
				return d.Release(g)
			}
			f.close = func() error {
				for _, g := range closed.takeIf(func(gate, bool) bool { return true }) {
					_ = g.owner.device.Release(g.handle)
				}
				return d.Close()
			}
		}),
	blind("free-unregisters-loan-on-all-devices",
		"Freeing borrowed memory also ends the handles that other devices have for the same address.",
		"backend.devices.common-pages", func(f *hooks, d device) {
			type loan struct {
				ordinal int
				memory  sdk.Memory
			}
			type registry struct {
				addresses table[loan, uintptr]
				ended     table[loan, bool]
			}
			all := shared(f.backend, new(registry))
			f.borrow = func(addr uintptr, size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				m, err := d.Borrow(addr, size, opts)
				if err == nil {
					all.addresses.put(loan{f.ordinal, m}, addr)
				}
				return m, err
			}
			before(&f.free, func(m sdk.Memory) {
				all.ended.take(loan{f.ordinal, m})
				if addr, ok := all.addresses.take(loan{f.ordinal, m}); ok {
					for _, other := range all.addresses.takeIf(func(l loan, a uintptr) bool { return a == addr && l.ordinal != f.ordinal }) {
						all.ended.put(other, true)
					}
				}
			})
			ended := func(r sdk.Region) bool { return all.ended.at(loan{f.ordinal, r.Memory}) }
			unregistered := sdk.Errorf(sdk.ErrInvalidArgument, "the host memory is not registered")
			watch(f, d, func(c command) error {
				own := c.regions
				if c.kind == cmdPeerCopy {
					own = own[:1]
				}
				if slices.ContainsFunc(own, ended) {
					return unregistered
				}
				return c.queue()
			})
			f.read = func(ctx context.Context, s sdk.Stream, dst []byte, src sdk.Region) error {
				if ended(src) {
					return unregistered
				}
				return d.Read(ctx, s, dst, src)
			}
		}),
}

// misdescribed returns an aimed bug that only changes what the backend says of its first device.
func misdescribed(name, what, caughtBy string, edit func(*sdk.DeviceInfo)) Bug {
	return aimed(name, what, caughtBy, nil).describing(func(_ *backend, ordinal int, info *sdk.DeviceInfo) {
		if ordinal == 0 {
			edit(info)
		}
	})
}

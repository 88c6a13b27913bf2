package faulty

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync/atomic"

	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/internal/sys/shm"
	"github.com/backplane/backplane/sdk"
)

// placementBugs are in addresses, growing memory and placement.
var placementBugs = []Bug{
	aimed("address-drops-offset", "The address of a region leaves out the region's offset.",
		"backend.address.table", onCall(sdk.ExtMemory, func(_ device, call *sdk.Call, run func() error) error {
			call.Regions[0].Offset = 0
			return run()
		})),
	aimed("grow-loses-contents", "Memory that grows moves to fresh pages, and loses its bytes.",
		"backend.growing.keeps", onCall(sdk.ExtMemory, func(d device, call *sdk.Call, run func() error) error {
			if err := run(); err != nil || call.Op.Name != sdk.OpGrow.Name {
				return err
			}
			return zero(d, call.Regions[0])
		})),

	aimed("placement-grows-instead", "Placing a piece grows the memory, and does not map that piece.",
		"backend.placement.pieces", onCall(sdk.ExtPlacement, func(_ device, call *sdk.Call, run func() error) error {
			at, piece := call.Regions[0], call.Regions[1]
			call.Op, call.Payload, call.Regions = &sdk.OpGrow.Operation, nil, []sdk.Region{{Memory: at.Memory, Size: at.Offset + piece.Size}}
			return run()
		})),
	aimed("protect-loses-contents", "Protecting memory lets go of its bytes.",
		"backend.placement.protect", onCall(sdk.ExtPlacement, func(d device, call *sdk.Call, run func() error) error {
			if call.Op.Name != sdk.OpProtect.Name {
				return run()
			}
			call.Payload = make([]byte, 4)
			return errors.Join(run(), zero(d, call.Regions[0]))
		})),
	aimed("read-only-fill-not-captured", "A fill of read-only memory is refused even in a capture, where it does not run yet.",
		"backend.placement.capture", func(f *hooks, d device) {
			var readOnly sdk.Memory
			onCall(sdk.ExtPlacement, func(_ device, call *sdk.Call, run func() error) error {
				if p, _ := plain.Decode[sdk.Protection](call.Payload); p == sdk.ReadOnly {
					readOnly = call.Regions[0].Memory
				}
				return run()
			})(f, d)
			f.fill = func(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
				if dst.Memory == readOnly {
					return sdk.Errorf(sdk.ErrInvalidArgument, "the memory is read-only")
				}
				return d.Fill(s, dst, pattern, width)
			}
		}),
	aimed("address-taken-for-hint", "If Alloc cannot have the address that it is given, it takes another.",
		"backend.placement.address", func(f *hooks, d device) {
			f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				if m, err := d.Alloc(size, opts); err == nil {
					return m, nil
				}
				opts.Address = 0
				return d.Alloc(size, opts)
			}
		}),
	blind("growing-address-ignores-offset", "The address of a region of growing memory is that of the start of its range.",
		"backend.address.table", func(f *hooks, d device) {
			growing := tableUntil[bool](&f.free)
			afterAlloc(f, func(whole sdk.Region, opts sdk.AllocOptions) { growing.put(whole.Memory, opts.Growing) })
			onCall(sdk.ExtMemory, func(_ device, call *sdk.Call, run func() error) error {
				if call.Op.Name == sdk.OpAddress.Name && growing.at(call.Regions[0].Memory) {
					call.Regions[0].Offset = 0
				}
				return run()
			})(f, d)
		}),
	blind("growing-remaps-the-partial-page", "Growing memory that ends inside a page replaces that page, and loses what it held.",
		"backend.growing.keeps", func(f *hooks, d device) {
			usable := tableUntil[int64](&f.free)
			onCall(sdk.ExtMemory, func(_ device, call *sdk.Call, run func() error) error {
				if err := run(); err != nil || call.Op.Name != sdk.OpGrow.Name {
					return err
				}
				r := call.Regions[0]
				if old := usable.at(r.Memory); r.Size > old {
					usable.put(r.Memory, r.Size)
					clear(must(view(d, r))[old&^4095 : old])
				}
				return nil
			})(f, d)
		}),
	blind("seal-misses-later-pieces", "Making a range read-only protects its first piece, and leaves the later pieces writable.",
		"backend.placement.read-only", func(f *hooks, d device) {
			pieces := tableUntil[[]sdk.Region](&f.free)
			onCall(sdk.ExtPlacement, func(_ device, call *sdk.Call, run func() error) error {
				if err := run(); err != nil {
					return err
				}
				r := call.Regions[0]
				if call.Op.Name == sdk.OpPlace.Name {
					pieces.update(r.Memory, func(old []sdk.Region, _ bool) []sdk.Region { return append(old, r) })
				} else if all := pieces.at(r.Memory); len(all) > 1 {
					for _, piece := range all[1:] {
						_ = shm.Protect(must(view(d, piece)), true)
					}
				}
				return nil
			})(f, d)
		}),
	blind("overlapping-range-moves-elsewhere", "A range that overlaps another, but starts elsewhere, gets some other address and no error.",
		"backend.placement.overlap", func(f *hooks, d device) {
			starts := tableUntil[uint64](&f.free)
			f.alloc = func(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				m, err := d.Alloc(size, opts)
				if err == nil && opts.Address != 0 {
					starts.put(m, opts.Address)
				}
				if taken := starts.values(); errors.Is(err, sdk.ErrOutOfRange) && len(taken) > 0 && !slices.Contains(taken, opts.Address) {
					opts.Address = 0
					return d.Alloc(size, opts)
				}
				return m, err
			}
		}),
	blind("failed-grow-succeeds-on-retry",
		"OpGrow notes the size before it has the memory, so a second try of a growth that failed reports success.",
		"backend.error.leaves-nothing", func(f *hooks, d device) {
			asked := tableUntil[sdk.Region](&f.free)
			onOperation(sdk.OpGrow.Operation, func(_ device, call *sdk.Call, _ *struct{}, run func() error) error {
				r := call.Regions[0]
				if old, ok := asked.take(r.Memory); ok && old == r {
					return nil
				}
				err := run()
				if errors.Is(err, sdk.ErrOutOfMemory) {
					asked.put(r.Memory, r)
				}
				return err
			})(f, d)
		}),
	blind("grow-remembers-a-refusal",
		"A size that Grow has refused stays refused until this device frees something, although another has made room.",
		"backend.size.room-returns", func(f *hooks, d device) {
			var refused table[sdk.Memory, int64]
			before(&f.free, func(sdk.Memory) { refused.takeIf(func(sdk.Memory, int64) bool { return true }) })
			onOperation(sdk.OpGrow.Operation, func(_ device, call *sdk.Call, _ *struct{}, run func() error) error {
				r := call.Regions[0]
				if size, ok := refused.get(r.Memory); ok && r.Size >= size {
					return sdk.Errorf(sdk.ErrOutOfMemory, "no room to grow to %d bytes", r.Size)
				}
				err := run()
				if errors.Is(err, sdk.ErrOutOfMemory) {
					refused.put(r.Memory, r.Size)
				}
				return err
			})(f, d)
		}),
	blind("borrowed-address-counts-from-its-page", "The address of borrowed memory counts from the start of its first page.",
		"backend.address.offsets", func(f *hooks, d device) {
			leads := tableUntil[uint64](&f.free)
			f.borrow = func(addr uintptr, size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
				m, err := d.Borrow(addr, size, opts)
				leads.put(m, uint64(addr)%uint64(os.Getpagesize()))
				return m, err
			}
			afterOperation(f, sdk.OpAddress.Operation, func(call *sdk.Call) {
				address, _ := plain.Decode[uint64](call.Result)
				address -= leads.at(call.Regions[0].Memory)
				call.Result = plain.Bytes(&address)
			})
		}),
	blind("grow-clears-on-the-last-stream", "Grow clears the new part on the stream that was used last, and does not wait for that.",
		"backend.growing.in-use", func(f *hooks, d device) {
			var last atomic.Uint64
			usable := tableUntil[int64](&f.free)
			onCommand(f, d, cmdFill, func(c command) error { last.Store(uint64(c.stream)); return c.queue() })
			afterOperation(f, sdk.OpGrow.Operation, func(call *sdk.Call) {
				r, s := call.Regions[0], sdk.Stream(last.Load())
				if old := usable.at(r.Memory); r.Size > old {
					usable.put(r.Memory, r.Size)
					if s != 0 && busy(d, s) {
						_ = d.Fill(s, r.Slice(old, r.Size-old), 0, 1)
					}
				}
			})
		}),
	blind("freeing-grown-memory-punches-its-file", "Freeing growing memory discards its pages, also from a file that others still have.",
		"backend.growing.shared", func(f *hooks, d device) {
			var grown table[sdk.Memory, sdk.Region]
			afterOperation(f, sdk.OpGrow.Operation, func(call *sdk.Call) { grown.put(call.Regions[0].Memory, call.Regions[0]) })
			before(&f.free, func(m sdk.Memory) {
				if r, ok := grown.take(m); ok {
					_ = zero(d, r)
				}
			})
		}),
	blind("peer-access-unseals",
		"A peer copy from read-only memory grants access to it for reading and writing, which also unseals it for its own device.",
		"backend.placement.read-only", func(f *hooks, d device) {
			sealed := shared(f.backend, new(table[sdk.Memory, bool]))
			note := func(call *sdk.Call) {
				if p, _ := plain.Decode[sdk.Protection](call.Payload); p == sdk.ReadOnly {
					sealed.put(call.Regions[0].Memory, true)
				}
			}
			afterOperation(f, sdk.OpPlace.Operation, note)
			afterOperation(f, sdk.OpProtect.Operation, note)
			before(&f.free, func(m sdk.Memory) { sealed.take(m) })
			f.copyPeer = func(s sdk.Stream, dst sdk.Region, peer int, src sdk.Region) error {
				if _, ok := sealed.take(src.Memory); ok {
					access := sdk.ReadWrite
					grant := sdk.Call{Op: &sdk.OpProtect.Operation, Regions: []sdk.Region{src}, Payload: plain.Bytes(&access)}
					if err := f.backend.devices.at(peer).Invoke(context.Background(), &grant); err != nil {
						return err
					}
				}
				return d.CopyPeer(s, dst, peer, src)
			}
		}),
}

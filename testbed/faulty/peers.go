package faulty

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/sdk"
)

// peerBugs are in copies and waits between the devices of one backend.
var peerBugs = []Bug{
	blind("peer-cached-per-stream", "A stream remembers the peer of its first CopyPeer, and uses it for copies from any other.",
		"backend.peer.every-pair", func(f *hooks, d device) {
			peers := tableUntil[int](&f.destroyStream)
			f.copyPeer = func(s sdk.Stream, dst sdk.Region, peer int, src sdk.Region) error {
				if known, ok := peers.get(s); ok {
					peer = known
				}
				err := d.CopyPeer(s, dst, peer, src)
				if err == nil {
					peers.put(s, peer)
				}
				return err
			}
		}),
	blind("distant-peer-copy-blocks", "CopyPeer between devices that are not neighbors waits for the stream's queued work.",
		"backend.peer.every-pair", func(f *hooks, d device) {
			f.copyPeer = func(s sdk.Stream, dst sdk.Region, peer int, src sdk.Region) error {
				if max(peer-f.ordinal, f.ordinal-peer) > 1 {
					drain(d, s)
				}
				return d.CopyPeer(s, dst, peer, src)
			}
		}).hangs(),

	blind("access-to-first-peer-only", "One flag says that peer access is enabled, so copies from a second peer fail.",
		"backend.peer.every-pair", func(f *hooks, d device) {
			var once sync.Once
			var enabled int
			refusePeers(f, d, func(peer int) bool {
				once.Do(func() { enabled = peer })
				return peer != enabled
			})
		}),
	blind("peers-listed-once", "A device lists its peers at its first peer copy, and cannot reach one that is first opened later.",
		"backend.peer.every-pair", func(f *hooks, d device) {
			listed := sync.OnceValue(func() (opened [deviceCount]bool) {
				for peer := range opened {
					opened[peer] = f.backend.timesOpened(peer) > 0
				}
				return opened
			})
			refusePeers(f, d, func(peer int) bool { return f.backend.timesOpened(peer) > 0 && !listed()[peer] })
		}),
	blind("peer-link-outlives-reopen", "A device keeps its link to a peer that was closed, so copies fail once that is opened again.",
		"backend.peer.reopened", func(f *hooks, d device) {
			var linkedTo table[int, int64]
			refusePeers(f, d, func(peer int) bool {
				opens := f.backend.timesOpened(peer)
				return opens > 0 && linkedTo.first(peer, opens) != opens
			})
		}),
	blind("close-ends-all-peer-access", "Closing one device turns off peer copies between the others that are open.",
		"backend.peer.reopened", func(f *hooks, d device) {
			closesAtOpen := f.backend.closes.Load()
			refusePeers(f, d, func(int) bool { return f.backend.closes.Load() != closesAtOpen })
		}),
	blind("close-ends-used-peer-access", "Closing a device ends peer copies between the others that had already made one.",
		"backend.peer.reopened", func(f *hooks, d device) {
			type opening struct {
				peer  int
				count int64
			}
			var enabledAt table[opening, int64]
			refusePeers(f, d, func(peer int) bool {
				opens, closes := f.backend.timesOpened(peer), f.backend.closes.Load()
				return opens > 0 && enabledAt.first(opening{peer, opens}, closes) != closes
			})
		}),

	aimed("peer-wait-ignored", "WaitPeerEvent does nothing.",
		"backend.event.peer-wait", func(f *hooks, _ device) { f.waitPeerEvent = func(sdk.Stream, int, sdk.Event) error { return nil } }),
	blind("peer-wait-once-per-device", "Once one stream waits for a record of a peer's event, the device's other streams skip that wait.",
		"backend.program.peers", func(f *hooks, d device) {
			type waiter struct {
				ordinal int
				stream  sdk.Stream
			}
			// No two events have the same handle, even on different devices.
			waiters := shared(f.backend, new(table[sdk.Event, waiter]))
			beforeRecord(f, func(e sdk.Event, _ sdk.Stream) { waiters.take(e) })
			f.waitPeerEvent = func(s sdk.Stream, peer int, e sdk.Event) error {
				if first := waiters.first(e, waiter{f.ordinal, s}); first.ordinal == f.ordinal && first.stream != s {
					return nil
				}
				return d.WaitPeerEvent(s, peer, e)
			}
		}),
	blind("peer-wait-on-host", "WaitPeerEvent also makes its caller wait for the event.",
		"backend.peer.every-pair", func(f *hooks, d device) {
			f.waitPeerEvent = func(s sdk.Stream, peer int, e sdk.Event) error {
				if other, ok := f.backend.devices.get(peer); ok {
					_ = other.SyncEvent(context.Background(), e) // The wait below passes a failure on.
				}
				return d.WaitPeerEvent(s, peer, e)
			}
		}).hangs(),
	blind("peer-wait-follows-later-record", "A wait for a peer's event also waits for the record that is latest when the stream reaches it.",
		"backend.peer.every-pair", func(f *hooks, d device) {
			f.waitPeerEvent = func(s sdk.Stream, peer int, e sdk.Event) error {
				other, ok := f.backend.devices.get(peer)
				err := d.WaitPeerEvent(s, peer, e)
				if ok && err == nil {
					_ = d.Callback(s, func() { _ = other.SyncEvent(context.Background(), e) })
				}
				return err
			}
		}).hangs(),
	blind("peer-copy-tail-forgets-offset", "A peer copy goes in pieces of 1 MiB, and the short last piece ignores the source's offset.",
		"backend.peer.sizes", func(f *hooks, d device) {
			f.copyPeer = func(s sdk.Stream, dst sdk.Region, peer int, src sdk.Region) error {
				tail := src.Size % (1 << 20)
				body := src.Size - tail
				if tail == 0 || body == 0 {
					return d.CopyPeer(s, dst, peer, src)
				}
				if err := d.CopyPeer(s, dst.Slice(0, body), peer, src.Slice(0, body)); err != nil {
					return err
				}
				return d.CopyPeer(s, dst.Slice(body, tail), peer, sdk.Region{Memory: src.Memory, Offset: body, Size: tail})
			}
		}),
	blind("peer-is-taken-for-one-timeline",
		"A stream that has waited for a peer's record skips the wait for any earlier one, also of another stream of that peer.",
		"backend.peer.waits", func(f *hooks, d device) {
			type event struct {
				ordinal int
				handle  sdk.Event
			}
			type wait struct {
				stream sdk.Stream
				peer   int
			}
			var clock atomic.Int64
			records := shared(f.backend, new(table[event, int64]))
			beforeRecord(f, func(e sdk.Event, _ sdk.Stream) { records.put(event{f.ordinal, e}, clock.Add(1)) })
			before(&f.destroyEvent, func(e sdk.Event) { records.take(event{f.ordinal, e}) })
			var waited table[wait, int64]
			before(&f.destroyStream, func(s sdk.Stream) { waited.takeIf(func(w wait, _ int64) bool { return w.stream == s }) })
			f.waitPeerEvent = func(s sdk.Stream, peer int, e sdk.Event) error {
				at := records.at(event{peer, e})
				if at != 0 && at < waited.at(wait{s, peer}) {
					return nil
				}
				err := d.WaitPeerEvent(s, peer, e)
				if err == nil {
					waited.put(wait{s, peer}, at)
				}
				return err
			}
		}),
	blind("peer-wait-dedup-ignores-ordinal",
		"A stream skips a wait for a peer's record that has the number of its previous one, although that was another peer's.",
		"backend.peer.lockstep", func(f *hooks, d device) {
			type key struct {
				ordinal int
				e       sdk.Event
			}
			type wait struct{ peer, nth int64 }
			var count atomic.Int64
			records := shared(f.backend, new(table[key, int64]))
			beforeRecord(f, func(e sdk.Event, _ sdk.Stream) { records.put(key{f.ordinal, e}, count.Add(1)) })
			before(&f.destroyEvent, func(e sdk.Event) { records.take(key{f.ordinal, e}) })
			previous := tableUntil[wait](&f.destroyStream)
			f.waitPeerEvent = func(s sdk.Stream, peer int, e sdk.Event) error {
				now := wait{int64(peer), records.at(key{peer, e})}
				if p, ok := previous.get(s); ok && p.nth == now.nth && p.peer != now.peer {
					return nil
				}
				previous.put(s, now)
				return d.WaitPeerEvent(s, peer, e)
			}
		}),
	blind("peer-keeps-its-last-source", "The source of the last peer copy stays mapped, so freeing it gives nothing back until the next.",
		"backend.size.used-memory", func(f *hooks, d device) {
			var source table[int, sdk.Memory]
			var kept table[sdk.Memory, bool]
			sources := shared(f.backend, &source)
			f.copyPeer = func(s sdk.Stream, dst sdk.Region, peer int, src sdk.Region) error {
				sources.put(peer, src.Memory)
				return d.CopyPeer(s, dst, peer, src)
			}
			f.free = func(m sdk.Memory) (err error) {
				kept.put(m, true)
				for _, m := range kept.takeIf(func(m sdk.Memory, _ bool) bool { return m != sources.at(f.ordinal) }) {
					err = errors.Join(err, d.Free(m))
				}
				return err
			}
		}),
	blind("close-fails-others-pending-peer-copies",
		"Closing a device rebuilds all peer mappings, which fails the copies that are still queued between other devices.",
		"backend.devices.reopen-beside", func(f *hooks, d device) {
			f.copyPeer = func(s sdk.Stream, dst sdk.Region, peer int, src sdk.Region) error {
				generation := f.backend.closes.Load()
				if err := d.CopyPeer(s, dst, peer, src); err != nil || capturing(d, s) {
					return err
				}
				return later(d, s, func(sdk.Stream) error {
					if f.backend.closes.Load() != generation {
						return sdk.Errorf(sdk.ErrWorkFailed, "the mapping of device %d is stale", peer)
					}
					return nil
				})
			}
		}),
	blind("close-swallows-peer-failures",
		"Closing a device polls the streams of other devices that have copied from it or waited for it, and so clears their failures.",
		"backend.failure.bystanders", func(f *hooks, d device) {
			type link struct {
				stream      sdk.Stream
				owner, peer int
			}
			links := shared(f.backend, new(table[link, bool]))
			f.copyPeer = func(s sdk.Stream, dst sdk.Region, peer int, src sdk.Region) error {
				links.put(link{s, f.ordinal, peer}, true)
				return d.CopyPeer(s, dst, peer, src)
			}
			f.waitPeerEvent = func(s sdk.Stream, peer int, e sdk.Event) error {
				links.put(link{s, f.ordinal, peer}, true)
				return d.WaitPeerEvent(s, peer, e)
			}
			before(&f.destroyStream, func(s sdk.Stream) { links.takeIf(func(l link, _ bool) bool { return l.stream == s }) })
			f.close = func() error {
				for _, l := range links.takeIf(func(l link, _ bool) bool { return l.peer == f.ordinal }) {
					_, _ = f.backend.devices.at(l.owner).QueryStream(l.stream)
				}
				return d.Close()
			}
		}),
	blind("peer-copy-elision-misses-replays",
		"A repeated peer copy is left out if no call has named either memory since, although the replay of a graph may have written one.",
		"backend.peer.repeated", func(f *hooks, d device) {
			type transfer struct {
				stream                 sdk.Stream
				dst, src               sdk.Region
				dstVersion, srcVersion int64
			}
			// Only memory that nothing can reach past its handle has a version.
			versions := shared(f.backend, new(table[sdk.Memory, *atomic.Int64]))
			var last atomic.Pointer[transfer]
			watch(f, d, func(c command) error {
				if c.kind != cmdPeerCopy {
					for _, r := range c.regions {
						if v := versions.at(r.Memory); v != nil {
							v.Add(1)
						}
					}
					return c.queue()
				}
				to, from := versions.at(c.regions[0].Memory), versions.at(c.regions[1].Memory)
				if to == nil {
					return c.queue()
				}
				if from == nil || capturing(d, c.stream) {
					to.Add(1)
					return c.queue()
				}
				now := transfer{c.stream, c.regions[0], c.regions[1], to.Load(), from.Load()}
				if previous := last.Load(); previous != nil && *previous == now {
					return nil
				}
				now.dstVersion = to.Add(1)
				err := c.queue()
				if err == nil {
					last.Store(&now)
				}
				return err
			})
			afterAlloc(f, func(whole sdk.Region, opts sdk.AllocOptions) {
				if !opts.Shareable && !opts.Growing {
					versions.put(whole.Memory, new(atomic.Int64))
				}
			})
			forget := func(m sdk.Memory) { versions.take(m) }
			before(&f.free, forget)
			f.lend = func(ctx context.Context, m sdk.Memory) (uintptr, error) {
				forget(m)
				return d.Lend(ctx, m)
			}
		}),
	blind("known-zero-survives-peer-copy",
		"Clearing an allocation that is known to be zero is skipped, and a peer copy into it does not end that knowledge.",
		"backend.variant.private-memory", func(f *hooks, d device) {
			// private has the size of each allocation that only this device's plain commands can change.
			private := tableUntil[int64](&f.free)
			clearedOn := tableUntil[sdk.Stream](&f.free)
			afterAlloc(f, func(whole sdk.Region, opts sdk.AllocOptions) {
				if !opts.Shareable && !opts.Growing {
					private.put(whole.Memory, whole.Size)
				}
			})
			watch(f, d, func(c command) error {
				if c.kind != cmdPeerCopy && len(c.regions) > 0 {
					escapes := c.stream == 0 || capturing(d, c.stream)
					for _, r := range c.regions {
						clearedOn.take(r.Memory)
						if escapes {
							private.take(r.Memory)
						}
					}
				}
				return c.queue()
			})
			f.lend = func(ctx context.Context, m sdk.Memory) (uintptr, error) {
				private.take(m)
				return d.Lend(ctx, m)
			}
			fill := f.fill
			f.fill = func(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
				clears := pattern == 0 && dst.Size == private.at(dst.Memory)
				if clears && clearedOn.at(dst.Memory) == s && !capturing(d, s) {
					return nil
				}
				err := fill(s, dst, pattern, width)
				if clears && err == nil {
					clearedOn.put(dst.Memory, s)
				}
				return err
			}
		}),
}

// refusePeers makes CopyPeer fail whenever refuses says so of the peer's ordinal.
func refusePeers(f *hooks, d device, refuses func(peer int) bool) {
	f.copyPeer = func(s sdk.Stream, dst sdk.Region, peer int, src sdk.Region) error {
		if refuses(peer) {
			return sdk.Errorf(sdk.ErrUnsupported, "peer access to device %d is not enabled", peer)
		}
		return d.CopyPeer(s, dst, peer, src)
	}
}

package hostapi

import (
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// Events checks the host's events, also across devices and backends.
var Events = []harness.Case{
	rule("event.lazy", harness.Core,
		"An event has its own id, is complete until recorded, and needs no native event before that.", func(h *hostTrial) {
			s, before := h.stream(), h.backend.Events.Load()
			e := h.event()
			check.That(e.ID() != h.event().ID() && check.Get(e.Query()), "a new event is pending, or shares its id")
			check.OK(e.Synchronize(h.ctx))
			check.OK(s.Wait(e))
			check.That(h.backend.Events.Load() == before, "a native event was made before the first record")
		}),
	rule("event.sync-binds", harness.Core,
		"A goroutine that waits for an event keeps waiting for the same record.", func(h *hostTrial) {
			// With the default streams that makes four, which is how many AMD's hardware keeps apart.
			s, other, idle := h.stream(), h.stranger().DefaultStream(), h.stream()
			h.gate(s)
			e := h.recorded(s)
			check.OK(other.Wait(e))
			check.OK(e.Record(idle))
			check.OK(e.Synchronize(h.ctx))
			h.expectBlocked(other, "the record that it waits for is behind a gate")
		}),
	rule("event.across-backends", harness.Core,
		"A stream can wait for an event of another backend, without blocking the caller.", func(h *hostTrial) {
			producer, consumer := h.stream(), h.stranger().stream()
			open := h.gate(producer)
			e := h.recorded(producer)
			check.OK(consumer.Wait(e))
			check.OK(e.Close())
			h.expectBlocked(consumer, "it waits for an event behind a gate")
			open()
			h.sync(consumer)
		}),
	rule("event.closed", harness.Core,
		"A closed event gives the closed error.", func(h *hostTrial) {
			s := h.stream()
			e := h.recorded(s)
			check.OK(e.Close())
			for _, err := range []error{e.Close(), e.Record(s), s.Wait(e), e.Synchronize(h.ctx), check.ErrOf(e.Query())} {
				check.Refused("a call on a closed event", err, sdk.ErrClosed, "event")
			}
		}),
	rule("event.wrong-device", harness.Core,
		"Recording an event on another device's stream is an error.", func(h *hostTrial) {
			check.Refused("the record", h.event().Record(h.stranger().stream()), sdk.ErrWrongDevice)
		}),
	rule("event.elapsed-errors", sdk.CapTiming,
		"Elapsed time has separate errors for untimed, unrecorded, unfinished and foreign events.", func(h *hostTrial) {
			s, timed := h.stream(), &host.EventOptions{Timing: true}
			start, end := check.Get(h.NewEvent(timed)), check.Get(h.NewEvent(timed))
			check.OK(start.Record(s))
			check.Refused("an untimed event", check.ErrOf(start.Elapsed(h.recorded(s))), sdk.ErrNotTimed)
			check.Refused("an unrecorded event", check.ErrOf(start.Elapsed(end)), sdk.ErrNotRecorded)
			check.Refused("another device's event", check.ErrOf(start.Elapsed(check.Get(h.stranger().NewEvent(timed)))), sdk.ErrWrongDevice)
			open := h.gate(s)
			check.OK(end.Record(s))
			check.Refused("an unfinished event", check.ErrOf(start.Elapsed(end)), sdk.ErrNotReady)
			open()
			h.sync(s)
			check.That(check.Get(start.Elapsed(end)) >= 0, "time ran backwards")
		}),
	rule("event.across-devices", sdk.CapPeer,
		"An event records whatever device is current, and another device's stream can wait for it.", func(h *hostTrial) {
			other, consumer := h.peer(), h.stream()
			producer := other.stream()
			other.gate(producer)
			if h.Has(sdk.CapNative) {
				defer check.Get(h.NewScope().UseNative(h.Device)).Restore()
			}
			check.OK(consumer.Wait(other.recorded(producer)))
			h.expectBlocked(consumer, "it waits for another device's event behind a gate")
		}),
}

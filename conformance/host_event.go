package conformance

import (
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

var hostEventCases = []Case{
	hostRule("event.lazy", core, "An event has its own id, is complete until recorded, and needs no native event before that.", func(h *hostTrial) {
		s, before := h.stream(), h.backend.events.Load()
		e := h.event()
		expect(e.ID() != h.event().ID() && get(e.Query()), "a new event is pending, or shares its id")
		ok(e.Synchronize(h.ctx))
		ok(s.Wait(e))
		expect(h.backend.events.Load() == before, "a native event was made before the first record")
	}),
	hostRule("event.sync-binds", core, "A goroutine that waits for an event keeps waiting for the same record.", func(h *hostTrial) {
		// With the default streams that makes four, which is how many AMD's hardware keeps apart.
		s, other, idle := h.stream(), h.stranger().DefaultStream(), h.stream()
		h.hold(s)
		e := h.recorded(s)
		ok(other.Wait(e))
		ok(e.Record(idle))
		ok(e.Synchronize(h.ctx))
		h.blocked(other, "the record that it waits for is behind a gate")
	}),
	hostRule("event.across-backends", core, "A stream can wait for an event of another backend, without blocking the caller.", func(h *hostTrial) {
		producer, consumer := h.stream(), h.stranger().stream()
		open := h.hold(producer)
		e := h.recorded(producer)
		ok(consumer.Wait(e))
		ok(e.Close())
		h.blocked(consumer, "it waits for an event behind a gate")
		open()
		h.sync(consumer)
	}),
	hostRule("event.closed", core, "A closed event gives the closed error.", func(h *hostTrial) {
		s := h.stream()
		e := h.recorded(s)
		ok(e.Close())
		for _, err := range []error{e.Close(), e.Record(s), s.Wait(e), e.Synchronize(h.ctx), errOf(e.Query())} {
			refused("a call on a closed event", err, sdk.ErrClosed, "event")
		}
	}),
	hostRule("event.wrong-device", core, "Recording an event on another device's stream is an error.", func(h *hostTrial) {
		refused("the record", h.event().Record(h.stranger().stream()), sdk.ErrWrongDevice)
	}),
	hostRule("event.elapsed-errors", sdk.CapTiming, "Elapsed time has separate errors for untimed, unrecorded, unfinished and foreign events.", func(h *hostTrial) {
		s, timed := h.stream(), &host.EventOptions{Timing: true}
		start, end := get(h.NewEvent(timed)), get(h.NewEvent(timed))
		ok(start.Record(s))
		refused("an untimed event", errOf(start.Elapsed(h.recorded(s))), sdk.ErrNotTimed)
		refused("an unrecorded event", errOf(start.Elapsed(end)), sdk.ErrNotRecorded)
		refused("another device's event", errOf(start.Elapsed(get(h.stranger().NewEvent(timed)))), sdk.ErrWrongDevice)
		open := h.hold(s)
		ok(end.Record(s))
		refused("an unfinished event", errOf(start.Elapsed(end)), sdk.ErrNotReady)
		open()
		h.sync(s)
		expect(get(start.Elapsed(end)) >= 0, "time ran backwards")
	}),
	hostRule("event.across-devices", sdk.CapPeer, "An event records whatever device is current, and another device's stream can wait for it.", func(h *hostTrial) {
		other, consumer := h.peer(), h.stream()
		producer := other.stream()
		other.hold(producer)
		if h.Has(sdk.CapNative) {
			defer get(h.NewScope().UseNative(h.Device)).Restore()
		}
		ok(consumer.Wait(other.recorded(producer)))
		h.blocked(consumer, "it waits for another device's event behind a gate")
	}),
}

package memory

import (
	"errors"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// Processes checks memory and events that two instances of a backend share. Some drivers share only between processes,
// so an instance that is not isolated may refuse to open what the other has named.
var Processes = []harness.Case{
	harness.Rule("backend.sharing.memory-elsewhere", sdk.CapSharedMemory,
		"Memory that another instance opens is the same memory, in both directions, and outlives that handle.", func(t *harness.Trial) {
			s, other := t.Stream(), t.Elsewhere()
			if other == nil {
				return
			}
			theirs := other.Stream()
			for i, size := range []int64{small, 100, 3<<20 + 1} {
				data := sample.Noise(size, byte(i))
				r := t.Shareable(s, data)
				shared := t.Share(r)
				t.Share(t.Shareable(s, sample.Noise(size, 8))) // Naming other memory must leave the first name as it is.
				m, err := other.OpenMemory(shared)
				clear(shared.Token)
				if err != nil && !t.IsIsolated() && !t.Has(sdk.CapDurableMemory) {
					return
				}
				opened := sdk.Region{Memory: check.Get(m, err), Size: size}
				other.Expect(theirs, "the opened memory", opened, data)
				other.Store(theirs, opened, t.Scramble(data))
				t.Expect(s, "memory that the other instance wrote", r, data)
				t.Store(s, r, t.Scramble(data))
				other.Expect(theirs, "the opened memory, after its owner wrote it,", opened, data)
				check.OK(other.Free(m))
				other.MemoryWith(theirs, sample.Noise(size, 9))
				t.Expect(s, "the memory, after the other handle was freed,", r, data)
			}
		}),
	harness.Rule("backend.sharing.outlives-instance", sdk.CapSharedMemory|sdk.CapDurableMemory,
		"Durable memory keeps its contents after the device and the backend that made it are closed.", func(t *harness.Trial) {
			var shared sdk.SharedMemory
			want := sample.Noise(3<<20+1, 1)
			t.Apart("in another instance", func(inner *harness.Trial) {
				if other := inner.Elsewhere(); other != nil {
					shared = check.Get(other.ShareMemory(other.Shareable(other.Stream(), want).Memory))
					check.That(shared.File != nil, "durable memory has no file")
					t.AtEnd(harness.Release, func() { check.OK(shared.File.Close()) })
				}
			})
			if shared.File != nil {
				t.Expect(t.Stream(), "the memory", t.Opened(shared, int64(len(want))), want)
			}
		}),
	harness.Rule("backend.sharing.event-elsewhere", sdk.CapSharedEvents,
		"An event that another instance opens follows each record of the original.", func(t *harness.Trial) {
			s, side, other := t.Stream(), t.Stream(), t.Elsewhere()
			if other == nil {
				return
			}
			e, theirs, issued := t.EventWith(sdk.EventOptions{Shareable: true}), other.Stream(), t.Issued()
			opened, err := other.OpenEvent(check.Get(t.ShareEvent(e)))
			if err != nil && !t.IsIsolated() {
				return
			}
			check.OK(err)
			t.AtEnd(harness.Release, func() { check.OK(other.DestroyEvent(opened)) })
			for round := range 3 {
				open := t.Gate(s)
				check.OK(t.RecordEvent(e, s))
				issued()
				if round == 1 { // An event that is opened later is another one, and follows the record that it finds.
					idle := t.EventWith(sdk.EventOptions{Shareable: true})
					check.OK(t.RecordEvent(idle, side))
					t.Sync(side)
					token := check.Get(t.ShareEvent(idle))
					second := check.Get(other.OpenEvent(token))
					clear(token)
					check.OK(errors.Join(other.SyncEvent(t.Ctx, second), other.DestroyEvent(second)))
				}
				check.That(!check.Get(other.QueryEvent(opened)), "the opened event is complete, although the original is behind a gate")
				check.OK(other.WaitEvent(theirs, opened))
				other.ExpectBlocked(theirs, "it waits for an opened event behind a gate")
				open()
				t.Sync(s)
				other.Sync(theirs)
			}
		}),
}

package variants

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/conformance/internal/cases/devices"
	"github.com/backplane/backplane/conformance/internal/cases/memory"
	"github.com/backplane/backplane/conformance/internal/cases/programs"
	"github.com/backplane/backplane/conformance/internal/cases/streams"
	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// quickMemoryCases are the basic cases of memory, without those that wait for a blocking transfer to overtake a gate.
var quickMemoryCases = harness.Except(memory.Basics, "backend.memory.write-releases-source", "backend.memory.write-in-order",
	"backend.memory.read-in-order")

// memoryCases are the cases that are run again on each kind of memory.
var memoryCases = slices.Concat(quickMemoryCases, harness.Only(memory.Sizes, "backend.size.whole-pages"), programs.Data)

// typed describes an allocation as an array of floats, where its size allows.
func typed(size int64) sdk.AllocOptions {
	switch {
	case size%64 == 0:
		return sdk.AllocOptions{DType: dlpack.Float32, Shape: []int64{4, size / 16}}
	case size%2 == 0:
		return sdk.AllocOptions{DType: dlpack.Float16, Shape: []int64{size / 2}}
	}
	return harness.BytesOf(size)
}

// Cases has the reruns, and a case that allocates memory of every type.
var Cases = []harness.Case{
	harness.Rule("backend.variant.typed-memory", harness.Core,
		"The rules of memory hold for memory that was allocated with a type and a shape.", func(t *harness.Trial) {
			t.Rerun("with typed memory", harness.Variant{AllocOptions: typed}, memoryCases)
		}),
	harness.Rule("backend.variant.types", harness.Core,
		"Memory has all its bytes whatever its type and shape, and keeps neither slice.", func(t *harness.Trial) {
			s, types := t.Stream(), append(dlpack.DTypes(), dlpack.DType{Code: dlpack.CodeFloat, Bits: 32, Lanes: 4},
				dlpack.DType{Code: dlpack.CodeFloat4E2M1FN, Bits: 4, Lanes: 2})
			shapes := [][]int64{{8}, {2, 3, 8}, {1, 1024}, {5, 1, 2, 1, 1, 1, 3, 1, 8}, {}}
			for i := range t.Rounds(4, len(types)*len(shapes)) {
				layout := dlpack.Layout{DType: types[i%len(types)], Shape: slices.Clone(shapes[(i+i/len(types))%len(shapes)])}
				bits := layout.Len() * int64(layout.DType.Bits) * int64(layout.DType.Lanes)
				t.Apart(fmt.Sprint(layout.DType, layout.Shape), func(t *harness.Trial) {
					size := (bits + 7) / 8
					r := t.MemoryOf(size, sdk.AllocOptions{DType: layout.DType, Shape: layout.Shape})
					clear(layout.Shape)
					data := sample.Noise(size, byte(i))
					check.OK(t.Write(t.Ctx, s, r, data))
					t.MemoryWith(s, sample.Noise(size, 255))
					t.Expect(s, "the memory", r, data)
					other := t.MemoryOf(size, typed(size))
					check.OK(t.Copy(s, other, r))
					t.Expect(s, "a copy in memory of another type", other, data)
				})
			}
		}),
	harness.Rule("backend.variant.shareable-memory", sdk.CapSharedMemory,
		"The rules of memory and kernels hold for shareable memory.", func(t *harness.Trial) {
			shareable := func(int64) sdk.AllocOptions { return sdk.AllocOptions{Shareable: true} }
			t.Rerun("with shareable memory", harness.Variant{AllocOptions: shareable}, memoryCases)
		}),
	harness.Rule("backend.variant.timing-events", sdk.CapTiming,
		"The rules of events hold for events with timing.", func(t *harness.Trial) {
			t.Rerun("with timing", harness.Variant{EventOptions: sdk.EventOptions{Timing: true}}, streams.Events, programs.Order,
				harness.Only(streams.Prompt, "backend.prompt.held"), streams.Captures, harness.Only(streams.Graphs, "backend.graph.forks"),
				harness.Only(streams.Failures, "backend.failure.kept", "backend.failure.peer"))
		}),
	harness.Rule("backend.variant.shareable-events", sdk.CapSharedEvents,
		"A shareable event holds those who wait for it until its record is complete, each time that it is recorded.", func(t *harness.Trial) {
			t.Rerun("with shareable events", harness.Variant{EventOptions: sdk.EventOptions{Shareable: true}},
				harness.Only(devices.Repeats, "backend.repeat.calls"), harness.Only(streams.Failures, "backend.failure.reported-once"))
		}),
	harness.Rule("backend.variant.no-deadline", harness.Core,
		"The rules of waits, reads and writes hold for a context that cannot end.", func(t *harness.Trial) {
			cases := slices.Concat(quickMemoryCases, harness.Only(streams.Order, "backend.order.progress"),
				harness.Only(programs.Order, "backend.program.order"), harness.Only(streams.Lone, "backend.order.lone-call"),
				harness.Only(streams.Failures, "backend.failure.reported-once", "backend.failure.later-work", "backend.failure.tickets"))
			if !t.Info.Accelerator { // A GPU's driver does not say what its own wait covers.
				cases = append(cases, harness.Only(streams.Order, "backend.order.wait-so-far", "backend.order.later-waiter")...)
			}
			t.Rerun("with a context that cannot end", harness.Variant{Patient: true}, cases)
		}),
	harness.Rule("backend.variant.priorities", sdk.CapPriorities,
		"The rules of streams hold at both ends of the range of priorities.", func(t *harness.Trial) {
			lowest, highest, err := t.PriorityRange()
			check.OK(err)
			for _, priority := range []int{lowest, highest} {
				t.Rerun(fmt.Sprint("with priority ", priority), harness.Variant{StreamOptions: sdk.StreamOptions{Priority: priority}}, streams.Quick,
					programs.Order, harness.Only(streams.Failures, "backend.failure.reported-once"))
			}
		}),
}

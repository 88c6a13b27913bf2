package conformance

import (
	"fmt"
	"slices"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

var quickMemoryCases = except(memoryCases, "backend.memory.write-releases-source", "backend.memory.write-in-order", "backend.memory.read-in-order")

// typed describes an allocation as an array of floats, where its size allows.
func typed(size int64) sdk.AllocOptions {
	switch {
	case size%64 == 0:
		return sdk.AllocOptions{DType: dlpack.Float32, Shape: []int64{4, size / 16}}
	case size%2 == 0:
		return sdk.AllocOptions{DType: dlpack.Float16, Shape: []int64{size / 2}}
	}
	return bytesOf(size)
}

var variantCases = []Case{
	rule("backend.variant.typed-memory", core, "The rules of memory hold for memory that was allocated with a type and a shape.", func(t *trial) {
		t.rerun("with typed memory", variant{allocOptions: typed}, quickMemoryCases)
	}),
	rule("backend.variant.types", core, "Memory has all its bytes whatever its type and shape, and keeps neither slice.", func(t *trial) {
		s, types := t.stream(), append(dlpack.DTypes(), dlpack.DType{Code: dlpack.CodeFloat, Bits: 32, Lanes: 4}, dlpack.DType{Code: dlpack.CodeFloat4E2M1FN, Bits: 4, Lanes: 2})
		shapes := [][]int64{{8}, {2, 3, 8}, {1, 1024}, {5, 1, 2, 1, 1, 1, 3, 1, 8}, {}}
		for i := range t.rounds(4, len(types)*len(shapes)) {
			layout := dlpack.Layout{DType: types[i%len(types)], Shape: slices.Clone(shapes[(i+i/len(types))%len(shapes)])}
			bits := layout.Len() * int64(layout.DType.Bits) * int64(layout.DType.Lanes)
			t.apart(fmt.Sprint(layout.DType, layout.Shape), func(t *trial) {
				size := (bits + 7) / 8
				r := t.keep(get(t.Alloc(size, sdk.AllocOptions{DType: layout.DType, Shape: layout.Shape})), size)
				clear(layout.Shape)
				data := noise(size, byte(i))
				ok(t.Write(t.ctx, s, r, data))
				t.holding(s, noise(size, 255))
				t.holds(s, "the memory", r, data)
			})
		}
	}),
	rule("backend.variant.shareable-memory", sdk.CapSharedMemory, "The rules of memory and kernels hold for shareable memory.", func(t *trial) {
		shareable := func(int64) sdk.AllocOptions { return sdk.AllocOptions{Shareable: true} }
		t.rerun("with shareable memory", variant{allocOptions: shareable}, quickMemoryCases, dataProgramCases)
	}),
	rule("backend.variant.timing-events", sdk.CapTiming, "The rules of events hold for events with timing.", func(t *trial) {
		t.rerun("with timing", variant{eventOptions: sdk.EventOptions{Timing: true}}, eventCases, orderProgramCases, only(promptCases, "backend.prompt.held"))
	}),
	rule("backend.variant.shareable-events", sdk.CapSharedEvents, "A shareable event holds those who wait for it until its record is complete, each time that it is recorded.", func(t *trial) {
		t.rerun("with shareable events", variant{eventOptions: sdk.EventOptions{Shareable: true}}, only(repeatCases, "backend.repeat.calls"))
	}),
	rule("backend.variant.priorities", sdk.CapPriorities, "The rules of streams hold at both ends of the range of priorities.", func(t *trial) {
		lowest, highest, err := t.PriorityRange()
		ok(err)
		for _, priority := range []int{lowest, highest} {
			t.rerun(fmt.Sprint("with priority ", priority), variant{streamOptions: sdk.StreamOptions{Priority: priority}}, quickStreamCases, orderProgramCases)
		}
	}),
}

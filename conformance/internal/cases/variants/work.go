package variants

import (
	"slices"
	"strings"

	"github.com/backplane/backplane/conformance/internal/cases/devices"
	"github.com/backplane/backplane/conformance/internal/cases/kernels"
	"github.com/backplane/backplane/conformance/internal/cases/memory"
	"github.com/backplane/backplane/conformance/internal/cases/products"
	"github.com/backplane/backplane/conformance/internal/cases/programs"
	"github.com/backplane/backplane/conformance/internal/cases/streams"
	"github.com/backplane/backplane/conformance/internal/feature"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// allWork has each kind of queued work that Backplane's extensions add, apart from collectives, whose work needs peers.
var allWork = []*harness.Work{&memory.StridedWork, &products.Work, &kernels.ExtendedWork, &kernels.LibraryWork, &kernels.VariableWork}

// A method is one way in which the suite checks all queued work. Its rule follows the noun of a kind of work.
type method struct {
	id, rule string
	needs    sdk.Capabilities
	// feature is what the method needs besides, if anything.
	feature string
	cases   []harness.Case
}

// methods has the core's cases that hold for every operation, by what they check.
var methods = []method{
	{id: "in-order", rule: "keep their stream's order, read their inputs when they run, and are covered by every wait.", cases: slices.Concat(
		harness.Only(streams.Order,
			"backend.order.every-operation", "backend.order.waits-cover-all", "backend.order.progress", "backend.order.overwritten"),
		harness.Only(streams.Inputs, "backend.order.inputs", "backend.order.small-then-large"),
		harness.Only(streams.Bystanders, "backend.order.bystanders"),
		harness.Except(streams.Lone, "backend.order.lone-call", "backend.order.destroyed-waits"))},
	{id: "held", rule: "are queued at once on a held stream, up to its depth, and whoever else is waiting.", cases: slices.Concat(
		harness.Only(streams.Prompt, "backend.prompt.waiters"), harness.Only(streams.Counts, "backend.count.every-operation"))},
	{id: "at-once", rule: "do not mix on several streams and threads at once.", cases: slices.Concat(
		harness.Only(streams.Inputs, "backend.order.side-by-side"),
		harness.Only(devices.Threads, "backend.thread.every-operation", "backend.thread.any"))},
	{id: "captured", rule: "are captured with their arguments, and read their inputs at each launch of the graph.", needs: sdk.CapCapture,
		cases: slices.Concat(harness.Only(streams.Graphs, "backend.graph.every-operation"),
			harness.Only(streams.Inputs, "backend.graph.inputs", "backend.graph.forked-work"),
			harness.Only(streams.Bystanders, "backend.graph.other-work", "backend.graph.bystanders"))},
	{id: "after-failure", rule: "still run after failed work, and leave its mark.", needs: sdk.CapKernels, feature: feature.FailingWork,
		cases: harness.Only(streams.Failures, "backend.failure.later-work")},
	{id: "programs", rule: "leave every byte as a model says, in random programs.", cases: programs.Data},
	{id: "leaks", rule: "leave nothing behind, queued or in a graph.",
		cases: harness.Only(devices.Leaks, "backend.leak.work", "backend.leak.stream-work", "backend.leak.operands",
			"backend.leak.captured-work")},
}

// Work returns a case for each method and each kind of work.
func Work() (cases []harness.Case) {
	for _, w := range allWork {
		for _, m := range methods {
			c := harness.Rule("backend."+w.Name+"."+m.id, w.Needs|m.needs, w.Noun+" "+m.rule, func(t *harness.Trial) {
				t.RerunInFull("with "+strings.ToLower(w.Noun), harness.Variant{Work: w}, m.cases)
			})
			for _, f := range slices.DeleteFunc(append([]string{m.feature}, w.Features...), func(f string) bool { return f == "" }) {
				c = c.With(f)
			}
			cases = append(cases, c)
		}
	}
	return cases
}

// workOf returns the kinds of work that the trial's device has.
func workOf(t *harness.Trial) []*harness.Work {
	return slices.DeleteFunc(slices.Clone(allWork), func(w *harness.Work) bool {
		return !t.Has(w.Needs) || slices.ContainsFunc(w.Features, func(f string) bool { return !t.HasFeature(f) })
	})
}

// rerunWork checks the order and the results of each kind of work that the device has, with the options of v.
func rerunWork(t *harness.Trial, what string, v harness.Variant) {
	for _, w := range workOf(t) {
		v.Work = w
		t.Rerun(what, v, harness.Except(programs.Data, "backend.program.backlog"), harness.Only(streams.Inputs, "backend.order.side-by-side"))
	}
}

// memoryRule returns a case that checks the rules of memory and of all work on the memory that allocate makes.
func memoryRule(id string, needs sdk.Capabilities, noun string, allocate func(*harness.Trial, int64) sdk.Region) harness.Case {
	return harness.Rule("backend.variant."+id, needs, "The rules of memory and of all work hold for "+noun+".", func(t *harness.Trial) {
		v := harness.Variant{Allocate: allocate}
		t.Rerun("with "+noun, v, memoryCases, harness.Only(streams.Order, "backend.order.pinned"))
		rerunWork(t, "with "+noun, v)
	})
}

// Kinds checks the other kinds of memory, launches that go through the extension, and the extensions of other devices.
var Kinds = []harness.Case{
	memoryRule("grown-memory", harness.Core, "memory that lies across the point where it grew",
		harness.GrownMemory).With(feature.GrowingMemory),
	memoryRule("placed-memory", sdk.CapDurableMemory, "memory that lies across two pieces", harness.PlacedMemory).With(feature.PlacedMemory),
	harness.Rule("backend.variant.read-only-inputs", sdk.CapDurableMemory, "Work of every kind reads memory that is read-only.",
		func(t *harness.Trial) {
			s := t.Stream()
			for _, w := range append(workOf(t), nil) {
				t.Apart("with read-only inputs", func(t *harness.Trial) {
					t.Work, t.Allocate = w, harness.PlacedMemory
					for _, j := range t.Jobs(s, sample.Small) {
						inputs := slices.DeleteFunc(slices.Clone(j.Inputs), func(r sdk.Region) bool { return r.Memory == j.Dst.Memory })
						protect := func(p sdk.Protection) {
							for _, input := range inputs {
								t.Protect(input, p)
							}
						}
						protect(sdk.ReadOnly)
						t.Set(s, j.Dst, 9)
						j.Queue(s)
						t.Expect(s, "the result of "+j.Name, j.Dst, j.Want)
						protect(sdk.ReadWrite)
					}
				})
			}
		}).With(feature.PlacedMemory),
	// A graph or a loan lets memory change unseen, so a backend may take its shortcuts only on memory that is free of them.
	harness.Rule("backend.variant.private-memory", harness.Core,
		"The rules of repeated work and of inputs hold for memory that was never lent or shared, with graphs and without.",
		func(t *harness.Trial) {
			const exposing = sdk.CapDLPack | sdk.CapDurableMemory
			for _, unused := range []sdk.Capabilities{exposing, exposing | sdk.CapCapture} {
				for _, w := range append(workOf(t), nil) {
					v, what := harness.Variant{Unused: unused, Work: w}, "without "+unused.String()
					t.RerunInFull(what, v, harness.Only(streams.Order, "backend.order.overwritten"))
					t.Rerun(what, v, harness.Only(streams.Inputs, "backend.order.inputs", "backend.order.forwarded"))
				}
			}
		}),
	harness.Rule("backend.variant.wrapped-streams", sdk.CapNative, "The rules of streams, events and graphs hold for wrapped streams.",
		func(t *harness.Trial) {
			t.Rerun("with wrapped streams", harness.Variant{WrapStreams: true}, streams.Quick, streams.Events, streams.Captures, programs.Data,
				harness.Only(streams.Lone, "backend.order.lone-call"))
		}),
	memoryRule("opened-memory", sdk.CapDurableMemory, "memory that was opened from its file", harness.OpenedMemory),
	memoryRule("borrowed-memory", sdk.CapDLPack|sdk.CapStableAddresses, "borrowed memory", harness.BorrowedMemory),
	harness.Rule("backend.variant.extended-launches", sdk.CapKernels,
		"The rules of launches hold for those that go through the extension.", func(t *harness.Trial) {
			t.RerunInFull("with extended launches", harness.Variant{ExtendedLaunches: true}, kernels.Basics,
				harness.Except(kernels.Launches, "backend.launch.large-grids"),
				harness.Only(kernels.Limits, "backend.launch.once-each", "backend.launch.not-finite", "backend.launch.beyond-shared"),
				harness.Only(kernels.ExtendedLaunches, "backend.library.order", "backend.library.failure"),
				harness.Only(kernels.Modules, "backend.module.go", "backend.module.go-arguments"),
				harness.Only(streams.Failures, "backend.failure.reported-once", "backend.failure.graph", "backend.failure.tickets"))
			t.Rerun("with extended launches", harness.Variant{ExtendedLaunches: true}, harness.Only(kernels.Limits, "backend.launch.grid-limits"))
		}).With(feature.ExtendedLaunches).Slowly(),
	harness.Rule("backend.devices.extensions", harness.Core,
		"The rules of extensions hold on every device, and on one that was opened again.", func(t *harness.Trial) {
			for i, d := range append(t.AllDevices(), t) {
				if d == t && i > 0 {
					t.Subject.Reopen(t.Ctx, t.Tracked, func() {})
				}
				rerunWork(d, "on "+d.Name(), harness.Variant{})
				d.Rerun("on "+d.Name(), harness.Variant{}, harness.Only(memory.Growing, "backend.growing.keeps"), memory.Addresses,
					harness.Only(memory.Placement, "backend.placement.pieces", "backend.placement.protect"))
			}
		}),
}

// Package cases lists the suite's cases, which lie in one package for each subject:
//
//   - memory: allocations, transfers, copies and fills, and memory that is lent, shared or grown.
//   - streams: streams, events, gates, failed work, timing, captures and graphs.
//   - kernels: modules, launches, library calls, the compiler and signatures.
//   - products: matrix products.
//   - collectives: work that the devices of a group do together.
//   - devices: descriptions, peers, errors, threads and leaks, which concern a device as a whole.
//   - programs: random programs, which are compared with a model.
//   - variants: other packages' cases, run again with other options, other memory, or an extension's work.
//   - hostapi: the "host." cases, which use package host. All the others drive the backend itself.
//
// Package harness explains how a case is written and run.
//
// # Adding a case
//
//  1. Add a harness.Rule to the list of its subject. A new list must also be added to [All].
//  2. If the current suite version has been released, raise conformance.SuiteVersion. A released list in
//     conformance/suites never changes, because reports are verified against it.
//  3. Run "go test ./conformance -run Listed -update", which writes that list and docs/rules.md.
//  4. Plant the bug that the case is for in testbed/faulty, to show that the case can fail.
//
// To run one case on the CPU backend:
//
//	go run ./cmd/backplane conform cpu --run 'backend.event.wait$'
package cases

import (
	"slices"

	"github.com/backplane/backplane/conformance/internal/cases/collectives"
	"github.com/backplane/backplane/conformance/internal/cases/devices"
	"github.com/backplane/backplane/conformance/internal/cases/hostapi"
	"github.com/backplane/backplane/conformance/internal/cases/kernels"
	"github.com/backplane/backplane/conformance/internal/cases/memory"
	"github.com/backplane/backplane/conformance/internal/cases/products"
	"github.com/backplane/backplane/conformance/internal/cases/programs"
	"github.com/backplane/backplane/conformance/internal/cases/streams"
	"github.com/backplane/backplane/conformance/internal/cases/variants"
	"github.com/backplane/backplane/conformance/internal/harness"
)

// All returns every case, in the order in which they run: first those that check each rule once, then the deeper ones,
// then the reruns and the leaks. Collectives come last, since their library keeps streams that share a GPU's queues.
// The order is part of a suite version.
func All() []harness.Case {
	return slices.Concat(
		devices.Basics, memory.Basics, streams.Basics, streams.Events, kernels.Basics, streams.Captures, memory.Interop,
		hostapi.Streams, hostapi.Events, hostapi.Guards, hostapi.Memory, hostapi.Allocator,
		hostapi.Kernels, hostapi.Captures, hostapi.DLPack, hostapi.Programs,
		devices.Peers, devices.Limits, memory.Sizes, memory.Large, streams.Order, streams.Prompt, streams.Counts,
		devices.Repeats, devices.Threads, devices.Errors, streams.Failures, kernels.Launches, kernels.Modules,
		streams.Graphs, streams.Timing, memory.Exchange, memory.Strided, kernels.ExtendedLaunches, kernels.Compiler,
		memory.Addresses, memory.Growing, hostapi.Growing, memory.Placement, products.Cases, hostapi.Temporaries,
		devices.Extensions, kernels.Limits, kernels.Parameters, streams.Inputs, streams.Lone, streams.Bystanders, streams.Native,
		memory.Processes,
		programs.Data, programs.Order, programs.Captures, programs.Memory,
		variants.Cases, variants.Work(), variants.Kinds, devices.Every, devices.Leaks, collectives.Cases, collectives.Alone,
	)
}

package kernels

import (
	"math"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/probes"
	"github.com/backplane/backplane/conformance/internal/sample"
)

// checkArithmeticStays repeats a launch after work of every kind, and expects the result that the launch gave first. The contract
// leaves that result open. A library that sets the processor's modes for itself may leave them set on the stream's thread.
func checkArithmeticStays(t *harness.Trial) {
	s, axpy := t.Stream(), t.Probe("bp_axpy")
	// Half of the inputs are subnormal, and most products are inexact.
	y, x := t.Memory(small), t.MemoryWith(s, sample.Series(probes.Elements, func(i int) float32 {
		return math.Float32frombits(uint32(i%2)*0x3F000000 + uint32(i)*7919)
	}))
	launch := func() {
		t.Set(s, y, 0)
		check.OK(t.Launch(s, probes.Axpy(axpy, y, x, 1.0/3)))
	}
	launch()
	first := t.Contents(s, y)
	for _, w := range t.Writers(s, t.Zeroed(s)) {
		check.OK(w.Queue(s))
		launch()
		harness.ExpectValues[uint32](t, s, "the kernel's result after "+w.Name+", unlike its first,", y, first)
	}
}

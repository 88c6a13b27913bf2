package conformance

import (
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

var hostKernelCases = []Case{
	hostRule("kernel.launch", sdk.CapKernels, "The device takes the format that it knows, and a kernel runs on tensors.", func(h *hostTrial) {
		s := h.stream()
		k, _ := h.kernel("bp_axpy")
		y := closing(h, get(s.NewTensor(dlpack.Float32, 4, probeElements/4)))
		ok(s.Upload(h.ctx, y, ramp(1)))
		ok(s.Launch(k, overArray, y.Arg(), h.holding(s, ramp(2)).Arg(), host.Scalar(float32(3))))
		same("y", get(y.ToBytes(h.ctx)), ramp(7))
	}),
	hostRule("kernel.no-format", sdk.CapKernels, "A module in no format that the device takes is an error that lists both sides.", func(h *hostTrial) {
		err := errOf(h.LoadModule(h.ctx, sdk.Source{Format: "none-such", Code: []byte{1}}))
		refused("the module", err, sdk.ErrUnsupported, "none-such", string(h.Info().Formats[0]))
	}),
	hostRule("kernel.wrong-arguments", sdk.CapKernels, "A wrong argument fails at the call, with an error that names it.", func(h *hostTrial) {
		s := h.stream()
		k, _ := h.kernel("bp_iota")
		out, start := h.zeroed(s), host.Scalar(uint32(1))
		floats := closing(h, get(s.NewTensor(dlpack.Float32, probeElements)))
		for mention, err := range map[string]error{
			"1 arguments":     s.Launch(k, overArray, out.Arg()),
			"argument 0":      s.Launch(k, overArray, start, start),
			"argument 1":      s.Launch(k, overArray, out.Arg(), host.Scalar(int64(1))),
			"tensor of float": s.Launch(k, overArray, floats.Arg(), start),
			"aligned":         s.Launch(k, overArray, out.Span(1, 8).Arg(), start),
			"grid":            s.Launch(k, host.Geometry{}, out.Arg(), start),
		} {
			refused("a bad launch", err, sdk.ErrInvalidArgument, mention)
		}
		refused("another device's kernel", h.stranger().stream().Launch(k, overArray, out.Arg(), start), sdk.ErrWrongDevice)
		h.holds(s, "the output", out, repeat(small, 0))
	}),
	hostRule("kernel.module-closed", sdk.CapKernels, "Closing a module lets its queued launches run, and refuses new ones.", func(h *hostTrial) {
		s := h.stream()
		k, m := h.kernel("bp_iota")
		out := h.zeroed(s)
		open := h.hold(s)
		ok(s.Launch(k, overArray, out.Arg(), host.Scalar(uint32(4))))
		ok(m.Close())
		refused("a launch after the close", s.Launch(k, overArray, out.Arg(), host.Scalar(uint32(5))), sdk.ErrClosed)
		refused("a second close", m.Close(), sdk.ErrClosed)
		open()
		h.holds(s, "the output", out, counting(4))
	}),
}

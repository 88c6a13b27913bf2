package engine_test

import (
	"cmp"
	"fmt"
	"testing"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

const empty = `extern "C" __global__ void empty() {}`

func TestAPointerTableAndANullPointer(t *testing.T) {
	on(t, gpus, func(t *testing.T, s *host.Stream) {
		type table struct {
			Rows  [3]uint64
			Count int32
			_     int32
		}
		k := kernel(t, s, source(`struct Table { const float *rows[3]; int count; };
			extern "C" __global__ void sum(float *out, Table t, const float *bias) {
				*out = bias ? *bias : -1;
				for (int i = 0; i < t.count; i++) *out += *t.rows[i];
			}`), "sum", sdk.Out(dlpack.Float32), sdk.Struct(32), sdk.In(dlpack.Float32))
		out, bias, rows := Must(s.Alloc(4)), floats(t, s, []float32{1000}, 1), table{Count: 3}
		all, _ := floats(t, s, []float32{1, 20, 300}, 3).Buffer()
		for i := range rows.Rows {
			rows.Rows[i] = Must(Must(all.Slice(4*int64(i), 4)).DeviceAddress(t.Context()))
		}
		OK(t, s.MarkUsed(all), s.Launch(k, grid(1, 1), out.Arg(), host.Struct(rows), host.Null()))
		holds(t, s, out, float32(320))

		for mention, bad := range map[string]host.Arg{
			"struct of 24 bytes was given for a struct of 32": host.Struct(rows.Rows), "null pointer": host.Null(), "a buffer was given": out.Arg(),
			"padding": host.Struct(struct {
				Rows  [3]uint64
				Count int32
			}{}),
			"made of integers and floats": host.Struct(&rows), "has 0 bytes": host.Struct([]byte{}),
		} {
			Fails(t, s.Launch(k, grid(1, 1), out.Arg(), bad, bias.Arg()), sdk.ErrInvalidArgument, mention)
		}
		OK(t, s.Launch(k, grid(1, 1), out.Arg(), host.Struct(bytesOf(rows)), bias.Arg()))
		holds(t, s, out, float32(1321))
	})
}

func TestAStructCanFillTheDevicesLimit(t *testing.T) {
	on(t, gpus, func(t *testing.T, s *host.Stream) {
		limit, _ := s.Device().Info().Properties.Int(sdk.PropMaxParameterBytes)
		value := make([]byte, limit-8)
		m := Must(s.Device().LoadModule(t.Context(), source(fmt.Sprintf(`struct Big { char at[%d]; };
			extern "C" __global__ void last(char *out, Big b) { *out = b.at[sizeof b - 1]; }`, len(value)))))
		Fails(t, ErrOf(m.Kernel("last", sdk.Out(dlpack.Uint8), sdk.Struct(len(value)+1))), sdk.ErrInvalidArgument,
			fmt.Sprint("the device takes ", limit))
		if s.Device().Info().Backend == "cuda" { // HIP cannot tell a kernel's parameters.
			Fails(t, ErrOf(m.Kernel("last", sdk.Out(dlpack.Uint8), sdk.Struct(len(value)-4))), sdk.ErrInvalidArgument, fmt.Sprint(len(value)))
		}
		k, out := Must(m.Kernel("last", sdk.Out(dlpack.Uint8), sdk.Struct(len(value)))), Must(s.Alloc(1))
		for i := range 200 { // They are more than a plugin's ring holds.
			value[len(value)-1] = byte(i)
			OK(t, s.Launch(k, grid(1, 1), out.Arg(), host.Struct(value)))
		}
		holds(t, s, out, uint8(199))
	})
}

func TestAGridThatCannotBeScheduled(t *testing.T) {
	on(t, gpus, func(t *testing.T, s *host.Stream) {
		k, g := kernel(t, s, source(empty), "empty"), grid(1<<20, 256)
		g.Attributes.Cooperative = true
		Fails(t, cmp.Or(s.Launch(k, g), s.Synchronize(t.Context())), sdk.ErrInvalidArgument, "must be resident")
		g.Attributes = sdk.LaunchAttributes{Cluster: sdk.Dim{X: 3}}
		if s.Device().Info().Backend == "hip" {
			Fails(t, s.Launch(k, g), sdk.ErrUnsupported, "lacks cluster-launch")
		} else {
			Fails(t, s.Launch(k, g), sdk.ErrInvalidArgument, "does not divide")
		}
		usable(t, s)
	})
}

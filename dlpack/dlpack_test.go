package dlpack_test

import (
	"bytes"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/backplane/backplane/dlpack"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/internal/testenv/abi"
)

type counter int

func (c *counter) Release() { *c++ }

func Example() {
	var released counter
	layout := dlpack.Layout{DType: dlpack.Float32, Shape: []int64{2, 3}}
	view := dlpack.View{Data: 0x1000, Device: dlpack.Device{Type: dlpack.CUDA}, Layout: layout}
	exported, _ := dlpack.Export(&view, false, &released)
	address, _ := exported.Detach() // This is what goes to another library.

	taken := dlpack.Take(address)
	seen, _ := taken.View()
	fmt.Println(seen.Device, seen.DType, seen.Shape, seen.Strides)
	taken.Release()
	taken.Release()
	fmt.Println(released)
	// Output:
	// kDLCUDA:0 float32 [2 3] [3 1]
	// 1
}

func TestLayoutMatchesTheHeader(t *testing.T) {
	var c abi.Checks
	c.Struct("DLTensor", dlpack.Tensor{}, "Data=data Device=device NDim=ndim DType=dtype Shape=shape Strides=strides ByteOffset=byte_offset")
	c.Struct("DLManagedTensor", dlpack.ManagedTensor{}, "Tensor=dl_tensor ManagerCtx=manager_ctx Deleter=deleter")
	c.Struct("DLManagedTensorVersioned", dlpack.ManagedTensorVersioned{},
		"Version=version ManagerCtx=manager_ctx Deleter=deleter Flags=flags Tensor=dl_tensor")
	c.Struct("DLPackVersion", dlpack.Version{}, "Major=major Minor=minor")
	c.Struct("DLDevice", dlpack.Device{}, "Type=device_type ID=device_id")
	c.Struct("DLDataType", dlpack.DType{}, "Code=code Bits=bits Lanes=lanes")
	for name, value := range map[string]any{
		"DLPACK_MAJOR_VERSION": dlpack.MajorVersion, "DLPACK_MINOR_VERSION": dlpack.MinorVersion,
		"DLPACK_FLAG_BITMASK_READ_ONLY": dlpack.ReadOnly, "DLPACK_FLAG_BITMASK_IS_COPIED": dlpack.Copied,
		"DLPACK_FLAG_BITMASK_IS_SUBBYTE_TYPE_PADDED": dlpack.SubbytePadded,
		"kDLInt": dlpack.CodeInt, "kDLUInt": dlpack.CodeUint, "kDLFloat": dlpack.CodeFloat, "kDLOpaqueHandle": dlpack.CodeOpaqueHandle,
		"kDLBfloat": dlpack.CodeBfloat, "kDLComplex": dlpack.CodeComplex, "kDLBool": dlpack.CodeBool,
	} {
		c.Equal(name, value)
	}
	for kind := range dlpack.Trn + 1 {
		if (dlpack.Device{Type: kind}).Validate() == nil {
			c.Equal(kind.String(), int32(kind))
		}
	}
	for _, dtype := range dlpack.DTypes() {
		if dtype.Code >= dlpack.CodeFloat8E3M4 {
			c.Equal("kDLF"+dtype.String()[1:], dtype.Code)
		}
	}
	c.Run(t, "#include <dlpack/dlpack.h>", "-I", Path(t, "dlpack", "include"))
}

func TestNamesMakeTheRoundTrip(t *testing.T) {
	for _, dtype := range append(dlpack.DTypes(), dlpack.DType{Code: dlpack.CodeFloat4E2M1FN, Bits: 4, Lanes: 2}) {
		if got := Must(dlpack.ParseDType(dtype.String())); got != dtype {
			t.Errorf("%v came back as %v", dtype, got)
		}
	}
	Fails(t, ErrOf(dlpack.ParseDType("float33")), dlpack.ErrUnsupported, "float33")
}

func TestExtentRefusesWhatOverflows(t *testing.T) {
	for _, dims := range [][2][]int64{
		{{-1}, nil}, {{1 << 40, 1 << 40}, nil}, {{0, 1 << 40, 1 << 40}, nil}, {make([]int64, 65), nil}, {{2}, {1, 1}},
		{{2}, {math.MinInt64}}, {{2}, {math.MaxInt64}}, {{2, 2}, {1 << 62, 1 << 62}}, {{2, 2}, {1 << 57, -1 << 57}},
	} {
		_, _, err := dlpack.Layout{DType: dlpack.Float32, Shape: dims[0], Strides: dims[1]}.Extent()
		Fails(t, err, dlpack.ErrInvalid)
	}
}

func TestNegativeStridesDividedAsUnsigned(t *testing.T) {
	layout := dlpack.Layout{DType: dlpack.Float32, Shape: []int64{4, 6}}
	view := dlpack.View{Data: 4096, Device: dlpack.Device{Type: dlpack.CPU}, Layout: layout}
	m := Must(dlpack.Export(&view, false, new(counter)))
	defer m.Release()
	raw := Must(m.View()).Strides
	raw[0] = 1<<62 - 6
	if got := Must(m.View()).Strides; !slices.Equal(got, []int64{-6, 1}) || raw[0] != 1<<62-6 {
		t.Errorf("got %v, and the producer's struct has %v", got, raw)
	}
	raw[0] = 1 << 61
	Fails(t, ErrOf(m.View()), dlpack.ErrInvalid)
}

func TestGatherUnpacksNibbles(t *testing.T) {
	layout := dlpack.Layout{DType: Must(dlpack.ParseDType("float4_e2m1fn")), Shape: []int64{2, 2}, Strides: []int64{1, 2}}
	if got := layout.Gather([]byte{0x21, 0x43}); !bytes.Equal(got, []byte{0x31, 0x42}) {
		t.Errorf("got %x", got)
	}
}

func TestStreamNumbers(t *testing.T) {
	const invalid, none = -2, -1
	streams := []dlpack.Stream{
		{}, dlpack.DefaultStream(), dlpack.StreamNumber(0), dlpack.StreamNumber(1), dlpack.StreamNumber(2),
		dlpack.StreamNumber(8192), dlpack.StreamNumber(-5),
	}
	for kind, want := range map[dlpack.DeviceType][]int{
		dlpack.CUDA: {none, 1, invalid, 1, 1, 8192, invalid},
		dlpack.ROCM: {none, 0, 0, invalid, invalid, 8192, invalid},
		dlpack.CPU:  {none, none, invalid, invalid, invalid, invalid, invalid},
	} {
		var got []int
		for _, s := range streams {
			switch native, order, err := s.Resolve(kind); {
			case err != nil:
				got = append(got, invalid)
			case !order:
				got = append(got, none)
			default:
				got = append(got, int(native))
			}
		}
		if !slices.Equal(got, want) {
			t.Errorf("%v: got %v, want %v", kind, got, want)
		}
	}
}

func TestLegacyStructWithManyDimensions(t *testing.T) {
	var released counter
	layout := dlpack.Layout{DType: dlpack.Int8, Shape: slices.Repeat([]int64{1}, 64)}
	view := dlpack.View{Data: 64, Device: dlpack.Device{Type: dlpack.CPU}, Layout: layout}
	m := dlpack.TakeLegacy(Must(Must(dlpack.Export(&view, true, &released)).Detach()))
	if got := Must(m.View()); !slices.Equal(got.Strides, view.Shape) || m.Owner() != &released {
		t.Errorf("got %+v", got)
	}
	m.Release()
	Fails(t, ErrOf(m.View()), dlpack.ErrConsumed)
	view.ReadOnly = true
	Fails(t, ErrOf(dlpack.Export(&view, true, &released)), dlpack.ErrUnsupported)
	if released != 1 {
		t.Errorf("the owner was released %d times", released)
	}
}

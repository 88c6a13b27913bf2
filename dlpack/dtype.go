package dlpack

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"sync"
)

// TypeCode is DLDataTypeCode.
type TypeCode uint8

// The type codes of DLPack 1.3.
const (
	CodeInt TypeCode = iota
	CodeUint
	CodeFloat
	CodeOpaqueHandle
	CodeBfloat
	CodeComplex
	CodeBool
	CodeFloat8E3M4
	CodeFloat8E4M3
	CodeFloat8E4M3B11FNUZ
	CodeFloat8E4M3FN
	CodeFloat8E4M3FNUZ
	CodeFloat8E5M2
	CodeFloat8E5M2FNUZ
	CodeFloat8E8M0FNU
	CodeFloat6E2M3FN
	CodeFloat6E3M2FN
	CodeFloat4E2M1FN
)

// DType is DLDataType: Lanes values of Bits bits make one element.
type DType struct {
	Code  TypeCode
	Bits  uint8
	Lanes uint16
}

// Common data types. [ParseDType] gives the others.
var (
	Bool       = DType{CodeBool, 8, 1}
	Int8       = DType{CodeInt, 8, 1}
	Int16      = DType{CodeInt, 16, 1}
	Int32      = DType{CodeInt, 32, 1}
	Int64      = DType{CodeInt, 64, 1}
	Uint8      = DType{CodeUint, 8, 1}
	Uint16     = DType{CodeUint, 16, 1}
	Uint32     = DType{CodeUint, 32, 1}
	Uint64     = DType{CodeUint, 64, 1}
	Float16    = DType{CodeFloat, 16, 1}
	Float32    = DType{CodeFloat, 32, 1}
	Float64    = DType{CodeFloat, 64, 1}
	Bfloat16   = DType{CodeBfloat, 16, 1}
	Complex64  = DType{CodeComplex, 64, 1}
	Complex128 = DType{CodeComplex, 128, 1}

	Float8E4M3FN = DType{CodeFloat8E4M3FN, 8, 1}
	Float8E5M2   = DType{CodeFloat8E5M2, 8, 1}
)

// families lists each code's widths. A name that fixes the width is used bare.
var families = [...]struct {
	name   string
	widths []uint8
	bare   bool
}{
	CodeInt:               {"int", []uint8{1, 2, 4, 8, 16, 32, 64}, false},
	CodeUint:              {"uint", []uint8{1, 2, 4, 8, 16, 32, 64}, false},
	CodeFloat:             {"float", []uint8{16, 32, 64, 128}, false},
	CodeOpaqueHandle:      {"handle", []uint8{8, 16, 32, 64, 128}, false},
	CodeBfloat:            {"bfloat16", []uint8{16}, true},
	CodeComplex:           {"complex", []uint8{32, 64, 128}, false},
	CodeBool:              {"bool", []uint8{8}, true},
	CodeFloat8E3M4:        {"float8_e3m4", []uint8{8}, true},
	CodeFloat8E4M3:        {"float8_e4m3", []uint8{8}, true},
	CodeFloat8E4M3B11FNUZ: {"float8_e4m3b11fnuz", []uint8{8}, true},
	CodeFloat8E4M3FN:      {"float8_e4m3fn", []uint8{8}, true},
	CodeFloat8E4M3FNUZ:    {"float8_e4m3fnuz", []uint8{8}, true},
	CodeFloat8E5M2:        {"float8_e5m2", []uint8{8}, true},
	CodeFloat8E5M2FNUZ:    {"float8_e5m2fnuz", []uint8{8}, true},
	CodeFloat8E8M0FNU:     {"float8_e8m0fnu", []uint8{8}, true},
	CodeFloat6E2M3FN:      {"float6_e2m3fn", []uint8{6}, true},
	CodeFloat6E3M2FN:      {"float6_e3m2fn", []uint8{6}, true},
	CodeFloat4E2M1FN:      {"float4_e2m1fn", []uint8{4}, true},
}

// DTypes returns every data type of one lane that the package accepts.
func DTypes() []DType {
	var all []DType
	for code, family := range families {
		for _, bits := range family.widths {
			all = append(all, DType{TypeCode(code), bits, 1})
		}
	}
	return all
}

var byName = sync.OnceValue(func() map[string]DType {
	all := map[string]DType{}
	for _, t := range DTypes() {
		all[t.String()] = t
	}
	return all
})

// ParseDType is the inverse of [DType.String].
func ParseDType(name string) (DType, error) {
	scalar, lanes := name, uint64(1)
	if i := strings.LastIndex(name, "_x"); i >= 0 {
		if n, err := strconv.ParseUint(name[i+2:], 10, 16); err == nil && n > 1 {
			scalar, lanes = name[:i], n
		}
	}
	if t, ok := byName()[scalar]; ok {
		t.Lanes = uint16(lanes)
		return t, nil
	}
	return DType{}, fmt.Errorf("%w: unknown dtype %q", ErrUnsupported, name)
}

// Validate reports a data type that DLPack 1.3 does not define.
func (t DType) Validate() error {
	if !t.valid() {
		return fmt.Errorf("%w: unknown dtype (code %d, %d bits, %d lanes)", ErrUnsupported, t.Code, t.Bits, t.Lanes)
	}
	return nil
}

// validWidths has a bit for each width of each code. Every exchange of a tensor looks its type up several times.
var validWidths = func() (widths [math.MaxUint8 + 1][4]uint64) {
	for _, t := range DTypes() {
		widths[t.Code][t.Bits/64] |= 1 << (t.Bits % 64)
	}
	return widths
}()

func (t DType) valid() bool { return validWidths[t.Code][t.Bits/64]>>(t.Bits%64)&1 != 0 && t.Lanes > 0 }

// String returns NumPy's name for the type, such as "float32", with "_x2" added
// for two lanes.
func (t DType) String() string {
	if t.Validate() != nil {
		return fmt.Sprintf("dtype(%d,%d,%d)", t.Code, t.Bits, t.Lanes)
	}
	name := families[t.Code].name
	if !families[t.Code].bare {
		name += strconv.Itoa(int(t.Bits))
	}
	if t.Lanes > 1 {
		name += "_x" + strconv.Itoa(int(t.Lanes))
	}
	return name
}

// Size returns the bytes of one element, rounded up.
func (t DType) Size() int64 { return (int64(t.Bits)*int64(t.Lanes) + 7) / 8 }

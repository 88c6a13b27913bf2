package cpu

// Invariant: a product has passed its Check, so every element lies inside its region, and is aligned.

import (
	"context"
	"unsafe"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/base/half"
	"github.com/backplane/backplane/plugins/internal/sgemm"
	"github.com/backplane/backplane/sdk"
)

var halves = map[dlpack.DType]half.Format{dlpack.Float16: half.Float16, dlpack.Bfloat16: half.Bfloat16}

const envBLAS = "BACKPLANE_BLAS_LIBRARY"

// loadBLAS remembers only success, so that a program can try again once the library is installed.
func (b *backend) loadBLAS() (*sgemm.Library, error) {
	if b.blas.Load() == nil {
		library, err := sgemm.Load(b.blasPath)
		if err != nil {
			return nil, sdk.Errorf(sdk.ErrUnavailable, `the BLAS that %s or the option "blas" names does not work: %w`, envBLAS, err)
		}
		b.blas.Store(library)
	}
	return b.blas.Load(), nil
}

func (d *device) prepareBLAS(context.Context, *sdk.Call, struct{}) (string, error) {
	library, err := d.backend.loadBLAS()
	if err != nil {
		return "", err
	}
	return library.Name(), nil
}

func (d *device) gemm(call *sdk.Call, g sdk.Gemm) (err error) {
	if err := g.Check(call.Regions[0], call.Regions[1], call.Regions[2]); err != nil {
		return err
	}
	library, err := d.backend.loadBLAS()
	if err != nil {
		return err
	}
	var data [3][]byte
	for i, r := range call.Regions {
		if r.Size == 0 {
			continue
		}
		data[i], err = d.bytes(r)
		if err != nil {
			return err
		}
	}
	return d.EnqueueFor(call.Ticket, call.Stream, func() error {
		c, a, b := newMatrices(g.C, data[0], g.M, g.N), newMatrices(g.A, data[1], g.M, g.K), newMatrices(g.B, data[2], g.K, g.N)
		for i := range g.Batch {
			library.Multiply(&sgemm.Product{
				M: int(g.M), N: int(g.N), K: int(g.K), Alpha: g.Alpha, Beta: g.Beta, A: a.operand(i), B: b.operand(i), C: c.operand(i),
			})
			c.store(i)
		}
		return nil
	})
}

// matrices gives package sgemm, which has only float32, one matrix of a batch at a time.
type matrices struct {
	sdk.Matrix
	data          []byte
	lines, length int64
	// stride is that of what floats returns.
	stride int
	// wide is a dense copy of the latest matrix of halves. It is nil for float32.
	wide []float32
}

func newMatrices(m sdk.Matrix, data []byte, rows, columns int64) *matrices {
	all := &matrices{Matrix: m, data: data, lines: rows, length: columns, stride: int(m.Stride)}
	if m.ColumnMajor != 0 {
		all.lines, all.length = columns, rows
	}
	if m.DType != dlpack.Float32 || rows*columns == 0 { // An empty matrix has no data to take a slice of.
		all.stride = int(max(all.length, 1))
		all.wide = make([]float32, all.lines*int64(all.stride))
	}
	return all
}

func elements[T any](data []byte) []T {
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(data))), len(data)/int(unsafe.Sizeof(*new(T))))
}

// eachLine calls fn with every line of a matrix of halves, and with the part of wide that matches the line.
func (m *matrices) eachLine(index int64, fn func(narrow []uint16, wide []float32)) {
	for line := int64(0); line < m.lines && m.length > 0; line++ {
		fn(elements[uint16](m.data)[index*m.BatchStride+line*m.Stride:][:m.length], m.wide[line*m.length:])
	}
}

func (m *matrices) operand(index int64) sgemm.Matrix {
	return sgemm.Matrix{Data: m.floats(index), Stride: m.stride, Transposed: m.ColumnMajor != 0}
}

func (m *matrices) floats(index int64) []float32 {
	if m.wide == nil {
		return elements[float32](m.data)[index*m.BatchStride:]
	}
	if widen := halves[m.DType].Widen; index == 0 || m.BatchStride != 0 {
		m.eachLine(index, func(narrow []uint16, wide []float32) {
			for i, bits := range narrow {
				wide[i] = widen(bits)
			}
		})
	}
	return m.wide
}

// store writes back what floats returned.
func (m *matrices) store(index int64) {
	if round := halves[m.DType].Narrow; m.wide != nil {
		m.eachLine(index, func(narrow []uint16, wide []float32) {
			for i := range narrow {
				narrow[i] = round(wide[i])
			}
		})
	}
}

// Package sgemm multiplies matrices of float32 on the CPU, with the machine's BLAS or else in Go.
package sgemm

import (
	"math"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/gonum"
)

// Matrix is an operand, row by row unless it is transposed.
type Matrix struct {
	Data []float32
	// Stride is from one stored row to the next.
	Stride     int
	Transposed bool
}

func (m Matrix) at(row, column int) *float32 {
	if m.Transposed {
		row, column = column, row
	}
	return &m.Data[row*m.Stride+column]
}

// Product is C = Alpha·A·B + Beta·C, where A is M by K and B is K by N. C is not transposed. If Beta is zero C is not
// read, and if Alpha is zero A and B are not.
type Product struct {
	M, N, K     int
	Alpha, Beta float32
	A, B, C     Matrix
}

// Library computes products. Its zero value does so in Go. It is safe for concurrent use.
type Library struct {
	file  string
	sgemm cblasSgemm
}

// Name returns the library's file, or "gonum".
func (l *Library) Name() string {
	if l.sgemm == nil {
		return "gonum"
	}
	return l.file
}

// Multiply blocks until it has computed p.
func (l *Library) Multiply(p *Product) {
	switch {
	case p.Alpha == 0 || p.K == 0:
		p.scale()
	case l.sgemm != nil && max(p.M, p.N, p.K, p.A.Stride, p.B.Stride, p.C.Stride) <= math.MaxInt32:
		l.sgemm.multiply(p)
	default:
		p.inGo()
	}
}

// inGo computes the product with gonum. That would multiply A by Alpha first, which can overflow where the result
// does not, so any other Alpha than one is applied afterwards.
func (p *Product) inGo() {
	sums := *p
	if p.Alpha != 1 {
		sums.Beta, sums.C = 0, Matrix{Data: make([]float32, p.M*p.N), Stride: p.N}
	}
	gonum.Implementation{}.Sgemm(p.A.layout(), p.B.layout(), p.M, p.N, p.K, 1,
		p.A.Data, p.A.Stride, p.B.Data, p.B.Stride, sums.Beta, sums.C.Data, sums.C.Stride)
	sums.addSkippedTerms()
	if p.Alpha == 1 {
		return
	}
	p.scale()
	for i := range p.M {
		row := p.C.Data[i*p.C.Stride:]
		for j, sum := range sums.C.Data[i*p.N:][:p.N] {
			row[j] += p.Alpha * sum
		}
	}
}

func (m Matrix) layout() blas.Transpose {
	if m.Transposed {
		return blas.Trans
	}
	return blas.NoTrans
}

// scale multiplies C by Beta, which is all of a product that has no terms.
func (p *Product) scale() {
	for i := range p.M {
		row := p.C.Data[i*p.C.Stride:][:p.N]
		if p.Beta == 0 {
			clear(row)
		}
		for j := range row {
			row[j] *= p.Beta
		}
	}
}

// addSkippedTerms completes gonum's result. Gonum leaves out the terms whose element of A is zero, and such a term is
// NaN if its element of B is not finite. Only where B alone is transposed does gonum compute every term.
func (p *Product) addSkippedTerms() {
	if p.B.Transposed && !p.A.Transposed {
		return
	}
	var zeros []int // It has the rows in which column l of A is zero.
	for l := range p.K {
		zeros = zeros[:0]
		for i := range p.M {
			if *p.A.at(i, l) == 0 {
				zeros = append(zeros, i)
			}
		}
		for j := 0; j < p.N && len(zeros) > 0; j++ {
			if term := 0 * *p.B.at(l, j); term != 0 {
				for _, i := range zeros {
					*p.C.at(i, j) = term
				}
			}
		}
	}
}

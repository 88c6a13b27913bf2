// Package sgemm multiplies matrices of float32 on the CPU. It uses a BLAS library of the machine if there is one, and
// otherwise gonum, which is written in Go.
package sgemm

import (
	"math"

	"gonum.org/v1/gonum/blas"
	"gonum.org/v1/gonum/blas/gonum"
)

// Matrix is one operand of a product. Its elements are stored row by row, or column by column if it is Transposed.
type Matrix struct {
	Data []float32
	// Stride is the number of elements from the start of one stored row, or column, to the next.
	Stride     int
	Transposed bool
}

func (m Matrix) at(row, column int) *float32 {
	if m.Transposed {
		row, column = column, row
	}
	return &m.Data[row*m.Stride+column]
}

// Product describes C = Alpha·A·B + Beta·C, where A is M by K and B is K by N. C must not be transposed. If Beta is
// zero, C is not read. If Alpha is zero, A and B are not read.
type Product struct {
	M, N, K     int
	Alpha, Beta float32
	A, B, C     Matrix
}

// Library computes products, and is safe for concurrent use. The zero Library computes them in Go.
type Library struct {
	file  string
	sgemm cblasSgemm
}

// Name returns the name of the library's file, or "gonum" if Go computes the products.
func (l *Library) Name() string {
	if l.sgemm == nil {
		return "gonum"
	}
	return l.file
}

// Multiply computes p, and blocks until the result is in p.C. A product whose sizes do not fit in 32 bits is computed
// in Go, because the library's integers may have only that many.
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

// inGo computes the product with gonum. Gonum would multiply A by Alpha first, which can overflow although the result
// does not. So unless Alpha is one, the sums are computed apart and multiplied by Alpha afterwards.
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

// scale multiplies C by Beta, which is all that a product with no terms has to do. If Beta is zero, C becomes zero even
// where it held NaN.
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

// addSkippedTerms corrects gonum's result for infinities and NaN. Gonum skips each term whose element of A is zero, but
// such a term is NaN if its element of B is not finite. Gonum computes every term only if B is transposed and A is not.
func (p *Product) addSkippedTerms() {
	if p.B.Transposed && !p.A.Transposed {
		return
	}
	var zeros []int // zeros has the rows in which column l of A is zero.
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

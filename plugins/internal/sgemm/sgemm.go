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
		transposes := map[bool]blas.Transpose{false: blas.NoTrans, true: blas.Trans}
		gonum.Implementation{}.Sgemm(transposes[p.A.Transposed], transposes[p.B.Transposed], p.M, p.N, p.K,
			p.Alpha, p.A.Data, p.A.Stride, p.B.Data, p.B.Stride, p.Beta, p.C.Data, p.C.Stride)
		p.addSkippedTerms()
	}
}

// scale computes a product that has no terms.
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

// addSkippedTerms completes gonum's result. Gonum leaves out the terms in which Alpha·A is zero, and such a term is
// not zero if its element of B is infinite or NaN. Only where B alone is transposed does gonum compute every term.
func (p *Product) addSkippedTerms() {
	if p.B.Transposed && !p.A.Transposed {
		return
	}
	for l := range p.K {
		for j := range p.N {
			b := *p.B.at(l, j)
			if b*0 == 0 {
				continue
			}
			for i := range p.M {
				if a := *p.A.at(i, l); p.Alpha*a == 0 {
					*p.C.at(i, j) += p.Alpha * (a * b)
				}
			}
		}
	}
}

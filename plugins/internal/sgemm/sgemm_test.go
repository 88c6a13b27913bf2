package sgemm

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
)

// Small integers keep every sum exact, so all libraries must give the definition's very values.
func TestEachLibraryGivesTheDefinitionsAnswer(t *testing.T) {
	inf := float32(math.Inf(1))
	for name, path := range map[string]func(*testing.T) string{
		"gonum":        func(*testing.T) string { return none },
		"NumPy's BLAS": func(t *testing.T) string { return Path(t, "python", "lib/libcblas.so.3") },
		"JAX's BLAS":   func(t *testing.T) string { return Path(t, "jax", "lib/libcblas.so.3") },
	} {
		t.Run(name, func(t *testing.T) {
			l, r := Must(Load(path(t))), rand.New(rand.NewPCG(1, 2))
			matrix := func(rows, columns int, transposed bool) Matrix {
				if transposed {
					rows, columns = columns, rows
				}
				m := Matrix{Stride: columns + 1 + r.IntN(3), Transposed: transposed}
				for range max(rows, 1) * m.Stride {
					m.Data = append(m.Data, float32(r.IntN(5)-2))
				}
				for range r.IntN(3) {
					m.Data[r.IntN(len(m.Data))] = []float32{inf, -inf, inf - inf}[r.IntN(3)]
				}
				return m
			}
			for round := range 300 {
				most := []int{3, 20, 140}[round%10/8+round%10/4%2]
				p := Product{M: 1 + r.IntN(most), N: 1 + r.IntN(most), K: r.IntN(most), Alpha: float32(r.IntN(4) - 1), Beta: float32(r.IntN(4) - 1)}
				p.A, p.B, p.C = matrix(p.M, p.K, r.IntN(2) == 0), matrix(p.K, p.N, r.IntN(2) == 0), matrix(p.M, p.N, false)
				want := byDefinition(p)
				l.Multiply(&p)
				if !slices.EqualFunc(p.C.Data, want, func(a, b float32) bool { return a == b || (a != a && b != b) }) {
					t.Fatalf("round %d: %d by %d by %d with the factors %v and %v is wrong", round, p.M, p.N, p.K, p.Alpha, p.Beta)
				}
			}
		})
	}
}

func byDefinition(p Product) []float32 {
	p.C.Data = slices.Clone(p.C.Data)
	for i := range p.M {
		for j := range p.N {
			var sum float32
			for l := 0; l < p.K && p.Alpha != 0; l++ {
				sum += p.Alpha * *p.A.at(i, l) * *p.B.at(l, j)
			}
			if p.Beta != 0 {
				sum += p.Beta * *p.C.at(i, j)
			}
			*p.C.at(i, j) = sum
		}
	}
	return p.C.Data
}

func TestALibraryThatWillNotDoIsNamed(t *testing.T) {
	Fails(t, ErrOf(Load("libc.so.6")), nil, "lacks cblas_sgemm")
	Fails(t, ErrOf(Load("/absent/libblas.so")), nil, "/absent/libblas.so")
	skipping := Library{sgemm: func(_, _, _, _, _, _ int, _ float32, _ *float32, _ int, _ *float32, _ int, _ float32, _ *float32, _ int) {
	}}
	if skipping.keepsNaN() {
		t.Error("a library that leaves out zeros is accepted")
	}
}

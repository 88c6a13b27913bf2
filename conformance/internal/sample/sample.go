// Package sample has the sizes that the cases use, and makes the bytes that they write and expect. It never calls a
// backend.
package sample

import (
	"bytes"
	"crypto/subtle"
	"encoding/binary"
	"math/rand/v2"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
)

// Small is the size in bytes of most buffers. It is the size of a probe kernel's array, so any such buffer can be a
// kernel's argument.
const Small = 4096

// Large is a size that does not fit in 32 bits.
const Large = 1<<32 + 1<<20

// PathSizes has a size for each way in which a driver is likely to move bytes: as an immediate value, through a staging
// buffer, and by DMA.
var PathSizes = []int64{1, 4, 64, Small, 1<<16 + 3, 1 << 20, 5 << 20}

// Noise returns n bytes that look random, and are the same for the same seed. Unlike a repeated value, they show a byte
// that has landed at the wrong offset.
func Noise(n int64, seed byte) []byte {
	b, source := make([]byte, n+7), rand.NewPCG(uint64(seed), 0)
	for at := int64(0); at < n; at += 8 {
		binary.LittleEndian.PutUint64(b[at:], source.Uint64())
	}
	return b[:n:n]
}

// Unlike returns bytes that each differ from those of want. A case reads into them, so that a byte which the read
// leaves out cannot be right by chance.
func Unlike(want []byte) []byte { return UnlikeIn(nil, want) }

// UnlikeIn is [Unlike], and uses the memory of room if that is large enough.
func UnlikeIn(room, want []byte) []byte {
	b := slices.Grow(room[:0], len(want))[:len(want)]
	for done := 0; done < len(want); {
		done += subtle.XORBytes(b[done:], want[done:], ones)
	}
	return b
}

// ones has every bit set.
var ones = Repeat(Small, 0xFF)

// Repeat returns n bytes that repeat the pattern. n should be a multiple of the pattern's length.
func Repeat(n int64, pattern ...byte) []byte { return bytes.Repeat(pattern, int(n)/len(pattern)) }

// Filled returns what a fill leaves in size bytes: the low width bytes of pattern, repeated.
func Filled(size int64, pattern uint32, width int) []byte {
	return Repeat(size, binary.LittleEndian.AppendUint32(nil, pattern)[:width]...)
}

// List calls at with each index from 0 up to n, in that order, and returns the n results.
func List[T any](n int, at func(i int) T) []T {
	values := make([]T, n)
	for i := range values {
		values[i] = at(i)
	}
	return values
}

// Series returns the n values that at gives, as a device stores them.
func Series[T uint32 | float32 | float64](n int, at func(i int) T) []byte {
	return check.Get(binary.Append(nil, binary.LittleEndian, List(n, at)))
}

// Spliced returns a copy of base with part written over it at offset.
func Spliced(base []byte, offset int64, part []byte) []byte {
	out := slices.Clone(base)
	copy(out[offset:], part)
	return out
}

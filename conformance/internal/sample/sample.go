package sample

import (
	"bytes"
	"crypto/subtle"
	"encoding/binary"
	"math/rand/v2"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
)

// Small is the size of most buffers: that of the probe kernels' arrays.
const Small = 4096

// Large is a size that 32 bits cannot hold.
const Large = 1<<32 + 1<<20

// PathSizes has a size for each path that a driver is likely to have: immediate values, staging, and DMA.
var PathSizes = []int64{1, 4, 64, Small, 1<<16 + 3, 1 << 20, 5 << 20}

// Noise returns bytes that differ for each seed, so that misplaced ones show.
func Noise(n int64, seed byte) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b) // It cannot fail.
	return b
}

// Unlike returns bytes that all differ from want, so that one that a read leaves out shows.
func Unlike(want []byte) []byte {
	b := bytes.Repeat([]byte{0xFF}, len(want))
	subtle.XORBytes(b, b, want)
	return b
}

func Repeat(n int64, pattern ...byte) []byte { return bytes.Repeat(pattern, int(n)/len(pattern)) }

func Filled(size int64, pattern uint32, width int) []byte {
	return Repeat(size, binary.LittleEndian.AppendUint32(nil, pattern)[:width]...)
}

func Series[T uint32 | float32 | float64](n int, at func(i int) T) []byte {
	values := make([]T, n)
	for i := range values {
		values[i] = at(i)
	}
	return check.Get(binary.Append(nil, binary.LittleEndian, values))
}

func Spliced(base []byte, offset int64, part []byte) []byte {
	out := slices.Clone(base)
	copy(out[offset:], part)
	return out
}

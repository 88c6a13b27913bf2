package conformance

import (
	"bytes"
	"crypto/subtle"
	"encoding/binary"
	"math/rand/v2"
	"slices"
)

// small is the size of most buffers: that of the probe kernels' arrays.
const small = 4 * probeElements

// large is a size that 32 bits cannot hold.
const large = 1<<32 + 1<<20

// pathSizes has a size for each path that a driver is likely to have: immediate values, staging, and DMA.
var pathSizes = []int64{1, 4, 64, small, 1<<16 + 3, 1 << 20, 5 << 20}

// noise returns bytes that differ for each seed, so that misplaced ones show.
func noise(n int64, seed byte) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(b) // It cannot fail.
	return b
}

// unlike returns bytes that all differ from want, so that one that a read leaves out shows.
func unlike(want []byte) []byte {
	b := bytes.Repeat([]byte{0xFF}, len(want))
	subtle.XORBytes(b, b, want)
	return b
}

func repeat(n int64, pattern ...byte) []byte { return bytes.Repeat(pattern, int(n)/len(pattern)) }

func filled(size int64, pattern uint32, width int) []byte {
	return repeat(size, binary.LittleEndian.AppendUint32(nil, pattern)[:width]...)
}

func series[T uint32 | float32 | float64](n int, at func(i int) T) []byte {
	values := make([]T, n)
	for i := range values {
		values[i] = at(i)
	}
	return get(binary.Append(nil, binary.LittleEndian, values))
}

func spliced(base []byte, offset int64, part []byte) []byte {
	out := slices.Clone(base)
	copy(out[offset:], part)
	return out
}

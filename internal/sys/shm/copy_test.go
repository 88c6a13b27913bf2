package shm

import (
	"bytes"
	"math/rand/v2"
	"testing"
)

func TestCopyUncachedIsCopy(t *testing.T) {
	src := make([]byte, 400)
	_, _ = rand.NewChaCha8([32]byte{}).Read(src)
	for offset := range 65 {
		for size := range 300 {
			got, want := make([]byte, 400), make([]byte, 400)
			CopyUncached(got[offset:offset+size], src[3:250])
			copy(want[offset:offset+size], src[3:250])
			if !bytes.Equal(got, want) {
				t.Fatalf("%d bytes at offset %d differ", size, offset)
			}
		}
	}
}

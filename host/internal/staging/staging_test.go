package staging_test

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host/internal/core/coretest"
	"github.com/backplane/backplane/host/internal/memory"
	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/host/internal/staging"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/sdk"
)

// open returns a stream of the CPU, posing as a device whose memory the host cannot reach.
func open(t *testing.T) *order.Stream {
	d, _ := coretest.Open(t, cpu.Provider(), func(info *sdk.DeviceInfo) { info.DLPack.Type = dlpack.CUDA })
	return d.Default
}

func TestSizesAroundTheChunks(t *testing.T) {
	s, random := open(t), rand.NewChaCha8([32]byte{})
	for _, size := range []int64{0, 1, 2<<20 - 1, 2 << 20, 2<<20 + 1, 6 << 20, 70<<20 + 3} {
		want, got, span := make([]byte, size), make([]byte, size), coretest.Alloc(s, size)
		Must(random.Read(want))
		if OK(t, staging.Upload(t.Context(), s, poolOf(s), span, want),
			staging.Download(t.Context(), s, poolOf(s), got, span)); !bytes.Equal(got, want) {
			t.Errorf("%d bytes differ", size)
		}
		span.Storage.Release()
	}
	if stats := poolOf(s).Stats(); stats.Reserved == 0 || stats.Allocated != 0 {
		t.Errorf("the chunks were not used, or not released: %+v", stats)
	}
}

func TestASmallUploadKeepsItsOwnCopyAndDoesNotWait(t *testing.T) {
	s := open(t)
	gate, span, data := Must(s.Hold(t.Context())), coretest.Alloc(s, 2), []byte{1}
	OK(t, staging.Upload(t.Context(), s, poolOf(s), span.Slice(0, 1), data))
	data[0] = 2
	OK(t, staging.Upload(t.Context(), s, poolOf(s), span.Slice(1, 1), data), s.Device.OpenGate(gate))
	got := make([]byte, 2)
	if OK(t, staging.Download(t.Context(), s, poolOf(s), got, span)); !bytes.Equal(got, []byte{1, 2}) {
		t.Errorf("got %v", got)
	}
}

func TestADownloadReportsAnEarlierFailureOnce(t *testing.T) {
	s := open(t)
	span, got := coretest.Alloc(s, 9<<20), make([]byte, 9<<20)
	OK(t, s.Callback(t.Context(), func() { panic("boom") }))
	Fails(t, staging.Download(t.Context(), s, poolOf(s), got, span), sdk.ErrWorkFailed, "boom")
	OK(t, staging.Download(t.Context(), s, poolOf(s), got, span))
}

func poolOf(s *order.Stream) *memory.Heap { return &coretest.DeviceOf(s).Staging }

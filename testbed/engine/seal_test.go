//go:build linux

package engine_test

import (
	"bytes"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// weightsOf returns durable memory that is full of sevens, and its buffer.
func weightsOf(t *testing.T, s *host.Stream, size int64) (*host.Durable, *host.Buffer) {
	m := Must(s.Device().AllocDurable(size))
	b := Must(m.Attach(s.Device()))
	OK(t, s.Fill(b, 7), s.Synchronize(t.Context()))
	return m, b
}

// NVIDIA's driver faults a read of memory whose protection it is changing, and the simulator does too.
func TestSealingDisturbsNoReader(t *testing.T) {
	on(t, cpuAndGPUs, func(t *testing.T, s *host.Stream) {
		const size = 2 << 20
		ctx, d := t.Context(), s.Device()
		other, copied, got := Must(d.NewStream(nil)), Must(s.Alloc(size)), make([]byte, size)
		for range 20 {
			m, b := weightsOf(t, s, size)
			var readers sync.WaitGroup
			started, sealed := make(chan struct{}), make(chan struct{})
			for _, read := range []func() error{
				func() error { return errors.Join(s.Copy(copied, b), s.Copy(copied, b), s.Synchronize(ctx)) },
				func() error { return other.Download(ctx, got, b) },
			} {
				readers.Go(func() {
					err := read()
					started <- struct{}{}
					for ; err == nil; err = read() {
						select {
						case <-sealed:
							return
						default:
						}
					}
					t.Error(err)
				})
			}
			<-started
			<-started
			err := m.Seal(ctx)
			close(sealed)
			readers.Wait()
			OK(t, err, s.Synchronize(ctx), b.Close(), m.Close())
			if bytes.Count(got, []byte{7}) != size {
				t.Fatal("a download during the seal has other bytes")
			}
		}
	})
}

func TestSealingLetsTheHolderOfAGateGoOn(t *testing.T) {
	on(t, cpuAndGPUs, func(t *testing.T, s *host.Stream) {
		m, b := weightsOf(t, s, 64)
		copied, sealed := Must(s.Alloc(64)), make(chan error, 1)
		gate := Must(s.Hold())
		OK(t, s.Copy(copied, b))
		go func() { sealed <- m.Seal(t.Context()) }()
		Eventually(t, time.Minute, "the seal begins", b.ReadOnly)
		// The seal always finds one more read behind a gate, and each pause must end for the next read to be queued.
		for range 6 {
			next := Must(s.Hold())
			OK(t, s.Copy(copied, b), gate.Release())
			gate = next
			select {
			case err := <-sealed:
				t.Fatalf("the seal returned %v while a read was held", err)
			case <-time.After(5 * time.Millisecond):
			}
		}
		OK(t, gate.Release(), <-sealed, s.Synchronize(t.Context()))
	})
}

func TestSealingDisturbsNoPeer(t *testing.T) {
	s := open(t, "cuda")
	ctx, d := t.Context(), s.Device()
	if !d.Has(sdk.CapPeer) {
		t.Skip("needs two GPUs")
	}
	const size = 2 << 20
	theirs := Must(d.Runtime().Device(ctx, "cuda:1")).DefaultStream()
	copied := Must(theirs.Alloc(size))
	for range 20 {
		m, b := weightsOf(t, s, size)
		sealed := make(chan error, 1)
		go func() { sealed <- m.Seal(ctx) }()
		for len(sealed) == 0 {
			OK(t, theirs.CopyPeer(ctx, copied, b))
		}
		OK(t, <-sealed, theirs.Synchronize(ctx), b.Close(), m.Close())
	}
	holds(t, theirs, Must(copied.Slice(0, 2)), uint8(7), 7)
}

package harness

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// Tracked is a device that counts its live handles, so that the runner can tell what a case or a host has leaked. Each
// method that makes or releases a handle passes the call on to the real device, and counts it if it succeeds.
type Tracked struct {
	driver.Device
	// Ordinal is the device's number among the subject's, where the device under test is 0.
	Ordinal int
	// RealOrdinal turns such a number into the backend's own.
	RealOrdinal func(int) int
	Info        sdk.DeviceInfo

	// These count the live handles of each kind.
	Memories, streams, Events, gates, Modules, graphs atomic.Int64
}

// live describes the handles that have not been released, or returns "".
func (p *Tracked) live() string {
	var parts []string
	for _, c := range []struct {
		name  string
		count *atomic.Int64
	}{
		{"memory", &p.Memories}, {"stream", &p.streams}, {"event", &p.Events}, {"gate", &p.gates}, {"module", &p.Modules}, {"graph", &p.graphs},
	} {
		if n := c.count.Load(); n != 0 {
			parts = append(parts, fmt.Sprintf("%d %s handle(s)", n, c.name))
		}
	}
	return strings.Join(parts, ", ")
}

// up returns a function that passes on the results of a call that makes a handle, and counts the handle.
func up[H any](count *atomic.Int64) func(H, error) (H, error) {
	return func(h H, err error) (H, error) {
		if err == nil {
			count.Add(1)
		}
		return h, err
	}
}

// down passes on the error of a call that releases a handle, and takes the handle off the count.
func down(count *atomic.Int64, err error) error {
	if err == nil {
		count.Add(-1)
	}
	return err
}

// Close does nothing, so that the device stays open for the next case when a host closes it.
func (*Tracked) Close() error { return nil }

// CopyPeer gives the backend its own ordinal for the peer.
func (p *Tracked) CopyPeer(s sdk.Stream, dst sdk.Region, ordinal int, src sdk.Region) error {
	return p.Device.CopyPeer(s, dst, p.RealOrdinal(ordinal), src)
}

// WaitPeerEvent gives the backend its own ordinal for the peer.
func (p *Tracked) WaitPeerEvent(s sdk.Stream, ordinal int, e sdk.Event) error {
	return p.Device.WaitPeerEvent(s, p.RealOrdinal(ordinal), e)
}

func (p *Tracked) Alloc(size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
	return up[sdk.Memory](&p.Memories)(p.Device.Alloc(size, opts))
}

func (p *Tracked) Pin(pages []byte) (sdk.Memory, error) {
	return up[sdk.Memory](&p.Memories)(p.Device.Pin(pages))
}

func (p *Tracked) Borrow(addr uintptr, size int64, opts sdk.AllocOptions) (sdk.Memory, error) {
	return up[sdk.Memory](&p.Memories)(p.Device.Borrow(addr, size, opts))
}

func (p *Tracked) OpenMemory(shared sdk.SharedMemory) (sdk.Memory, error) {
	return up[sdk.Memory](&p.Memories)(p.Device.OpenMemory(shared))
}

func (p *Tracked) NewStream(opts sdk.StreamOptions) (sdk.Stream, error) {
	return up[sdk.Stream](&p.streams)(p.Device.NewStream(opts))
}

func (p *Tracked) WrapStream(native uintptr) (sdk.Stream, error) {
	return up[sdk.Stream](&p.streams)(p.Device.WrapStream(native))
}

func (p *Tracked) NewEvent(opts sdk.EventOptions) (sdk.Event, error) {
	return up[sdk.Event](&p.Events)(p.Device.NewEvent(opts))
}

func (p *Tracked) OpenEvent(token []byte) (sdk.Event, error) {
	return up[sdk.Event](&p.Events)(p.Device.OpenEvent(token))
}

func (p *Tracked) Hold(s sdk.Stream) (sdk.Gate, error) {
	return up[sdk.Gate](&p.gates)(p.Device.Hold(s))
}

func (p *Tracked) LoadModule(ctx context.Context, src sdk.Source) (sdk.Module, error) {
	return up[sdk.Module](&p.Modules)(p.Device.LoadModule(ctx, src))
}

func (p *Tracked) EndCapture(s sdk.Stream) (sdk.Graph, error) {
	return up[sdk.Graph](&p.graphs)(p.Device.EndCapture(s))
}

func (p *Tracked) Free(m sdk.Memory) error { return down(&p.Memories, p.Device.Free(m)) }
func (p *Tracked) DestroyStream(s sdk.Stream) error {
	return down(&p.streams, p.Device.DestroyStream(s))
}
func (p *Tracked) DestroyEvent(e sdk.Event) error  { return down(&p.Events, p.Device.DestroyEvent(e)) }
func (p *Tracked) Release(g sdk.Gate) error        { return down(&p.gates, p.Device.Release(g)) }
func (p *Tracked) UnloadModule(m sdk.Module) error { return down(&p.Modules, p.Device.UnloadModule(m)) }
func (p *Tracked) DestroyGraph(g sdk.Graph) error  { return down(&p.graphs, p.Device.DestroyGraph(g)) }

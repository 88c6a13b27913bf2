package collectives

import (
	"slices"
	"sync"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/sdk"
)

// capturedGroups knows whose collectives are in a device's own captures and graphs. Each is a user of its groups.
type capturedGroups struct {
	graphs handle.Table[sdk.Graph, []*batch]

	// mu guards captures, which is by the stream that began each.
	mu       sync.Mutex
	captures map[sdk.Stream]*groupCapture
}

type groupCapture struct {
	id uint64
	// batches has one batch for each group.
	batches []*batch
}

func (c *capturedGroups) begin(s sdk.Stream, id uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.captures == nil {
		c.captures = map[sdk.Stream]*groupCapture{}
	}
	c.captures[s] = &groupCapture{id: id}
}

// batchOf returns the batch of g in a capture, and the groups that have work there already. The batch is nil for a
// capture that did not begin here.
func (c *capturedGroups) batchOf(id uint64, g *group) (_ *batch, earlier []*group) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, capture := range c.captures {
		if capture.id != id {
			continue
		}
		for _, b := range capture.batches {
			earlier = append(earlier, b.group)
		}
		if i := slices.Index(earlier, g); i >= 0 {
			return capture.batches[i], earlier
		}
		g.users.Add(1)
		b := newBatch(g, true)
		capture.batches = append(capture.batches, b)
		return b, earlier
	}
	return nil, nil
}

// end gives the batches of the capture on s to graph, which is zero if the capture has failed.
func (c *capturedGroups) end(s sdk.Stream, graph sdk.Graph) {
	c.mu.Lock()
	defer c.mu.Unlock()
	capture := c.captures[s]
	delete(c.captures, s)
	switch {
	case capture == nil || len(capture.batches) == 0:
	case graph == 0:
		releaseBatches(capture.batches)
	default:
		c.graphs.Put(graph, capture.batches)
	}
}

func releaseBatches(batches []*batch) {
	for _, b := range batches {
		b.release()
		b.group.release()
	}
}

func (d *Device) CaptureBegan(s sdk.Stream) {
	if d.backend.Outcomes.Needed() {
		id, _ := d.gpu.CaptureID(s) // Without a number, the capture takes no collectives.
		d.captured.begin(s, id)
	}
}

func (d *Device) CaptureEnded(s sdk.Stream, graph sdk.Graph) { d.captured.end(s, graph) }

func (d *Device) Replay(s sdk.Stream, graph sdk.Graph, launch func() error) error {
	batches, _ := d.captured.graphs.Get(graph)
	if len(batches) == 0 {
		return launch()
	}
	return d.watched(s, batches, func() error { return d.relayAround(s, batches, launch) })
}

func (d *Device) DestroyGraph(graph sdk.Graph, destroy func() error) error {
	batches, _ := d.captured.graphs.Remove(graph)
	defer releaseBatches(batches)
	return destroy()
}

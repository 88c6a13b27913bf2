package gpu

import (
	"sync"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/sdk"
)

// capturedGroups knows whose collectives are in a device's own captures and graphs. Each is a user of its groups.
type capturedGroups struct {
	graphs handle.Table[sdk.Graph, []*group]

	// mu guards captures, which is by the stream that began each.
	mu       sync.Mutex
	captures map[sdk.Stream]*groupCapture
}

type groupCapture struct {
	id     uint64
	groups []*group
}

func (c *capturedGroups) begin(s sdk.Stream, id uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.captures == nil {
		c.captures = map[sdk.Stream]*groupCapture{}
	}
	c.captures[s] = &groupCapture{id: id}
}

// add reports false for a capture that did not begin here.
func (c *capturedGroups) add(id uint64, g *group) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, capture := range c.captures {
		if capture.id == id {
			capture.groups = g.with(capture.groups)
			return true
		}
	}
	return false
}

// end gives the groups of the capture on s to graph, which is zero if the capture has failed.
func (c *capturedGroups) end(s sdk.Stream, graph sdk.Graph) {
	c.mu.Lock()
	defer c.mu.Unlock()
	capture := c.captures[s]
	delete(c.captures, s)
	switch {
	case capture == nil || len(capture.groups) == 0:
	case graph == 0:
		releaseGroups(capture.groups)
	default:
		c.graphs.Put(graph, capture.groups)
	}
}

func releaseGroups(groups []*group) {
	for _, g := range groups {
		g.release()
	}
}

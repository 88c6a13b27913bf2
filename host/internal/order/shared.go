package order

import (
	"cmp"

	"github.com/backplane/backplane/sdk"
)

// streamPool has the shared streams of one priority, which are made as they are reached.
type sharedStreams struct {
	streams []*Stream
	next    int
}

// poolSize is the number of hardware queues, since a larger pool adds no overlap, and its
// streams only get in each other's way.
func (d *Device) poolSize() int64 {
	const fewest, usual, most = 2, 8, 32
	queues, _ := d.Info.Properties.Int(sdk.PropHardwareQueues)
	return min(max(cmp.Or(queues, usual), fewest), most)
}

// PooledStream returns the pool's next stream, which the caller releases. The caller has
// entered the device.
func (d *Device) PooledStream(priority int) (*Stream, error) {
	d.mu.Lock()
	pool := d.pools[priority]
	if pool == nil {
		pool = &sharedStreams{streams: make([]*Stream, d.poolSize())}
		d.pools[priority] = pool
	}
	slot := &pool.streams[pool.next%len(pool.streams)]
	pool.next++
	s := *slot
	d.mu.Unlock()
	if s != nil {
		s.Retain()
		return s, nil
	}
	s, err := d.NewStream(priority)
	if err != nil {
		return nil, err
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if *slot == nil { // If another caller was faster, this one has a stream to itself.
		s.Retain()
		*slot = s
	}
	return s, nil
}

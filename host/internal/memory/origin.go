package memory

import (
	"github.com/backplane/backplane/host/internal/alloc"
	"github.com/backplane/backplane/host/internal/order"
)

// Origin is where the memory of a storage came from, and where that memory goes when the storage is released.
type Origin interface {
	// Effort says what GiveBack may do, which decides when and on which goroutine it is called.
	Effort() Effort
	// GiveBack takes the memory back. All work on the memory has finished by then, except in a [Cached] origin. There,
	// lastUse is the latest work that may still be running on the stream whose cache the memory came from.
	GiveBack(lastUse order.Position)
}

// Effort is what it takes to give memory back to its origin.
type Effort uint8

const (
	// Cached memory only changes the heap's books. GiveBack is called under the heap's mutex, even during a capture.
	Cached Effort = iota
	// Quick memory may need a call to the backend or to another library, but that call waits for no queued work.
	Quick
	// Blocking memory needs a call that may wait for the whole device, so it is given back on the disposer's goroutine.
	Blocking
)

// cachedBlock is the origin of a storage that is a block of the cache.
type cachedBlock alloc.Block[*Segment]

func (*cachedBlock) Effort() Effort { return Cached }

// GiveBack puts the block into the cache, and remembers lastUse for the block's next user.
func (c *cachedBlock) GiveBack(lastUse order.Position) {
	block, h := (*alloc.Block[*Segment])(c), c.Segment.Data.heap
	if lastUse.Seq != 0 && block.Segment.Pool() != h.poolOf(lastUse.Stream) {
		lastUse.Seq = 0 // That stream has finished and gone meanwhile, and the segment is in another stream's cache now.
	}
	h.blocks.Park(block, lastUse.Seq)
}

// nowhere is the origin of a storage that has no memory: one of zero bytes, or one whose memory has been given back.
type nowhere struct{}

func (nowhere) Effort() Effort          { return Cached }
func (nowhere) GiveBack(order.Position) {}

// wholeSegment is the origin of a storage that has a segment to itself, which is freed along with the storage.
type wholeSegment Segment

func (w *wholeSegment) Effort() Effort          { return w.freeing }
func (w *wholeSegment) GiveBack(order.Position) { w.Object.Close() }

package order

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/sdk"
)

// TryProducer returns the stream of the last write, which the caller releases, if another library
// can carry on there with no more ado. Otherwise it returns nil. It calls no driver.
func (r *Resource) TryProducer() *Stream {
	s := r.Inherited.Stream
	if s == nil || r.producer.Load() != s || s.MayCapture() || !s.TryRetain() {
		return nil
	}
	return s
}

// IsReadyOn reports whether work on s comes after all work on st anyway. It calls no driver.
func (r *Resource) IsReadyOn(s *Stream) bool {
	return r.onlyOn(s) && r.producer.Load() == s && !s.MayCapture()
}

// Receive prepares s for another library's work on a span. With order it follows all the work on its storage;
// without, only that of the memory's previous owners. The caller has entered the device.
func (s *Stream) Receive(ctx context.Context, a Access, followAll bool) error {
	r, accesses := a.Resource, []Access{a}
	if !followAll {
		if err := s.followPreviousOwners(ctx, accesses); err != nil {
			return err
		}
	}
	c, err := s.capturing()
	if err == nil && followAll {
		err = s.followProducer(ctx, r, c)
	}
	if err == nil && followAll {
		err = s.FollowAll(ctx, r)
	}
	if err == nil && c != nil {
		c.keep(s, accesses)
		c.Script.Add(0, damage.Plain, appendUses(nil, accesses))
	}
	return err
}

// followProducer covers what the count of operations cannot see: work that was captured, and
// other libraries' work on the producer's stream. c is the capture that s is in.
func (s *Stream) followProducer(ctx context.Context, r *Resource, c *Capture) error {
	p := r.producer.Load()
	if p == nil || p == s || !p.TryRetain() {
		return nil
	}
	defer p.Release()
	theirs, err := p.capturing()
	switch {
	case err != nil:
		return err
	case theirs != nil && theirs != c:
		return sdk.Errorf(sdk.ErrCapture, "the producer's stream is capturing and the consumer's is not in that capture")
	case theirs != nil || (c == nil && p.exposed.Load()):
		return s.FollowStream(ctx, p)
	}
	return nil
}

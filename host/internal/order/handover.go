package order

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/sdk"
)

// TryProducer returns the stream that wrote r last, which the caller releases, if another library can simply carry on
// in that stream. It can if the stream is r's home and is not capturing. Otherwise TryProducer returns nil. It calls no
// driver.
func (r *Resource) TryProducer() *Stream {
	s := r.Inherited.Stream
	if s == nil || r.producer.Load() != s || s.MayCapture() || !s.TryRetain() {
		return nil
	}
	return s
}

// IsReadyOn reports whether work on s comes after all work on r without any wait. It calls no driver.
func (r *Resource) IsReadyOn(s *Stream) bool {
	return r.onlyOn(s) && r.producer.Load() == s && !s.MayCapture()
}

// Receive prepares s for work that another library will queue there on the bytes of a. With followAll, s follows all
// the work on the resource. Without it, s follows only the work of the memory's previous users. If s is capturing, the
// capture keeps the resource. The caller has entered the device.
func (s *Stream) Receive(ctx context.Context, a Access, followAll bool) error {
	r, accesses := a.Resource, []Access{a}
	if !followAll {
		if err := s.followPreviousUsers(ctx, accesses); err != nil {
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

// followProducer makes s follow the work on r's producer that the producer's count does not include: captured work, and
// work that other libraries have queued there. c is the capture that s is in, or nil.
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

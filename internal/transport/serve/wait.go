package serve

import (
	"cmp"
	"context"
	"errors"

	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

// query asks the backend about a stream or an event, and adds the kept failure.
func (s *server) query(o *object) (done bool, err error) {
	err = s.err()
	switch {
	case err != nil:
		done = true
	case o.kind == streamKind:
		done, err = o.device.QueryStream(o.stream())
	default:
		done, err = o.device.QueryEvent(o.event())
	}
	if done {
		err = o.outcome(context.Background(), err)
	}
	return done, err
}

// sync is query for as long as it takes.
func (s *server) sync(ctx context.Context, o *object) (err error) {
	err = cmp.Or(s.err(), ctx.Err())
	switch {
	case err != nil:
	case o.kind == streamKind:
		err = o.device.SyncStream(ctx, o.stream())
	default:
		err = o.device.SyncEvent(ctx, o.event())
	}
	return o.outcome(ctx, err)
}

// outcome adds the kept failure to what the backend said of a wait.
func (o *object) outcome(ctx context.Context, err error) error {
	if err == nil && o.kind == streamKind {
		err = o.awaitAbandoned(ctx)
	}
	if canceled(err) {
		return err
	}
	return sdk.JoinFailures(err, o.report())
}

func canceled(err error) bool { return err != nil && sdk.AsError(err).Code == sdk.ErrCanceled }

// unheard keeps a stream's failure that was reported to a caller who had left.
func (o *object) unheard(err error) {
	if err != nil && o.kind == streamKind && !canceled(err) && !errors.Is(err, sdk.ErrCapture) {
		o.fail(err)
	}
}

func (s *server) queryCall(id uint64, k kind) (*proto.QueryResponse, error) {
	o, err := s.retain(id, k)
	if err != nil {
		return nil, err
	}
	defer s.drop(o)
	done, err := s.query(o)
	return &proto.QueryResponse{Done: done}, err
}

func (s *server) syncCall(ctx context.Context, req *proto.SyncRequest, k kind) (*proto.Empty, error) {
	o, err := s.retain(req.GetHandle(), k)
	if err != nil {
		return nil, err
	}
	defer s.drop(o)
	limit, end := s.interruptible(ctx, req.GetCall())
	defer end()
	if req.GetPatient() {
		limit = context.WithoutCancel(ctx)
	}
	defer o.waits.begin(limit)()
	err = s.sync(limit, o)
	if ctx.Err() != nil {
		o.unheard(err)
	}
	return empty, err
}

func (s *server) QueryStream(_ context.Context, req *proto.Handle) (*proto.QueryResponse, error) {
	return s.queryCall(req.GetHandle(), streamKind)
}

func (s *server) QueryEvent(_ context.Context, req *proto.Handle) (*proto.QueryResponse, error) {
	return s.queryCall(req.GetHandle(), eventKind)
}

func (s *server) SyncStream(ctx context.Context, req *proto.SyncRequest) (*proto.Empty, error) {
	return s.syncCall(ctx, req, streamKind)
}

func (s *server) SyncEvent(ctx context.Context, req *proto.SyncRequest) (*proto.Empty, error) {
	return s.syncCall(ctx, req, eventKind)
}

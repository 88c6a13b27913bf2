package memory

import (
	"context"

	"github.com/backplane/backplane/host/internal/damage"
	"github.com/backplane/backplane/host/internal/order"
)

// Each function here queues one operation on s, and blocks only while the queue of s is full. The caller holds a
// reference to the storage of every span.

// Copy queues a copy between two spans of the same size. uncapturable is as in [order.Operation].
func Copy(ctx context.Context, s *order.Stream, dst, src Span, uncapturable string) error {
	accesses := []order.Access{dst.Access(damage.Overwrites), src.Access(damage.Reads)}
	return s.Submit(ctx, order.Operation{Uncapturable: uncapturable}, accesses, func() error {
		if dst.Size == 0 {
			return nil
		}
		return s.QueuerLocked().Copy(s.Handle, dst.Region(), src.Region())
	})
}

// CopyPeer queues a copy from src, which is on another device of the same backend.
func CopyPeer(ctx context.Context, s *order.Stream, dst, src Span) error {
	accesses := []order.Access{dst.Access(damage.Overwrites), src.Access(damage.Reads)}
	return s.Submit(ctx, order.Operation{Uncapturable: "a peer copy", Kind: damage.Peer}, accesses, func() error {
		return s.Device.Driver.CopyPeer(s.Handle, dst.Region(), src.Storage.Device().Ordinal, src.Region())
	})
}

// Fill queues repeating the low width bytes of pattern over dst.
func Fill(ctx context.Context, s *order.Stream, dst Span, pattern uint32, width int) error {
	return s.Submit(ctx, order.Operation{}, []order.Access{dst.Access(damage.Overwrites)}, func() error {
		if dst.Size == 0 {
			return nil
		}
		return s.QueuerLocked().Fill(s.Handle, dst.Region(), pattern, width)
	})
}

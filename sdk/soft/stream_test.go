package soft

import (
	"context"
	"testing"
	"time"

	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

func TestWorkStartsWhenAnExpectedWaitDoesNotCome(t *testing.T) {
	var q Queues
	h := Must(q.NewStream(sdk.StreamOptions{}))
	s, ran := Must(q.live(h, "a test")), make(chan struct{}, 1)
	for range 100 {
		OK(t, q.SyncStream(context.Background(), h))
		s.mu.Lock()
		s.expectWait = true
		s.mu.Unlock()
		OK(t, q.Enqueue(h, func() error { ran <- struct{}{}; return nil }))
		select {
		case <-ran:
		case <-time.After(time.Minute):
			t.Fatal("the work did not start")
		}
	}
	OK(t, q.Close())
}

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

func TestAWaitLeavesLaterWorkAlone(t *testing.T) {
	var q Queues
	h := Must(q.NewStream(sdk.StreamOptions{}))
	Must(q.live(h, "a test")).expectWait = true
	running, goOn, done := make(chan struct{}), make(chan struct{}), make(chan error)
	go func() {
		Must(0, q.Callback(h, func() { close(running); <-goOn }))
		done <- q.SyncStream(context.Background(), h)
	}()
	<-running
	time.Sleep(50 * time.Millisecond) // Should the timer have started the work, the wait begins now.
	Must(q.Hold(h))
	close(goOn)
	select {
	case err := <-done:
		OK(t, err, q.Close())
	case <-time.After(10 * time.Second):
		t.Fatal("the wait is behind a gate that came after it")
	}
}

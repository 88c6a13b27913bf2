package harness

import (
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
)

// Background is a call that runs beside the case.
type Background struct {
	done chan struct{}
	seen string
}

// InBackground starts call. The trial waits for it at its end, once the gates are open.
func (t *Trial) InBackground(call func()) *Background {
	b := &Background{done: make(chan struct{})}
	t.AtEnd(Settle, b.Join)
	go func() {
		defer close(b.done)
		b.seen = check.Catch(call)
	}()
	return b
}

func (b *Background) Join() {
	<-b.done
	check.That(b.seen == "", "%s", b.seen)
}

func (b *Background) ReturnsIn(limit time.Duration) bool {
	select {
	case <-b.done:
	case <-time.After(limit):
	}
	return b.Returned()
}

func (b *Background) Returned() bool {
	select {
	case <-b.done:
		b.Join()
		return true
	default:
		return false
	}
}

// Promptly checks that call does not wait for a gate, nor for a while before it gives up. A busy
// machine can delay any one call, so it has several tries.
func (t *Trial) Promptly(what string, call func()) {
	const slow, tries = 200 * time.Millisecond, 6
	for range tries {
		start := time.Now()
		check.That(t.InBackground(func() { check.During(what, call) }).ReturnsIn(t.Timeout/3), "%s did not return while a stream was held", what)
		if time.Since(start) < slow {
			return
		}
	}
	check.Failf("%s took over %v each time while a stream was held", what, slow)
}

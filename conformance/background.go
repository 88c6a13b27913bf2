package conformance

import "time"

// background is a call that runs beside the case.
type background struct {
	done chan struct{}
	seen string
}

// inBackground starts call. The trial waits for it at its end, once the gates are open.
func (t *trial) inBackground(call func()) *background {
	b := &background{done: make(chan struct{})}
	t.atEnd(settle, b.join)
	go func() {
		defer close(b.done)
		b.seen = catch(call)
	}()
	return b
}

func (b *background) join() {
	<-b.done
	expect(b.seen == "", "%s", b.seen)
}

func (b *background) returnsIn(limit time.Duration) bool {
	select {
	case <-b.done:
	case <-time.After(limit):
	}
	return b.returned()
}

func (b *background) returned() bool {
	select {
	case <-b.done:
		b.join()
		return true
	default:
		return false
	}
}

// promptly checks that call does not wait for a gate, nor for a while before it gives up. A busy
// machine can delay any one call, so it has several tries.
func (t *trial) promptly(what string, call func()) {
	const slow, tries = 200 * time.Millisecond, 6
	for range tries {
		start := time.Now()
		expect(t.inBackground(func() { during(what, call) }).returnsIn(t.timeout/3), "%s did not return while a stream was held", what)
		if time.Since(start) < slow {
			return
		}
	}
	failf("%s took over %v each time while a stream was held", what, slow)
}

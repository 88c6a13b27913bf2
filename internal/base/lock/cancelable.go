package lock

import (
	"context"
	"sync"
)

// Cancelable is a mutex of lock rank R whose waiters give up when their context ends. It is for a mutex that is held
// across a call which may block for long. The zero Cancelable is unlocked. The goroutine that locks it unlocks it.
type Cancelable[R Rank] struct {
	// held has a value while the mutex is locked. makeHeld makes it on first use.
	held     chan struct{}
	makeHeld sync.Once
	holder   holder[R]
}

// Lock blocks until the caller has the mutex. If ctx ends first, Lock returns the context's error, and the caller
// does not have the mutex.
func (m *Cancelable[R]) Lock(ctx context.Context) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	m.makeHeld.Do(func() { m.held = make(chan struct{}, 1) })
	checkOrder[R]()
	select {
	case m.held <- struct{}{}:
		m.holder.set()
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Unlock unlocks m.
func (m *Cancelable[R]) Unlock() {
	m.holder.clear()
	<-m.held
}

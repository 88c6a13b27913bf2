package lock

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"
)

func TestAWaiterGivesUpWithItsContextAndLeavesTheMutexUsable(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m Cancelable[Opening]
		if err := m.Lock(t.Context()); err != nil {
			t.Fatal(err)
		}
		impatient, giveUp := context.WithCancel(t.Context())
		results := make(chan error, 2)
		for _, ctx := range []context.Context{impatient, t.Context()} {
			go func() { results <- m.Lock(ctx) }()
		}
		synctest.Wait()
		giveUp()
		if err := <-results; !errors.Is(err, context.Canceled) {
			t.Errorf("a waiter got %v while the mutex was held", err)
		}
		m.Unlock()
		if err := <-results; err != nil {
			t.Errorf("the patient waiter got %v", err)
		}
	})
}

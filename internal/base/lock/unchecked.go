//go:build !backplane_lockrank

package lock

import "sync"

// Mutex is a mutex of lock rank R.
type Mutex[R Rank] = sync.Mutex

// Without the build tag, nothing is checked or remembered.
type holder[R Rank] struct{}

func checkOrder[R Rank]() {}
func (*holder[R]) set()   {}
func (*holder[R]) clear() {}

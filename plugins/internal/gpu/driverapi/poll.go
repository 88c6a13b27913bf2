package driverapi

import (
	"context"
	"time"

	"golang.org/x/sys/unix"
)

// The drivers' waits cannot be interrupted, so one with a context polls: flat out
// at first, then with pauses of a fiftieth of the time waited so far.
const (
	spinTime = 100 * time.Microsecond
	maxPause = 2 * time.Millisecond
)

// Spin repeats query for about as long as going to sleep and waking would take.
func Spin(query func() (done bool, err error)) (done bool, err error) {
	done, err = query()
	if done || err != nil {
		return done, err
	}
	for start := time.Now(); !done && err == nil && time.Since(start) < spinTime; {
		done, err = query()
	}
	return done, err
}

// Poll blocks until query is done or fails, or ctx ends.
func Poll(ctx context.Context, query func() (done bool, err error)) error {
	start := time.Now()
	done, err := Spin(query)
	for ; !done && err == nil; done, err = query() {
		if err := ctx.Err(); err != nil {
			return err
		}
		pause := min(time.Since(start)/50, maxPause)
		if pause >= time.Millisecond {
			time.Sleep(pause)
			continue
		}
		// An idle Go scheduler rounds a shorter sleep up to a millisecond.
		spec := unix.NsecToTimespec(int64(pause) + 1)
		_ = unix.Nanosleep(&spec, nil) // Waking early is harmless.
	}
	return err
}

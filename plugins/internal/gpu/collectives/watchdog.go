package collectives

import (
	"context"
	"errors"
	"fmt"
	"time"
)

// noteGrace is how long a rank that has lost work waits before it aborts, so that a note which is on its way can
// still tell a peer the cause.
const noteGrace = 50 * time.Millisecond

func errNoAnswer(timeout time.Duration) error {
	return fmt.Errorf("an operation has waited for %v. Another rank has died or is late, or has not made the same call", timeout)
}

// watch runs for the life of the group, and frees it.
func (g *group) watch() {
	period := min(max(g.member.Timeout/16, time.Millisecond), 10*time.Millisecond)
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	var running *groupWork
	var age time.Duration // It counts ticks, of which a suspended process misses all but one.
	for !g.hasEnded() {
		select {
		case <-ticker.C:
		case <-g.alive.Done():
		}
		unused := g.users.Load() == 0 // It is read first, since only a user adds work.
		switch oldest := g.reap(); {
		case oldest == nil && unused:
			g.end(errLeft)
		case oldest == nil || !g.isRunning(oldest): // What its stream does first is no peer's fault.
		case oldest != running:
			running, age = oldest, 0
		default:
			g.report(g.fail)
			age += period
			if age >= time.Duration(g.timeout.Load()) {
				g.fail(errNoAnswer(time.Duration(g.timeout.Load())))
			}
		}
	}
	if g.lostWork.Load() {
		time.Sleep(noteGrace)
	}
	if errors.Is(context.Cause(g.alive), errLeft) {
		g.free(&g.lib.Destroy)
	} else {
		g.free(&g.lib.Abort)
	}
	for g.reap() != nil {
		<-ticker.C
	}
	<-g.freed
}

// isRunning reports whether w is the oldest work and has started. It fails the group if the notes show that w waits
// for ranks which have made another call.
func (g *group) isRunning(w *groupWork) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.hasEnded() || len(g.queued) == 0 || g.queued[0] != w || w.stage() != workStarted {
		return false
	}
	if err := w.difference(); err != nil {
		g.failLocked(err)
	}
	return true
}

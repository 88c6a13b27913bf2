package gpu

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/backplane/backplane/sdk"
)

// groupWork is an operation of a group, or a replay that has some.
//
// Its stream adds one to a word of host memory before it, and one after it. So the watchdog needs no
// driver, which may keep a call waiting behind the very kernel that is stuck.
type groupWork struct {
	group *group
	word  gateWord
	base  uint32
	// finished is set once it was seen to end, and failure if its group failed before that.
	finished atomic.Bool
	failure  atomic.Pointer[error]
}

// These are what a word has grown by.
const (
	workStarted = 1
	workEnded   = 2
)

func (w *groupWork) stage() uint32 { return w.word.host.Load() - w.base }

// watched calls queue, which queues work of groups on s.
func (d *device) watched(s sdk.Stream, groups []*group, queue func() error) (err error) {
	if len(groups) == 0 {
		return queue()
	}
	w, err := groups[0].begin()
	if err != nil {
		return err
	}
	mark := func(stage uint32) error {
		return d.enqueue(&d.api.WriteValue, native(s), native(s), w.word.device, uintptr(w.base+stage), 0)
	}
	if err = mark(workStarted); err == nil {
		err = d.watched(s, groups[1:], queue)
	}
	if markErr := mark(workEnded); markErr != nil {
		w.group.fail(markErr) // Nothing would tell when the work ends.
		return markErr
	}
	if err == nil {
		d.backend.outcomes.add(d.key(s), w)
	}
	return err
}

func (g *group) begin() (*groupWork, error) {
	g.reap()
	word, err := g.device.takeWord()
	if err != nil {
		return nil, err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.heedAlarmLocked()
	if err := context.Cause(g.alive); err != nil {
		g.device.gates.put(word)
		return nil, err
	}
	w := &groupWork{group: g, word: word, base: word.host.Load()}
	g.queued = append(g.queued, w)
	return w, nil
}

// reap forgets the oldest work as far as it has ended, and returns the next, if any.
func (g *group) reap() *groupWork {
	g.mu.Lock()
	defer g.mu.Unlock()
	for len(g.queued) > 0 {
		w := g.queued[0]
		ended := w.stage() == workEnded
		if g.heedAlarmLocked(); !ended {
			return w
		}
		w.finished.Store(true)
		g.device.gates.put(w.word)
		g.queued = slices.Delete(g.queued, 0, 1)
	}
	return nil
}

func (g *group) heedAlarm() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.heedAlarmLocked()
}

func (g *group) heedAlarmLocked() {
	if g.alarm == nil || g.hasEnded() {
		return
	}
	if cause := g.alarm.cause(); cause != nil {
		g.failLocked(cause)
	}
}

// outcome returns the failure of work that the driver has seen end.
func (w *groupWork) outcome() error {
	if !w.finished.Load() {
		w.group.reap()
	}
	if err := w.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// fail ends the group, unless it has ended.
func (g *group) fail(cause error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.hasEnded() {
		g.failLocked(cause)
	}
}

// failLocked marks the work first, since after the abort that follows the driver cannot tell it from work
// that has succeeded.
func (g *group) failLocked(cause error) {
	doubtful := slices.DeleteFunc(slices.Clone(g.queued), func(w *groupWork) bool { return w.stage() == workEnded })
	if g.alarm != nil && !g.alarm.raise(g.member.Rank) {
		doubtful = g.queued // What has ended may have had the other rank's garbage.
	}
	e := sdk.AsError(cause)
	e.Code, e.Err = sdk.ErrWorkFailed, fmt.Errorf("the group has failed at rank %d of %d: %w", g.member.Rank, g.member.Size, cmp.Or(e.Err, cause))
	err := error(e)
	for _, w := range doubtful {
		w.failure.Store(&err)
	}
	g.end(err)
}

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
		case oldest == nil || oldest.stage() != workStarted: // What its stream does first is no peer's fault.
		case oldest != running:
			running, age = oldest, 0
		default:
			g.report(g.fail)
			if age += period; age >= time.Duration(g.timeout.Load()) {
				g.fail(errNoAnswer(time.Duration(g.timeout.Load())))
			}
		}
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
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.alarm != nil {
		g.alarm.close()
	}
}

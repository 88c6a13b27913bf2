package harness

import (
	"context"
	"fmt"
	"iter"
	"time"
)

// Progress tells the runner that the case has not hung. The helpers that make handles, queue fills, wait and read call
// it, and so does each round of a loop. A loop that polls for something must not, since it would then never end.
func (t *Trial) Progress() { t.steps.Add(1) }

// Pause sleeps for d, which does not count as a hang however short the timeout is.
func (t *Trial) Pause(d time.Duration) {
	for end := time.Now().Add(d); time.Now().Before(end); t.Progress() {
		time.Sleep(min(time.Until(end), t.Timeout/4))
	}
}

// Rounds returns the numbers for a loop, from 0 up to most. A brief run has fewer, but not fewer than least. In
// [Trial.Rerun] there are three at most.
func (t *Trial) Rounds(least, most int) iter.Seq[int] { return t.rounds(t.Length(least, most)) }

// CostlyRounds is [Trial.Rounds] for a loop that runs a compiler or opens a device in each round. With a vendor's
// library that can take a second, so there the loop has the length of a brief one.
func (t *Trial) CostlyRounds(least, most int) iter.Seq[int] {
	return t.rounds(t.costlyLength(least, most))
}

// IsDeep reports whether loops have their full length. A case leaves out its largest sizes if they do not.
func (t *Trial) IsDeep() bool { return !t.brief && !t.briefRun }

// briefShare is how many times shorter a loop is in a brief run.
const briefShare = 20

// Length returns how many rounds [Trial.Rounds] gives.
func (t *Trial) Length(least, most int) int {
	switch {
	case t.brief:
		return min(least, 3, most)
	case t.briefRun:
		return min(max(least, most/briefShare), most)
	}
	return most
}

// costlyLength returns how many rounds [Trial.CostlyRounds] gives.
func (t *Trial) costlyLength(least, most int) int {
	if t.Subject.Info.Library != "" {
		most = min(max(least, most/briefShare), most)
	}
	return t.Length(least, most)
}

// rounds returns the numbers from 0 up to n, and counts each as progress.
func (t *Trial) rounds(n int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := range n {
			t.Progress()
			if !yield(i) {
				return
			}
		}
	}
}

// hungDetail starts the failure of a case that made no progress.
const hungDetail = "timed out"

// untilHung gives the trial its context, and runs body in a goroutine. It returns what body says went wrong, or "".
//
// If the trial makes no progress for the timeout, its context ends. If a call of the backend ignores that too, the
// goroutine is abandoned. The time is counted in ticks, so a process that was suspended is not taken for hung.
func (r *Runner) untilHung(caller context.Context, t *Trial, timeout time.Duration, body func() string) string {
	// Backends have other code for a context with a deadline, so the context has one that no case reaches.
	ctx, cancel := context.WithTimeout(caller, 24*time.Hour)
	defer cancel()
	t.Ctx = ctx
	watch, ended := newWatch(), make(chan string, 1)
	go watch.run(func() { ended <- body() })

	interval := max(r.Timeout/10, time.Millisecond)
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for idle, steps := time.Duration(0), int64(0); idle < timeout; idle += interval {
		select {
		case seen := <-ended:
			return seen
		case <-ticker.C:
		}
		if r.Alive != nil {
			r.Alive()
		}
		if now := t.steps.Load(); now != steps {
			idle, steps = -interval, now
		}
	}
	// A call that honours the context returns when that ends, so the calls are looked for first.
	calls, part := watch.calls(), t.part.Load()
	cancel()
	select {
	case seen := <-ended:
		return fmt.Sprintf("%s after %v%s: %s", hungDetail, timeout, calls, seen)
	case <-time.After(time.Second):
		if part != nil { // A case that returns names the part by itself.
			calls += " (" + *part + ")"
		}
		return fmt.Sprintf("%s: a call did not return in %v%s", hungDetail, timeout, calls)
	}
}

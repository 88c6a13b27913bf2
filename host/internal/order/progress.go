package order

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sort"
	"time"

	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// progress lets the watchdog tell a hung stream from a busy one. It has a fence, called a milestone, after each of the
// stream's unfinished operations. A driver tells only whether a fence has passed, so with fewer fences a long run of
// short kernels would look like one kernel that never ends.
type progress struct {
	// nextWaits is set while an operation that only waits is being submitted. The stream's mutex guards it.
	nextWaits bool
	// stuck is the oldest milestone at the watchdog's last look, and for how long that has been the oldest. Only the
	// watchdog uses it.
	stuck struct {
		seq uint64
		age time.Duration
	}

	// mu guards milestones, which are in the order of the stream. The stream's own mutex cannot serve, because a caller
	// may hold that one for as long as the plugin is stuck.
	mu         lock.Mutex[lock.Leaf]
	milestones []milestone
}

// milestone is the fence after one operation.
type milestone struct {
	*Fence
	// waits is set if the operation is a gate, a callback, or a wait for another stream. Such an operation is never
	// hung itself. Either it is the program's turn, or the watchdog will find the other stream hung.
	waits bool
}

// willWaitLocked says that the operation which is being submitted only waits.
func (s *Stream) willWaitLocked() {
	s.latestWait.Store(s.NextLocked().Seq)
	if s.progress != nil {
		s.progress.nextWaits = true
	}
}

// addMilestoneLocked records a fence after the operation that was just submitted. That fence is the stream's tail, so a
// wait for the stream needs no other.
func (s *Stream) addMilestoneLocked() {
	p := s.progress
	waits := p.nextWaits
	p.nextWaits = false
	if s.fenceTailLocked() != nil {
		return // The next call will meet whatever is wrong, and report it.
	}
	p.dropUpTo(s.finished.Load())
	p.mu.Lock()
	defer p.mu.Unlock()
	p.milestones = append(p.milestones, milestone{s.tail.retain(), waits})
}

// dropUpTo releases the milestones up to the operation seq, which the stream has passed.
func (p *progress) dropUpTo(seq uint64) {
	p.mu.Lock()
	passed := p.milestones[:sort.Search(len(p.milestones), func(i int) bool { return p.milestones[i].Seq > seq })]
	p.milestones = p.milestones[len(passed):]
	p.mu.Unlock()
	for _, m := range passed {
		m.Release()
	}
	clear(passed)
}

// between returns the middle one of the milestones after from and before to, which the caller releases. It returns nil
// if there are none.
func (p *progress) between(from, to uint64) *Fence {
	p.mu.Lock()
	defer p.mu.Unlock()
	find := func(seq uint64) int {
		i, _ := slices.BinarySearchFunc(p.milestones, seq, func(m milestone, seq uint64) int { return cmp.Compare(m.Seq, seq) })
		return i
	}
	if first, end := find(from+1), find(to); first < end {
		return p.milestones[(first+end)/2].retain()
	}
	return nil
}

// pollProgress drops the milestones that the stream has passed. It finds the last of them by a binary search, so a long
// queue takes few queries.
func (s *Stream) pollProgress() error {
	p, passed, pending := s.progress, s.finished.Load(), s.submitted.Load()+1
	defer func() { p.dropUpTo(passed) }()
	for passed < pending {
		f := p.between(passed, pending)
		if f == nil {
			break
		}
		done, err := unobtrusively(s.Device, func() (bool, error) { return f.queryAs(housekeeping) })
		if done { // Work that failed is over too.
			passed = f.Seq
		} else {
			pending = f.Seq
		}
		f.Release()
		if errors.Is(err, sdk.ErrDeviceLost) {
			return err
		}
	}
	return nil
}

// age adds period to the time for which the stream's oldest operation has been running, and returns that time.
func (p *progress) age(period time.Duration) time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case len(p.milestones) == 0 || p.milestones[0].waits:
		p.stuck.seq, p.stuck.age = 0, 0
	case p.milestones[0].Seq != p.stuck.seq:
		p.stuck.seq, p.stuck.age = p.milestones[0].Seq, 0
	default:
		p.stuck.age += period
	}
	return p.stuck.age
}

// watchProgress is the watchdog's goroutine. It kills the plugin once one operation has run for longer than the
// device's deadline. It counts ticks instead of reading the clock, so the time for which this process was suspended
// does not count.
func (d *Device) watchProgress() {
	period := min(max(d.Progress/8, time.Millisecond), 100*time.Millisecond)
	ticker := time.NewTicker(period)
	defer ticker.Stop()
	// A driver may keep a query waiting behind the hung kernel, so queries have a goroutine of their own.
	polling := make(chan struct{}, 1)
	for {
		select {
		case <-ticker.C:
		case <-d.Instance.Context().Done():
			return
		}
		streams := d.Streams()
		for _, s := range streams {
			if s.progress.age(period) >= d.Progress {
				d.Instance.Kill(driver.Hang, fmt.Sprintf("work on stream %d of %s made no progress for %v", s.ID, d.Name, d.Progress))
				return
			}
		}
		if len(polling) == 0 && d.Enter() == nil {
			polling <- struct{}{}
			go func() {
				defer func() { <-polling }()
				defer d.Exit()
				for _, s := range streams {
					d.Log("query", s.pollProgress())
				}
			}()
		}
	}
}

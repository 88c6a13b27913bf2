package damage

import (
	"sync/atomic"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// One goroutine takes a replay's failure from the backend, and is slow to report it. Meanwhile another reports a later one.
func TestAFailureThatIsReportedLateStillDamagesItsReplay(t *testing.T) {
	var j Journal
	var replayed, launched Record
	var script Script
	lane, step := &Lane{Finished: new(atomic.Uint64)}, j.NewTicket()
	script.Add(step, Kernel, []Use{{Record: &replayed, To: 4, Mode: Overwrites}})
	script.Finish()
	Must(j.Add(&Operation{Lane: lane, Seq: 1, Script: &script}))
	later := Must(j.Add(&Operation{Lane: lane, Seq: 2, Uses: []Use{{Record: &launched, To: 4, Mode: Overwrites}}}))

	j.Judge(Failure{Lane: lane, Seen: 2, UpTo: 2, Backend: sdk.Blame(sdk.ErrWorkFailed, later)})
	Fails(t, launched.Check(0, 4), sdk.ErrWorkFailed)
	OK(t, replayed.Check(0, 4))
	j.Judge(Failure{Lane: lane, Seen: 1, UpTo: Unfinished, Backend: sdk.Blame(sdk.ErrWorkFailed, step)})
	Fails(t, replayed.Check(0, 4), sdk.ErrWorkFailed)
}

func TestAFailureThatIsReportedTwiceDoesNotUndoItsRepair(t *testing.T) {
	var j Journal
	var r Record
	var script Script
	failing, follower, step := &Lane{Finished: new(atomic.Uint64)}, &Lane{Finished: new(atomic.Uint64)}, j.NewTicket()
	write := []Use{{Record: &r, To: 4, Mode: Overwrites}}
	script.Add(step, Kernel, write)
	script.Finish()
	Must(j.Add(&Operation{Lane: failing, Seq: 1, Script: &script}))
	j.Judge(Failure{Lane: follower, Seen: 1, UpTo: 1, Backend: sdk.Blame(sdk.ErrWorkFailed, step)})
	Fails(t, r.Check(0, 4), sdk.ErrWorkFailed)

	Must(j.Add(&Operation{Lane: follower, Seq: 2, Uses: write}))
	follower.Finished.Store(2)
	j.compactLocked()
	j.Judge(Failure{Lane: failing, Seen: 1, UpTo: 1, Backend: sdk.Blame(sdk.ErrWorkFailed, step)})
	OK(t, r.Check(0, 4))
}

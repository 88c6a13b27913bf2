package sdk

import (
	"cmp"
	"errors"

	"github.com/backplane/backplane/internal/base/blame"
)

// Ticket is the host's number for one [Launch] or one queued [Call]. Zero stands for none. An operation
// that was captured keeps its ticket in every replay.
//
// When queued work fails, the host refuses to read the memory that the work should have written. A backend
// may use tickets to say which work that was: see [Blame]. If it does not, the host must distrust all that
// the stream has written since it was last seen to succeed.
type Ticket uint32

// Blame takes err, a failure of queued work, and returns an error that also says that only the operation with the
// ticket t failed. A nil error stays nil.
//
// A backend that calls Blame must combine the failures of a stream with [JoinFailures], so that no failure is hidden
// behind an earlier one. Package sdk/soft does both.
func Blame(err error, t Ticket) error {
	if err == nil {
		return nil
	}
	return withTickets(err, blame.One(uint32(t)))
}

// JoinFailures combines two failures of one stream. It returns the earlier failure, which then blames the operations
// of both. Either argument may be nil. If either failure does not come from [Blame], the result blames no operation
// in particular. The loss of the device counts before any other failure.
func JoinFailures(earlier, later error) error {
	if later != nil && errors.Is(later, ErrDeviceLost) && !errors.Is(earlier, ErrDeviceLost) {
		return later
	}
	if earlier == nil || later == nil || blame.Of(earlier) == nil {
		return cmp.Or(earlier, later)
	}
	return withTickets(earlier, blame.Of(earlier).Union(blame.Of(later)))
}

// withTickets returns a copy of err that blames the given tickets.
func withTickets(err error, tickets blame.Set) error {
	e := AsError(err)
	e.Err = blame.Wrap(cmp.Or(e.Err, error(e.Code)), tickets)
	return e
}

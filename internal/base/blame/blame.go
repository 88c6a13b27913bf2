// Package blame lets the error of a wait say which operations failed.
//
// The host numbers each operation with a ticket. A backend that knows which operation failed puts that
// ticket into the error, and the host then distrusts only the memory which that operation should have written.
package blame

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
)

// MaxTicket is the highest ticket. The ring has 24 bits to spare for one in each launch.
const MaxTicket = 1<<24 - 1

// maxRuns bounds a Set, so that the text of one always fits an answer from a plugin process.
const maxRuns = 32

// Set holds the ticket of every operation that failed. A Set of very many holds some other tickets too.
// A nil Set means that nobody knows which operations failed. A Set is never changed once it is made.
type Set []run

// run is the tickets from first to last, both included.
type run struct{ first, last uint32 }

// One returns the Set of one ticket. Zero stands for an operation without a ticket, and gives nil.
func One(ticket uint32) Set {
	if ticket == 0 {
		return nil
	}
	return Set{{ticket, ticket}}
}

// Has reports whether the ticket is in the Set.
func (s Set) Has(ticket uint32) bool {
	return slices.ContainsFunc(s, func(r run) bool { return r.first <= ticket && ticket <= r.last })
}

// Union returns the tickets of both Sets, or nil if either is nil.
func (s Set) Union(other Set) Set {
	if s == nil || other == nil {
		return nil
	}
	all := slices.Concat(s, other)
	slices.SortFunc(all, func(a, b run) int { return cmp.Compare(a.first, b.first) })
	union := all[:1]
	for _, r := range all[1:] {
		if last := &union[len(union)-1]; r.first <= last.last+1 {
			last.last = max(last.last, r.last)
		} else {
			union = append(union, r)
		}
	}
	for len(union) > maxRuns {
		union = closeSmallestGap(union)
	}
	return union
}

func closeSmallestGap(s Set) Set {
	at, smallest := 0, uint32(math.MaxUint32)
	for i := range s[1:] {
		if gap := s[i+1].first - s[i].last; gap < smallest {
			at, smallest = i, gap
		}
	}
	s[at].last = s[at+1].last
	return slices.Delete(s, at+1, at+2)
}

// blamed is an error with a Set, which does not show in its text.
type blamed struct {
	error
	set Set
}

func (b *blamed) Unwrap() error { return b.error }

// Wrap returns err with the Set in place of any that it had.
func Wrap(err error, s Set) error {
	if outer, ok := err.(*blamed); ok { //nolint:errorlint // Only the outermost can be taken off.
		err = outer.error
	}
	return &blamed{err, s}
}

// Of returns the Set of err, or nil. An error that joins several has none, since it may hide a failure without one.
func Of(err error) Set {
	for ; err != nil; err = errors.Unwrap(err) {
		if b, ok := err.(*blamed); ok { //nolint:errorlint // This loop unwraps.
			return b.set
		}
	}
	return nil
}

const prefixStart, prefixEnd = "[failed", "] "

// Prefix returns the text that carries the Set at the start of a plugin's message, such as "[failed 7-7 12-15] ".
func (s Set) Prefix() string {
	if s == nil {
		return ""
	}
	text := prefixStart
	for _, r := range s {
		text += fmt.Sprintf(" %d-%d", r.first, r.last)
	}
	return text + prefixEnd
}

// CutPrefix undoes [Set.Prefix]. A message that starts with no such text is returned whole.
func CutPrefix(message string) (s Set, rest string) {
	list, rest, ended := strings.Cut(message, prefixEnd)
	list, started := strings.CutPrefix(list, prefixStart)
	if !started || !ended {
		return nil, message
	}
	s = Set{}
	for field := range strings.FieldsSeq(list) {
		var r run
		if _, err := fmt.Sscanf(field, "%d-%d", &r.first, &r.last); err != nil || r.first > r.last || r.last > MaxTicket {
			return nil, message
		}
		s = s.Union(Set{r})
	}
	if len(s) == 0 {
		return nil, message
	}
	return s, rest
}

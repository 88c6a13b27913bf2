package order

import (
	"errors"
	"testing"
)

func TestAWaitReportsOnlyTheFailuresThatItCovers(t *testing.T) {
	s, errs := new(Stream), []error{errors.New("first"), errors.New("second"), errors.New("third")}
	var operations []Position
	for range errs {
		operations = append(operations, s.mayFailLocked())
		s.submitted.Add(1)
	}
	for _, i := range []int{2, 0, 1} { // A wait across backends can fail before its stream has come to it.
		operations[i].fail(errs[i])
	}
	for _, c := range []struct {
		upTo uint64
		want error
	}{{0, nil}, {2, errs[0]}, {2, nil}, {3, errs[2]}, {3, nil}} {
		if got := s.takeHostFailure(c.upTo); !errors.Is(got, c.want) {
			t.Errorf("up to %d: got %v, want %v", c.upTo, got, c.want)
		}
	}
}

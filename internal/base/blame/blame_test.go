package blame

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
)

func TestASetNeverLosesATicketAndTravelsAsText(t *testing.T) {
	random, tickets, set := rand.New(rand.NewPCG(1, 2)), []uint32{MaxTicket}, One(MaxTicket)
	for range 1000 {
		tickets = append(tickets, 1+random.Uint32N(MaxTicket))
		set = set.Union(One(tickets[len(tickets)-1]))
		if len(tickets) == maxRuns && set.Has(tickets[1]+1) {
			t.Error("a Set of a few tickets is not exact")
		}
	}
	arrived, rest := CutPrefix(set.Prefix() + "boom")
	if !slices.Equal(arrived, set) || rest != "boom" || len(set.Prefix()) > 1000 {
		t.Fatalf("%q arrived as %v and %q", set.Prefix(), arrived, rest)
	}
	if slices.ContainsFunc(tickets, func(ticket uint32) bool { return !arrived.Has(ticket) }) {
		t.Error("a ticket is missing")
	}
}

func TestAFailureOfUnknownWorkHidesAllTickets(t *testing.T) {
	known := Wrap(errors.New("boom"), One(5))
	if !Of(fmt.Errorf("launch: %w", known)).Has(5) {
		t.Error("wrapping lost the ticket")
	}
	if One(5).Union(One(0)) != nil || Of(errors.Join(known, errors.New("other"))) != nil || Of(Wrap(fmt.Errorf("%w", known), nil)) != nil {
		t.Error("a ticket is left")
	}
	for _, message := range []string{"[failed] boom", "[failed to start] boom", "[failed 9-1] boom", "[failed 1-1", "boom"} {
		if set, rest := CutPrefix(message); set != nil || rest != message {
			t.Errorf("%q gives %v and %q", message, set, rest)
		}
	}
}

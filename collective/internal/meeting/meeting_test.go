package meeting

import (
	"context"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

const patient = time.Minute

var id = sdk.GroupID{0: 7, 127: 9}

func newID() (sdk.GroupID, error) { return id, nil }

func newPlace(t *testing.T) Place { return Place{Address: FreeAddress(t)} }

// attend returns at once, and the function that it returns waits for the guest's error.
func attend(ctx context.Context, t *testing.T, p Place, g Guest) func() error {
	done := make(chan error, 1)
	go func() {
		got, err := p.Attend(ctx, g, newID)
		if err == nil && got != id {
			t.Errorf("rank %d got the id %v", g.Rank, got)
		}
		done <- err
	}()
	return func() error { return <-done }
}

func listens(p Place) bool {
	conn, err := net.Dial("tcp", p.Address)
	return err == nil && conn.Close() == nil
}

func TestOnePlaceServesMeetingAfterMeeting(t *testing.T) {
	t.Setenv("HTTP_PROXY", "http://127.0.0.1:1")
	p := newPlace(t)
	for _, order := range [][]int{{0, 1, 2}, {2, 1, 0}} {
		var guests []func() error
		for _, rank := range order {
			guests = append(guests, attend(t.Context(), t, p, Guest{rank, 3, patient}))
		}
		for _, result := range guests {
			OK(t, result())
		}
		if listens(p) {
			t.Error("rank 0 is still listening")
		}
	}
}

func TestARankThatLeftCanComeAgainAndLearnsWhoIsMissing(t *testing.T) {
	p, ctx := newPlace(t), t.Context()
	first := attend(ctx, t, p, Guest{0, 3, patient})
	Eventually(t, patient, "an answer from rank 0", func() bool {
		err := attend(ctx, t, p, Guest{1, 3, 500 * time.Millisecond})()
		Fails(t, err, sdk.ErrUnavailable)
		return strings.Contains(err.Error(), "rank 2 did not come")
	})
	stray := Must(http.Post("http://"+p.Address+path, "", strings.NewReader(`{"Rank": 5, "Size": 3}`)))
	if OK(t, stray.Body.Close()); stray.StatusCode != http.StatusBadRequest {
		t.Errorf("a rank out of range got %s", stray.Status)
	}
	second := attend(ctx, t, p, Guest{1, 3, patient})
	OK(t, attend(ctx, t, p, Guest{2, 3, patient})(), second(), first())
}

func TestARankThatTiredOfWaitingIsNotBlamed(t *testing.T) {
	r := &room{size: 3, present: map[int]bool{0: true}, left: map[int]bool{}}
	first, second := Guest{Rank: 1, Size: 3}, Guest{Rank: 2, Size: 3}
	r.enter(first)
	r.leave(first)
	Contains(t, r.missing("within", time.Second).Message, "rank 2 did not come")
	r.enter(second)
	Contains(t, r.missing("within", time.Second).Message, "rank 1 left")
}

func TestRanksThatAreSetUpWronglyAllFail(t *testing.T) {
	for want, guests := range map[string][]Guest{
		"rank 1 was given twice":         {{0, 3, patient}, {1, 3, patient}, {1, 3, patient}},
		"rank 0 was given twice":         {{0, 2, patient}, {0, 2, patient}},
		"rank 0 has 2, and a rank 1 has": {{0, 2, patient}, {1, 3, patient}},
	} {
		p := newPlace(t)
		var results []func() error
		for _, g := range guests {
			results = append(results, attend(t.Context(), t, p, g))
		}
		for _, result := range results {
			Fails(t, result(), sdk.ErrInvalidArgument, want)
		}
	}
}

func TestNobodyWaitsForGood(t *testing.T) {
	const hasty = 100 * time.Millisecond
	ctx := t.Context()
	Fails(t, attend(ctx, t, newPlace(t), Guest{0, 2, hasty})(), sdk.ErrUnavailable, "rank 1 did not come")
	Fails(t, attend(ctx, t, newPlace(t), Guest{0, 99, hasty})(), sdk.ErrUnavailable, "ranks [1 2 3 4 5 6 7 8] and more")
	Fails(t, attend(ctx, t, newPlace(t), Guest{1, 2, hasty})(), sdk.ErrUnavailable, "rank 0 did not answer")

	mute := Must(net.Listen("tcp", "127.0.0.1:0"))
	defer mute.Close()
	for _, store := range []bool{false, true} {
		for rank := range 2 {
			Fails(t, attend(ctx, t, Place{mute.Addr().String(), store}, Guest{rank, 2, hasty})(), sdk.ErrUnavailable, mute.Addr().String())
		}
	}
	other := httptest.NewServer(http.NotFoundHandler())
	defer other.Close()
	taken := Place{Address: other.Listener.Addr().String()}
	Fails(t, attend(ctx, t, taken, Guest{0, 2, patient})(), sdk.ErrUnavailable, "already in use")
	Fails(t, attend(ctx, t, taken, Guest{1, 2, patient})(), sdk.ErrUnavailable, "another program")

	canceled, cancel := context.WithCancel(ctx)
	host, guest := attend(canceled, t, newPlace(t), Guest{0, 2, patient}), attend(canceled, t, newPlace(t), Guest{1, 2, patient})
	cancel()
	Fails(t, host(), context.Canceled)
	Fails(t, guest(), context.Canceled)
}

func TestAllHearWhyRankZeroHasNoID(t *testing.T) {
	p := newPlace(t)
	guest := attend(t.Context(), t, p, Guest{1, 2, patient})
	_, err := p.Attend(t.Context(), Guest{0, 2, patient}, func() (sdk.GroupID, error) { return id, sdk.Errorf(sdk.ErrUnavailable, "no network") })
	Fails(t, err, sdk.ErrUnavailable, "no network")
	Fails(t, guest(), sdk.ErrUnavailable, "rank 0", "no network")
}

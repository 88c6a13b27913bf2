// Package meeting gets a group's id from rank 0 to the others.
//
// Rank 0 serves HTTP until all have come. Each other rank posts who it is, and the answer waits until
// then too. So a rank that is missing or given twice can be named, which the vendor's library cannot do.
package meeting

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/backplane/backplane/sdk"
)

const (
	path = "/backplane/join/1"
	// retryPause lies between tries to reach rank 0.
	retryPause = 50 * time.Millisecond
	// brief bounds a step that a live peer takes at once.
	brief = 2 * time.Second
)

// Place is where ranks meet.
type Place struct {
	Address string
	// Store is set if torchrun's store listens at Address. Rank 0 then takes another port, and puts it there.
	Store bool
}

// Guest is a rank that comes to a meeting.
type Guest struct {
	Rank, Size int
	// Patience is how long it waits for the others.
	Patience time.Duration
}

// outcome is the answer to a guest. Code is zero if there is an id.
type outcome struct {
	ID      sdk.GroupID
	Code    sdk.Code
	Message string
}

func failure(code sdk.Code, format string, args ...any) outcome {
	return outcome{Code: code, Message: fmt.Sprintf(format, args...)}
}

// Attend blocks until all ranks have come, and returns the id that rank 0 then gets from newID.
func (p Place) Attend(ctx context.Context, g Guest, newID func() (sdk.GroupID, error)) (sdk.GroupID, error) {
	if g.Size == 1 {
		return newID()
	}
	if _, _, err := net.SplitHostPort(p.Address); err != nil {
		return sdk.GroupID{}, sdk.Errorf(sdk.ErrInvalidArgument, "the ranks cannot meet there: %w", err)
	}
	limit, cancel := context.WithTimeout(ctx, g.Patience)
	defer cancel()
	var o outcome
	if g.Rank == 0 {
		o = p.host(limit, g, newID)
	} else {
		o = p.visit(limit, g)
	}
	switch {
	case o.Code == 0:
		return o.ID, nil
	case ctx.Err() != nil:
		return o.ID, sdk.Errorf(sdk.ErrCanceled, "%s: %w", o.Message, ctx.Err())
	}
	return o.ID, sdk.Errorf(o.Code, "%s", o.Message)
}

// visit keeps trying, since rank 0 may start later, or again.
func (p Place) visit(ctx context.Context, g Guest) outcome {
	var cause error
	for {
		address, err := p.find(ctx)
		if err == nil {
			var o outcome
			if o, err = post(ctx, address, g); err == nil {
				return o
			}
		}
		if cause == nil || !errors.Is(err, context.DeadlineExceeded) {
			cause = err
		}
		select {
		case <-time.After(retryPause):
		case <-ctx.Done():
			return failure(sdk.ErrUnavailable, "rank 0 did not answer at %s within %v: %v", p.Address, g.Patience.Round(time.Millisecond), cause)
		}
	}
}

// post makes one visit. ctx has a deadline.
func post(ctx context.Context, address string, g Guest) (o outcome, err error) {
	// Rank 0 is asked to answer a little early, so that it can say who is missing.
	deadline, _ := ctx.Deadline()
	left := time.Until(deadline)
	g.Patience = left - min(left/10, brief)
	body, _ := json.Marshal(g) // It has only numbers.
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+address+path, bytes.NewReader(body))
	if err != nil {
		return failure(sdk.ErrInvalidArgument, "the ranks cannot meet at %s: %v", address, err), nil
	}
	// The default transport would send it to the proxy that the environment names.
	response, err := (&http.Transport{DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return o, err
	}
	defer response.Body.Close()
	if response.Header.Get("Server") != path {
		return failure(sdk.ErrUnavailable, "another program than rank 0 listens at %s: it answers %q", address, response.Status), nil
	}
	err = json.NewDecoder(response.Body).Decode(&o)
	return o, err
}

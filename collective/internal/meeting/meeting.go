// Package meeting gets a group's id from rank 0 to the others.
//
// Rank 0 listens until all have come. Each other rank proves over TLS that it is of the same [Job], and says who it
// is. The answer waits until all have come. So a rank that is missing or given twice can be named, which the
// vendor's library cannot do.
package meeting

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/backplane/backplane/sdk"
)

const (
	// retryPause lies between tries to reach rank 0.
	retryPause = 50 * time.Millisecond
	// brief bounds a step that a live peer takes at once.
	brief = 2 * time.Second
	// greetingLimit is how long rank 0 keeps the connection of a client that has not yet shown itself to be a rank.
	greetingLimit = 10 * time.Second
	// messageLimit bounds what either side reads, in bytes.
	messageLimit = 16 << 10
)

// Place is where ranks meet.
type Place struct {
	Address string
	Job     Job
	// Listen is the host on which rank 0 listens. If it is empty, that follows from Address.
	Listen string
	// Store is set if torchrun's store listens at Address. Rank 0 then takes another port, and puts its address there.
	Store bool
	// SeveralMachines is set if the ranks are known to be on more than one machine.
	SeveralMachines bool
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
	var known Job
	var credentials *tls.Config
	for {
		address, job, err := p.find(ctx)
		if err == nil && (credentials == nil || job != known) {
			known = job
			credentials, err = job.credentials()
		}
		if err == nil {
			var o outcome
			if o, err = knock(ctx, address, credentials, g); err == nil {
				return o
			}
		}
		var otherProtocol tls.RecordHeaderError
		switch {
		case errors.Is(err, sdk.ErrInvalidArgument):
			return failure(sdk.ErrInvalidArgument, "%v", sdk.AsError(err).Err)
		case p.Store: // The store may still have the address of a meeting that is over.
		case errors.Is(err, errStranger):
			return failure(sdk.ErrUnavailable, "a rank 0 listens at %s, but %v", address, err)
		case errors.As(err, &otherProtocol):
			return failure(sdk.ErrUnavailable, "another program than rank 0, or another version of it, listens at %s", address)
		}
		if cause == nil || ctx.Err() == nil {
			cause = err
		}
		select {
		case <-time.After(retryPause):
		case <-ctx.Done():
			return failure(sdk.ErrUnavailable, "rank 0 did not answer at %s within %v: %v", p.Address, g.Patience.Round(time.Millisecond), cause)
		}
	}
}

// find returns the address of rank 0, and the job as rank 0 has it.
func (p Place) find(ctx context.Context) (address string, job Job, err error) {
	if p.Store {
		return p.findInStore(ctx)
	}
	_, _, err = resolve(ctx, p.Address, p.Job)
	return p.Address, p.Job, err
}

// knock makes one visit. ctx has a deadline.
func knock(ctx context.Context, address string, credentials *tls.Config, g Guest) (o outcome, err error) {
	conn, err := (&tls.Dialer{Config: credentials}).DialContext(ctx, "tcp", address)
	if err != nil {
		return o, err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
	// Rank 0 is asked to answer a little early, so that it can say who is missing.
	deadline, _ := ctx.Deadline()
	left := time.Until(deadline)
	g.Patience = left - min(left/10, brief)
	if err := json.NewEncoder(conn).Encode(g); err != nil {
		return o, err
	}
	err = receive(conn, &o)
	return o, err
}

func receive(conn net.Conn, message any) error {
	return json.NewDecoder(io.LimitReader(conn, messageLimit)).Decode(message)
}

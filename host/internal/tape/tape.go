// Package tape remembers the calls of a capture, so that the host can capture them again with some memory moved.
//
// A buffer that is allocated in a capture gets the memory of an earlier temporary, in the hope that it is a
// temporary too. Only the end of the capture shows whether it was. If the program still holds the buffer then, the
// buffer needs memory of its own, and its old address is already in the backend's graph.
package tape

import (
	"context"
	"errors"
	"slices"

	"github.com/backplane/backplane/internal/base/lock"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// Queuer has those calls of a device that a capture can take.
type Queuer interface {
	Copy(s sdk.Stream, dst, src sdk.Region) error
	Fill(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error
	Launch(s sdk.Stream, l *sdk.Launch) error
	Invoke(ctx context.Context, c *sdk.Call) error
	RecordEvent(e sdk.Event, s sdk.Stream) error
	WaitEvent(s sdk.Stream, e sdk.Event) error
}

// Tape is a [Queuer] that passes each call on to a device, and remembers those that succeed.
type Tape struct {
	device *driver.Device

	// mu guards calls. It is held across each call to the device, so that the list has the order that the device saw.
	mu    lock.Mutex[lock.Tape]
	calls []func(*player) error
}

// New returns an empty tape.
func New(d *driver.Device) *Tape { return &Tape{device: d} }

// Len returns how many calls the tape has.
func (t *Tape) Len() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.calls)
}

// Clear forgets the calls, once the capture has ended.
func (t *Tape) Clear() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.calls = nil
}

// add makes call for the first capture, and remembers it if it succeeds.
func (t *Tape) add(call func(*player) error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	err := call(&player{})
	if err == nil {
		t.calls = append(t.calls, call)
	}
	return err
}

// Copy implements [Queuer].
func (t *Tape) Copy(s sdk.Stream, dst, src sdk.Region) error {
	return t.add(func(p *player) error { return t.device.Copy(s, p.region(dst), p.region(src)) })
}

// Fill implements [Queuer].
func (t *Tape) Fill(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
	return t.add(func(p *player) error { return t.device.Fill(s, p.region(dst), pattern, width) })
}

// Launch implements [Queuer].
func (t *Tape) Launch(s sdk.Stream, l *sdk.Launch) error {
	own := *l
	own.Args = slices.Clone(l.Args)
	return t.add(func(p *player) error {
		for i := range own.Args {
			own.Args[i].Region = p.region(own.Args[i].Region)
		}
		return t.device.Launch(s, &own)
	})
}

// Invoke implements [Queuer].
func (t *Tape) Invoke(ctx context.Context, c *sdk.Call) error {
	own := *c
	own.Regions, own.Handles, own.Payload = slices.Clone(c.Regions), slices.Clone(c.Handles), slices.Clone(c.Payload)
	ctx = context.WithoutCancel(ctx) // The second call comes long after the caller has returned.
	return t.add(func(p *player) error {
		for i := range own.Regions {
			own.Regions[i] = p.region(own.Regions[i])
		}
		return t.device.Invoke(ctx, &own)
	})
}

// RecordEvent implements [Queuer]. The second capture has events of its own, since the program may have closed these.
func (t *Tape) RecordEvent(e sdk.Event, s sdk.Stream) error {
	return t.add(func(p *player) (err error) {
		if p.events == nil {
			return t.device.RecordEvent(e, s)
		}
		if _, known := p.events[e]; !known {
			made, err := t.device.NewEvent(sdk.EventOptions{})
			if err != nil {
				return err
			}
			p.events[e] = made
		}
		return t.device.RecordEvent(p.events[e], s)
	})
}

// WaitEvent implements [Queuer].
func (t *Tape) WaitEvent(s sdk.Stream, e sdk.Event) error {
	return t.add(func(p *player) error {
		if p.events == nil {
			return t.device.WaitEvent(s, e)
		}
		return t.device.WaitEvent(s, p.events[e])
	})
}

// Recapture captures the tape's calls a second time, with the moves applied, and returns the new graph. root is the
// stream where the first capture began. That capture has ended, and the caller keeps all other work off its streams
// meanwhile.
func (t *Tape) Recapture(root sdk.Stream, moves []Move) (sdk.Graph, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err := t.device.BeginCapture(root); err != nil {
		return 0, err
	}
	p := newPlayer(moves)
	var err error
	for ; p.index < len(t.calls) && err == nil; p.index++ {
		err = t.calls[p.index](p)
	}
	graph, endErr := t.device.EndCapture(root)
	for _, e := range p.events {
		err = errors.Join(err, t.device.DestroyEvent(e))
	}
	if err != nil && endErr == nil {
		endErr = t.device.DestroyGraph(graph)
	}
	return graph, errors.Join(err, endErr)
}

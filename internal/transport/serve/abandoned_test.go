package serve

import (
	"context"
	"testing"
	"time"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

// lateDevice has an idle stream. Its first wait takes the stream's failure, and is slow to return it.
type lateDevice struct {
	sdk.Device
	sdk.Capturer
	entered, leave chan struct{}
}

func (*lateDevice) QueryStream(sdk.Stream) (bool, error) { return true, nil }

func (*lateDevice) QueryEvent(sdk.Event) (bool, error)      { return true, nil }
func (*lateDevice) RecordEvent(sdk.Event, sdk.Stream) error { return nil }

func (d *lateDevice) SyncStream(context.Context, sdk.Stream) error {
	select {
	case d.entered <- struct{}{}:
		<-d.leave
		return sdk.ErrWorkFailed
	default:
		return nil
	}
}

// Read cannot be interrupted, like a driver's copy that found a gate in front of it.
func (d *lateDevice) Read(context.Context, sdk.Stream, []byte, sdk.Region) error {
	d.entered <- struct{}{}
	<-d.leave
	return nil
}

// BeginCapture fails as a driver's capture would, were the first wait still to query the stream.
func (d *lateDevice) BeginCapture(sdk.Stream) error {
	select {
	case <-d.leave:
		return nil
	default:
		return sdk.ErrCapture
	}
}

// id is the host's handle of the stream in these tests.
const id = 1

// giveUpAWait returns a server with one stream, and the ended context of a wait for that stream. The wait stays in
// the backend a little longer.
func giveUpAWait(t *testing.T) (*server, *lateDevice, context.Context) {
	s, late := new(server), &lateDevice{entered: make(chan struct{}, 1), leave: make(chan struct{})}
	d := &device{Device: driver.Device{Device: late, Capturer: late}}
	testenv.OK(t, s.add(id, &object{kind: streamKind, device: d}))
	ctx, giveUp := context.WithCancel(t.Context())
	go s.SyncStream(ctx, &proto.SyncRequest{Handle: id}) //nolint:errcheck // Its caller has left.
	testenv.Eventually(t, time.Minute, "the first wait", func() bool { return len(late.entered) == 1 })
	giveUp()
	time.AfterFunc(100*time.Millisecond, func() { close(late.leave) })
	return s, late, ctx
}

func TestAWaitThatWasGivenUpHidesNoFailureFromTheNext(t *testing.T) {
	for name, next := range map[string]func(*server) error{
		"a wait":  func(s *server) error { return testenv.ErrOf(s.SyncStream(t.Context(), &proto.SyncRequest{Handle: id})) },
		"a query": func(s *server) error { return testenv.ErrOf(s.QueryStream(t.Context(), &proto.Handle{Handle: id})) },
	} {
		t.Run(name, func(t *testing.T) {
			s, _, _ := giveUpAWait(t)
			testenv.Fails(t, next(s), sdk.ErrWorkFailed)
			testenv.OK(t, next(s))
		})
	}
}

func TestAWaitThatWasGivenUpHidesNoFailureFromAnEvent(t *testing.T) {
	const event = id + 1
	s, _, _ := giveUpAWait(t)
	stream := testenv.Must(s.get(id, streamKind))
	testenv.OK(t, s.add(event, &object{kind: eventKind, device: stream.device}), s.record(stream, event))
	testenv.Fails(t, testenv.ErrOf(s.QueryEvent(t.Context(), &proto.Handle{Handle: event})), sdk.ErrWorkFailed)
}

func TestAReadThatWasGivenUpHoldsUpNoCommand(t *testing.T) {
	const event, memory = id + 1, id + 2
	s, late := new(server), &lateDevice{entered: make(chan struct{}), leave: make(chan struct{})}
	defer close(late.leave)
	d := &device{Device: driver.Device{Device: late}}
	stream := &object{kind: streamKind, device: d}
	testenv.OK(t, s.add(id, stream), s.add(event, &object{kind: eventKind, device: d}))
	testenv.OK(t, s.add(memory, &object{kind: memoryKind, device: d, size: 1}))
	ctx, giveUp := context.WithCancel(t.Context())
	go s.Read(ctx, &proto.ReadRequest{Stream: id, Src: &proto.Region{Memory: memory, Size: 1}}) //nolint:errcheck // Its caller has left.
	<-late.entered
	giveUp()

	recorded := make(chan error, 1)
	go func() { recorded <- s.record(stream, event) }()
	testenv.Eventually(t, time.Minute, "the record", func() bool { return len(recorded) == 1 })
	testenv.OK(t, <-recorded)
}

func TestAWaitThatWasGivenUpRuinsNoCapture(t *testing.T) {
	s, late, ctx := giveUpAWait(t)
	testenv.OK(t, testenv.ErrOf(s.BeginCapture(t.Context(), &proto.Handle{Handle: id})))

	// One that reaches the plugin only now must not reach the backend.
	<-late.entered
	testenv.Fails(t, testenv.ErrOf(s.SyncStream(ctx, &proto.SyncRequest{Handle: id})), context.Canceled)
}

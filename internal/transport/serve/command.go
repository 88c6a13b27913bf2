package serve

import (
	"context"
	"errors"
	"io"

	"google.golang.org/grpc"

	"github.com/backplane/backplane/internal/transport/wire"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

func (s *server) Submit(stream grpc.BidiStreamingServer[proto.Commands, proto.Progress]) error {
	progress, failed := make(chan uint64), make(chan error, 1)
	go func() { failed <- s.issueAll(stream, progress) }()
	var issued uint64
	for {
		var callbacks []uint64
		select {
		case issued = <-progress:
		case id := <-s.due:
			callbacks = append(callbacks, id)
		case err := <-failed:
			return err
		}
		if err := stream.Send(&proto.Progress{Issued: issued, Callbacks: callbacks}); err != nil {
			return err
		}
	}
}

func (s *server) issueAll(stream grpc.BidiStreamingServer[proto.Commands, proto.Progress], progress chan<- uint64) error {
	for issued := uint64(0); ; {
		batch, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		for _, m := range batch.GetCommands() {
			c, err := wire.CommandOf(m)
			if err != nil {
				return err
			}
			s.issue(&c)
			issued++
		}
		select {
		case progress <- issued:
		case <-stream.Context().Done():
			return stream.Context().Err()
		}
	}
}

// issue runs a command. It has no answer, so a failure is kept for a later wait.
func (s *server) issue(c *wire.Command) {
	var stream *object
	var err error
	switch c.Op { // The rest are work on a stream.
	case wire.OpNewEvent:
		err = s.newEvent(c)
	case wire.OpDestroyEvent:
		err = s.remove(c.Handle, eventKind)
	case wire.OpDestroyStream:
		err = s.remove(c.Stream, streamKind)
	default:
		stream, err = s.get(c.Stream, streamKind)
		if err == nil && c.Op == wire.OpLaunch {
			err = s.launch(stream, c.Launch) // Each frame around a driver's launch counts.
		} else if err == nil {
			err = s.enqueue(stream, c)
		}
	}
	switch {
	case err == nil:
	case stream == nil || errors.Is(err, sdk.ErrDeviceLost):
		s.fatal(err)
	default:
		stream.fail(err)
	}
}

func (s *server) newEvent(c *wire.Command) error {
	d, err := s.device(c.Device)
	if err != nil {
		return err
	}
	h, err := d.NewEvent(c.Event)
	if err != nil {
		return err
	}
	return s.add(c.Handle, d.eventObject(h))
}

func (d *device) eventObject(h sdk.Event) *object {
	return &object{kind: eventKind, device: d, handle: uint64(h), destroy: func() error { return d.DestroyEvent(h) }}
}

func (s *server) enqueue(stream *object, c *wire.Command) error {
	d := stream.device
	switch c.Op { // Others are refused below.
	case wire.OpCopy:
		return s.copy(stream, c.Dst, c.Src)
	case wire.OpFill:
		dst, err := s.regionOn(d, c.Dst)
		if w := int64(c.Width); err == nil && ((w != 1 && w != 2 && w != 4) || (dst.Offset|dst.Size)%w != 0) {
			err = sdk.Errorf(sdk.ErrInvalidArgument, "a pattern of %d bytes does not fit %v", w, c.Dst)
		}
		if err != nil {
			return err
		}
		return d.Fill(stream.stream(), dst, c.Pattern, int(c.Width))
	case wire.OpRecordEvent:
		return s.record(stream, c.Handle)
	case wire.OpWaitEvent:
		return s.wait(stream, c.Handle)
	case wire.OpCallback:
		id, finished := c.Handle, make(chan struct{})
		return d.Callback(stream.stream(), func() {
			s.callbacks.Put(id, finished)
			s.due <- id
			<-finished
		})
	case wire.OpCall:
		return s.enqueueCall(stream, c.Call)
	case wire.OpLaunchGraph:
		g, err := s.getOn(d, c.Handle, graphKind)
		if err != nil {
			return err
		}
		d.guardReplay(stream, g)
		return sdk.Blame(d.LaunchGraph(stream.stream(), sdk.Graph(g.handle)), 0) // None of the replay was queued.
	}
	return sdk.Errorf(sdk.ErrInvalidArgument, "op %d is no command", c.Op)
}

func (s *server) launch(stream *object, l *sdk.Launch) error {
	d := stream.device
	k, err := s.getOn(d, uint64(l.Kernel), kernelKind)
	if err != nil {
		return err
	}
	if len(l.Args) != len(k.params) {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%d arguments for %d parameters", len(l.Args), len(k.params))
	}
	for i := range l.Args {
		if a := &l.Args[i]; a.Region != (sdk.Region{}) {
			if a.Region, err = s.regionOn(d, a.Region); err != nil {
				return err
			}
		}
	}
	l.Kernel = sdk.Kernel(k.handle)
	if err := d.Launch(stream.stream(), l); err != nil {
		return sdk.Blame(during("launch "+k.name, err), l.Ticket)
	}
	return nil
}

func (s *server) copy(stream *object, dst, src sdk.Region) error {
	d := stream.device
	dst, err := s.regionOn(d, dst)
	if err != nil {
		return err
	}
	src, source, err := s.region(src)
	switch {
	case err != nil:
		return err
	case dst.Size != src.Size:
		return sdk.Errorf(sdk.ErrOutOfRange, "a copy of %d bytes to %d", src.Size, dst.Size)
	case source.device != d:
		return d.CopyPeer(stream.stream(), dst, source.device.ordinal, src)
	}
	return d.Copy(stream.stream(), dst, src)
}

func (s *server) record(stream *object, id uint64) error {
	e, err := s.getOn(stream.device, id, eventKind)
	if err != nil {
		return err
	}
	// The event must get a failure that a wait has just taken. Reads are not awaited, since a backend cannot interrupt its
	// copy, and only a later command may open a gate that is in front of that. The host awaits a read's answer instead.
	if err := stream.waits.awaitAbandoned(context.Background()); err != nil {
		return err
	}
	if kept := stream.failure.Load(); kept != e.failure.Load() {
		e.failure.Store(kept)
	}
	if c := stream.inCapture(); c != e.capture.Load() {
		e.capture.Store(c)
	}
	err = stream.device.RecordEvent(e.event(), stream.stream())
	if err != nil && !errors.Is(err, sdk.ErrCapture) {
		s.fatal(err) // The host would take the event for complete, and reuse memory too early.
	}
	return err
}

func (s *server) wait(stream *object, id uint64) error {
	e, err := s.get(id, eventKind)
	switch d := stream.device; {
	case err != nil:
	case e.device == d:
		err = d.WaitEvent(stream.stream(), e.event())
	default:
		err = d.WaitPeerEvent(stream.stream(), e.device.ordinal, e.event())
	}
	if err != nil {
		return err
	}
	if c := e.inCapture(); c != nil {
		stream.capture.Store(c) // The wait has made the stream join that capture.
	}
	return e.report()
}

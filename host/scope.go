package host

import (
	"context"
	"runtime"
	"slices"

	"github.com/backplane/backplane/host/internal/order"
	"github.com/backplane/backplane/sdk"
)

// Scope holds a current device, and a current stream for each device, for code that wants those to be implicit. Go has
// no thread-local variables, so the program passes the scope along. One goroutine owns a scope. Another goroutine gets
// a copy through [Scope.Context] and [ScopeFrom]. No other part of this package reads a scope.
type Scope struct {
	// frames is a stack with one frame for each open guard. The top frame has the current device. The topmost frame
	// that has a stream of some device has that device's current stream.
	frames []frame
	// serial numbers the frames, so that a guard can tell its own frame from a later one at the same depth.
	serial uint64
	// room holds the first few frames, so that a guard allocates nothing.
	room [8]frame
}

// frame is one change to a scope.
type frame struct {
	device *Device
	serial uint64
	// stream is the stream that the frame makes current, with a reference, or nil.
	stream *order.Stream
	// bound is set by a native guard that has changed the thread's driver context, and previous is the driver context
	// before that.
	bound    *Device
	previous uintptr
}

// Guard undoes a change to a [Scope]. The zero Guard does nothing.
type Guard struct {
	scope  *Scope
	depth  int
	serial uint64
}

// NewScope returns a scope in which d and its default stream are current.
func (d *Device) NewScope() *Scope {
	s := new(Scope)
	s.frames = append(s.room[:0], frame{device: d})
	return s
}

// Device returns the current device.
func (s *Scope) Device() *Device { return s.frames[len(s.frames)-1].device }

// Stream returns a new reference to the current stream of the current device.
// The caller closes it.
func (s *Scope) Stream() *Stream { return s.StreamOn(s.Device()) }

// StreamOn returns a new reference to the current stream of d, which is not nil.
// The caller closes it.
func (s *Scope) StreamOn(d *Device) *Stream {
	stream := d.core.Default
	for i := len(s.frames) - 1; i >= 0; i-- {
		if f := &s.frames[i]; f.stream != nil && f.stream.Device == d.core.Device {
			stream = f.stream
			break
		}
	}
	stream.Retain()
	return &Stream{dev: d, core: stream}
}

func (s *Scope) push(d *Device, stream *order.Stream) Guard {
	s.serial++
	s.frames = append(s.frames, frame{})
	depth := len(s.frames) - 1
	f := &s.frames[depth] // A literal would be built aside and copied, which stalls.
	f.device, f.serial, f.stream = d, s.serial, stream
	return Guard{s, depth, s.serial}
}

// UseDevice makes d current until the guard is restored. It calls no driver.
func (s *Scope) UseDevice(d *Device) (Guard, error) {
	if d == nil || d.core == nil {
		return Guard{}, errNil("device")
	}
	return s.push(d, nil), nil
}

// UseStream makes stream and its device current until the guard is restored, and
// keeps the stream for that long. It calls no driver.
func (s *Scope) UseStream(stream *Stream) (Guard, error) {
	if stream == nil || stream.core == nil || !stream.retain() {
		return Guard{}, errUnusable(stream)
	}
	return s.push(stream.dev, stream.core), nil
}

// UseStreams makes each stream current on its own device, and leaves the current
// device alone. If it fails, nothing has changed.
func (s *Scope) UseStreams(streams ...*Stream) (Guard, error) {
	g := s.push(s.Device(), nil)
	for _, stream := range streams {
		current := s.Device()
		inner, err := s.UseStream(stream)
		if err != nil {
			g.Restore()
			return Guard{}, err
		}
		s.frames[inner.depth].device = current
	}
	return g, nil
}

func errUnusable(stream *Stream) error {
	if stream == nil || stream.core == nil {
		return errNil("stream")
	}
	return stream.dev.fail("use stream", errStreamClosed)
}

// UseNative prepares for calling a vendor's library, such as cuBLAS, from this goroutine. Until the guard is restored,
// it makes d current, locks the goroutine to its thread, and makes d's driver context current on that thread. Directly
// inside another native guard of the same device, it calls no driver. It needs [sdk.CapNative].
func (s *Scope) UseNative(d *Device) (Guard, error) {
	const op = "native guard"
	if d == nil || d.core == nil {
		return Guard{}, errNil("device")
	}
	if s.boundDevice() == d {
		return s.push(d, nil), nil
	}
	if err := d.need(sdk.CapNative); err != nil {
		return Guard{}, d.fail(op, err)
	}
	if err := d.core.Enter(); err != nil {
		return Guard{}, d.fail(op, err)
	}
	runtime.LockOSThread()
	previous, err := d.core.Driver.Bind()
	if err != nil {
		runtime.UnlockOSThread()
		d.core.Exit()
		return Guard{}, d.fail(op, err)
	}
	g := s.push(d, nil)
	s.frames[g.depth].bound, s.frames[g.depth].previous = d, previous
	return g, nil
}

// boundDevice returns the device whose driver context the scope has made current on the thread, or nil.
func (s *Scope) boundDevice() *Device {
	for i := len(s.frames) - 1; i >= 0; i-- {
		if d := s.frames[i].bound; d != nil {
			return d
		}
	}
	return nil
}

// Restore undoes the guard's change, and the changes of any guards inside it that are still open. It cannot fail, and
// does nothing the second time.
func (g Guard) Restore() {
	if s := g.scope; s != nil && g.depth < len(s.frames) && s.frames[g.depth].serial == g.serial {
		s.unwind(g.depth)
	}
}

func (s *Scope) unwind(depth int) {
	for i := len(s.frames) - 1; i >= depth; i-- {
		f := &s.frames[i]
		if f.stream != nil {
			f.stream.Release()
		}
		if f.bound != nil {
			f.bound.core.Driver.Unbind(f.previous)
			runtime.UnlockOSThread()
			f.bound.core.Exit()
		}
	}
	s.frames = s.frames[:depth]
}

// Close restores every open guard, and gives up the streams that the scope got from [ScopeFrom]. The scope is then as
// [Device.NewScope] makes it.
func (s *Scope) Close() {
	if s != nil && len(s.frames) > 0 {
		s.unwind(1)
	}
}

type snapshotKey struct{}

// Context returns a context that carries the scope's state as it is now, for [ScopeFrom]. The context keeps no stream
// open.
func (s *Scope) Context(parent context.Context) context.Context {
	return context.WithValue(parent, snapshotKey{}, slices.Clone(s.frames))
}

// ScopeFrom returns a new scope with the current device and streams that ctx carries. The caller closes the scope.
// Native guards are not inherited.
func ScopeFrom(ctx context.Context) (*Scope, error) {
	frames, ok := ctx.Value(snapshotKey{}).([]frame)
	if !ok {
		return nil, sdk.Errorf(sdk.ErrNotFound, "the context carries no scope")
	}
	current := frames[len(frames)-1].device
	s := current.NewScope()
	for i, f := range frames {
		hidden := func(above frame) bool { return above.stream != nil && above.stream.Device == f.stream.Device }
		if f.stream == nil || slices.ContainsFunc(frames[i+1:], hidden) {
			continue
		}
		if !f.stream.TryRetain() {
			s.Close()
			return nil, f.stream.Device.Fail("derive scope", order.ErrClosed("context's stream"))
		}
		s.push(current, f.stream)
	}
	return s, nil
}

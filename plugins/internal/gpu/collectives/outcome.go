package collectives

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/sdk"
)

// Outcomes tracks which streams and events come after the work of a group, so that waiting for them reports that work's
// failure.
//
// A group's work is the only work on a GPU that can fail and leave the device usable, and the driver never hears of
// such a failure. Outcomes supplies the behaviour that the SDK asks for: an event completes with any failure that came
// before it, and a stream reports a failure once. The GPU backend tells Outcomes of every record, wait and query.
type Outcomes struct {
	// needed is set once the library has been loaded. Until then no work can fail, and nothing takes mu.
	needed atomic.Bool

	// mu guards streams and events, which have the work before each stream's end and each event that is not known to
	// have succeeded. The maps share their slices, so a slice is never changed once it is stored.
	mu      sync.Mutex
	streams map[StreamKey][]*groupWork
	events  map[sdk.Event][]*groupWork
}

// Needed reports whether collectives are in use. Until they are, a caller can skip every other method.
func (o *Outcomes) Needed() bool { return o.needed.Load() }

// StreamKey identifies a stream by the driver's handle. It has the device too, because the default stream has the same
// handle on every device.
type StreamKey struct {
	Device *Device
	Native uintptr
}

// Pending is the work of groups that came before some point of a stream, and was not known to have succeeded.
type Pending []*groupWork

// keep stores in a map, under key, those of works that are not known to have succeeded. If none is left, it deletes the
// key.
func keep[K comparable](in *map[K][]*groupWork, key K, works []*groupWork) {
	works = slices.DeleteFunc(slices.Clone(works), func(w *groupWork) bool { return w.succeeded.Load() })
	switch {
	case len(works) == 0:
		delete(*in, key)
	case *in == nil:
		*in = map[K][]*groupWork{key: works}
	default:
		(*in)[key] = works
	}
}

func without(works, others []*groupWork) []*groupWork {
	return slices.DeleteFunc(slices.Clone(works), func(w *groupWork) bool { return slices.Contains(others, w) })
}

// failureOf returns the joined failures of works, all of which the driver has seen end.
func failureOf(works []*groupWork) (err error) {
	for _, w := range works {
		err = sdk.JoinFailures(err, w.outcome())
	}
	return err
}

// add records that w was queued on s. It replaces the earlier work of the same group on s, because if that work fails,
// w fails too.
func (o *Outcomes) add(s StreamKey, w *groupWork) {
	o.mu.Lock()
	defer o.mu.Unlock()
	others := slices.DeleteFunc(slices.Clone(o.streams[s]), func(earlier *groupWork) bool { return earlier.group == w.group })
	keep(&o.streams, s, append(others, w))
}

// Record remembers that e was recorded on s, and so comes after all the work that s has now.
func (o *Outcomes) Record(e sdk.Event, s StreamKey) {
	o.mu.Lock()
	defer o.mu.Unlock()
	keep(&o.events, e, o.streams[s])
}

// Wait remembers that s waits for e, and so comes after all the work that e does.
func (o *Outcomes) Wait(s StreamKey, e sdk.Event) {
	if o.needed.Load() {
		o.mu.Lock()
		defer o.mu.Unlock()
		keep(&o.streams, s, append(without(o.streams[s], o.events[e]), o.events[e]...))
	}
}

// OfEvent returns the failure of the work before e, which the driver has reported as complete.
func (o *Outcomes) OfEvent(e sdk.Event) error {
	if !o.needed.Load() {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return failureOf(o.events[e])
}

// Before returns the work that a wait for s covers if the wait begins now. When the wait has succeeded, the caller
// passes the result to [Outcomes.Take].
func (o *Outcomes) Before(s StreamKey) Pending {
	if !o.needed.Load() {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.streams[s]
}

// Take returns the failure of the work that a wait for s has seen end. The stream then forgets that work, so it reports
// a failure only once.
func (o *Outcomes) Take(s StreamKey, ended Pending) error {
	if len(ended) == 0 {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	keep(&o.streams, s, without(o.streams[s], ended))
	return failureOf(ended)
}

// ForgetStream drops what is known of s. Call it before the stream is destroyed, since the driver may then reuse its
// handle.
func (o *Outcomes) ForgetStream(s StreamKey) {
	if o.needed.Load() {
		o.mu.Lock()
		defer o.mu.Unlock()
		delete(o.streams, s)
	}
}

// ForgetEvent drops what is known of e. Call it before the event is destroyed, since the driver may then reuse its
// handle.
func (o *Outcomes) ForgetEvent(e sdk.Event) {
	if o.needed.Load() {
		o.mu.Lock()
		defer o.mu.Unlock()
		delete(o.events, e)
	}
}

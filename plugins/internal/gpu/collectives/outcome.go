package collectives

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/backplane/backplane/sdk"
)

// outcomes knows which streams and events come after a group's work. That is the only work on a GPU that
// can fail and leave the device usable, and the driver does not hear of it. As the SDK asks, an event
// completes with a failure that came before it, and a stream reports one once.
type Outcomes struct {
	// needed is set once the library of collectives is loaded. Until then, no method takes the lock.
	needed atomic.Bool

	// mu guards the maps. Their lists are shared, and never changed.
	mu      sync.Mutex
	streams map[StreamKey][]*groupWork
	events  map[sdk.Event][]*groupWork
}

func (o *Outcomes) Needed() bool { return o.needed.Load() }

// StreamKey has the device, since all have the same handle for their default stream.
type StreamKey struct {
	Device *Device
	Native uintptr
}

type Pending []*groupWork

// keep stores the works that have not succeeded.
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

func failureOf(works []*groupWork) (err error) {
	for _, w := range works {
		err = sdk.JoinFailures(err, w.outcome())
	}
	return err
}

// add puts w in the place of its group's earlier work on s. If that fails, so does w.
func (o *Outcomes) add(s StreamKey, w *groupWork) {
	o.mu.Lock()
	defer o.mu.Unlock()
	others := slices.DeleteFunc(slices.Clone(o.streams[s]), func(earlier *groupWork) bool { return earlier.group == w.group })
	keep(&o.streams, s, append(others, w))
}

func (o *Outcomes) Record(e sdk.Event, s StreamKey) {
	o.mu.Lock()
	defer o.mu.Unlock()
	keep(&o.events, e, o.streams[s])
}

func (o *Outcomes) Wait(s StreamKey, e sdk.Event) {
	if o.needed.Load() {
		o.mu.Lock()
		defer o.mu.Unlock()
		keep(&o.streams, s, append(without(o.streams[s], o.events[e]), o.events[e]...))
	}
}

// ofEvent returns the failure before an event that is complete.
func (o *Outcomes) OfEvent(e sdk.Event) error {
	if !o.needed.Load() {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return failureOf(o.events[e])
}

// before returns the work that a wait for s covers if it begins now.
func (o *Outcomes) Before(s StreamKey) Pending {
	if !o.needed.Load() {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	return o.streams[s]
}

// take returns the failure of the work that such a wait has seen end, which s then forgets.
func (o *Outcomes) Take(s StreamKey, ended Pending) error {
	if len(ended) == 0 {
		return nil
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	keep(&o.streams, s, without(o.streams[s], ended))
	return failureOf(ended)
}

// forgetStream and forgetEvent come before the driver can give the handle to another.
func (o *Outcomes) ForgetStream(s StreamKey) {
	if o.needed.Load() {
		o.mu.Lock()
		defer o.mu.Unlock()
		delete(o.streams, s)
	}
}

func (o *Outcomes) ForgetEvent(e sdk.Event) {
	if o.needed.Load() {
		o.mu.Lock()
		defer o.mu.Unlock()
		delete(o.events, e)
	}
}

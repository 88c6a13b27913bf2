package faulty

import (
	"maps"
	"slices"
	"sync"
)

// table is a map for concurrent use. The zero value is empty.
type table[K comparable, V any] struct {
	mu      sync.Mutex // It guards entries.
	entries map[K]V
}

// tableUntil returns a table whose keys are handles. A handle's entry is removed when the hook release is called with that handle.
func tableUntil[V any, H comparable](release *func(H) error) *table[H, V] {
	t := new(table[H, V])
	before(release, func(h H) { t.take(h) })
	return t
}

func (t *table[K, V]) get(k K) (V, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	v, ok := t.entries[k]
	return v, ok
}

// at returns the value of k, or the zero value.
func (t *table[K, V]) at(k K) V {
	v, _ := t.get(k)
	return v
}

// update stores and returns what change makes of the entry of k. change runs under the lock.
func (t *table[K, V]) update(k K, change func(old V, present bool) V) V {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.entries == nil {
		t.entries = map[K]V{}
	}
	old, present := t.entries[k]
	t.entries[k] = change(old, present)
	return t.entries[k]
}

// increment is the change that makes update count.
func increment(n int, _ bool) int { return n + 1 }

func (t *table[K, V]) put(k K, v V) { t.update(k, func(V, bool) V { return v }) }

// first stores v unless k has a value already, and returns the value that k then has.
func (t *table[K, V]) first(k K, v V) V {
	return t.update(k, func(old V, present bool) V {
		if present {
			return old
		}
		return v
	})
}

// take removes and returns the value of k.
func (t *table[K, V]) take(k K) (V, bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	v, ok := t.entries[k]
	delete(t.entries, k)
	return v, ok
}

// takeIf removes the entries that match, and returns their keys.
func (t *table[K, V]) takeIf(match func(K, V) bool) (taken []K) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for k, v := range t.entries {
		if match(k, v) {
			taken = append(taken, k)
			delete(t.entries, k)
		}
	}
	return taken
}

// values returns the values that the table has now.
func (t *table[K, V]) values() []V {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.entries))
}

// cached returns the value of k. If there is none, it calls create, and stores the result unless that is an error.
func (t *table[K, V]) cached(k K, create func() (V, error)) (V, error) {
	if v, ok := t.get(k); ok {
		return v, nil
	}
	v, err := create()
	if err == nil {
		t.put(k, v)
	}
	return v, err
}

// forgetValue removes the entries of t that have the value v.
func forgetValue[K, V comparable](t *table[K, V], v V) {
	t.takeIf(func(_ K, other V) bool { return other == v })
}

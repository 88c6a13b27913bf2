// Package selection finds the device that a selector such as "cuda:1,cpu" names, and says why
// each candidate was passed over if there is none.
package selection

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/sdk"
)

// Backend is a backend as a search knows it. D is the type of an open device.
type Backend[D any] struct {
	Name string
	// Devices loads the backend, and blocks meanwhile.
	Devices func(ctx context.Context) ([]Candidate[D], error)
}

func (b Backend[D]) String() string { return b.Name }

// Candidate is a device that is not open yet.
type Candidate[D any] struct {
	sdk.DeviceInfo
	Ordinal int
	// Alone is set for the only device of its backend.
	Alone bool
	// Open opens the device, or says why the device does not meet the caller's needs.
	Open func(ctx context.Context) (D, error)
}

// Term is one entry of a selector's list, such as "cuda:1".
type Term struct {
	name string
	// ordinal is the number of the device that the term asks for. It is negative if any device will do.
	ordinal int
	// only is set if the term asks for a device that is the only one of its backend.
	only bool
}

// Names reports whether the term asks for that backend by its name.
func (t Term) Names(backend string) bool { return t.name == backend }

// Parse splits a selector into its terms. It takes any letter case, and stray spaces and commas.
func Parse(selector string) ([]Term, error) {
	var terms []Term
	for text := range strings.SplitSeq(strings.ToLower(selector), ",") {
		name, number, numbered := strings.Cut(text, ":")
		t := Term{name: strings.TrimSpace(name), ordinal: -1}
		t.only = strings.TrimSpace(number) == "only"
		if numbered && !t.only {
			n, err := strconv.ParseUint(strings.TrimSpace(number), 10, 16)
			if err != nil {
				return nil, sdk.Errorf(sdk.ErrInvalidArgument, "device %q: %q is not a device number", selector, number)
			}
			t.ordinal = int(n)
		}
		switch {
		case t.name != "":
			terms = append(terms, t)
		case numbered:
			return nil, sdk.Errorf(sdk.ErrInvalidArgument, "device %q: a name must come before the colon", selector)
		}
	}
	if len(terms) == 0 {
		return nil, sdk.Errorf(sdk.ErrInvalidArgument, "device %q names nothing", selector)
	}
	return terms, nil
}

// Search tries one candidate after another, and remembers why each was passed over. It loads a backend only when it
// reaches that backend.
type Search[D any] struct {
	// Backends are in the order in which "auto" tries them.
	Backends []Backend[D]
	// PassedOver says what the search for plugins could not use, for when a name is not found.
	PassedOver []string
	reasons    []error
	// closed is set if a backend was closed while the search was using it. The search then finds nothing, because
	// the next best device is not what the caller would have got a moment earlier or later.
	closed error
}

// Select opens the first device that one of terms names.
func (s *Search[D]) Select(ctx context.Context, terms []Term) (d D, ok bool) {
	for _, t := range terms {
		numbered := func(c *Candidate[D]) bool { return (t.ordinal < 0 || c.Ordinal == t.ordinal) && (c.Alone || !t.only) }
		if t.name == load.Auto || t.name == load.GPU {
			d, ok = s.byKind(ctx, t, numbered)
		} else {
			d, ok = s.byName(ctx, t, numbered)
		}
		if ok {
			break
		}
	}
	return d, ok
}

// byKind serves the terms "gpu" and "auto". numbered says whether a candidate has the number that the term asks for.
func (s *Search[D]) byKind(ctx context.Context, t Term, numbered func(*Candidate[D]) bool) (D, bool) {
	d, ok := s.First(ctx, func(c *Candidate[D]) bool { return c.Accelerator && numbered(c) })
	// A rank whose accelerator is missing must not fall back to the CPU beside ranks that have one.
	if !ok && t.name == load.Auto && (!t.only || !s.hasAccelerator(ctx)) {
		return s.First(ctx, func(c *Candidate[D]) bool { return !c.Accelerator && numbered(c) })
	}
	s.reject(errors.New("no suitable accelerator was found"))
	return d, ok
}

func (s *Search[D]) hasAccelerator(ctx context.Context) bool {
	return slices.ContainsFunc(s.Backends, func(b Backend[D]) bool {
		candidates, _ := b.Devices(ctx) // The search has noted why a backend does not load.
		return slices.ContainsFunc(candidates, func(c Candidate[D]) bool { return c.Accelerator })
	})
}

// byName serves a term that names a backend, or a type that devices pose as.
func (s *Search[D]) byName(ctx context.Context, t Term, numbered func(*Candidate[D]) bool) (d D, ok bool) {
	candidates, err := s.named(ctx, t.name)
	if err == nil {
		if t.only && len(candidates) > 1 {
			s.reject(fmt.Errorf("%s:only: the backend has %d devices, and any of them may be another's", t.name, len(candidates)))
		}
		if t.ordinal >= len(candidates) {
			s.reject(fmt.Errorf("%s:%d: the backend has %d device(s)", t.name, t.ordinal, len(candidates)))
		}
		return s.open(ctx, candidates, numbered)
	}
	s.reject(err)
	// Only now may another backend answer to the name, as HIP does to "cuda".
	for i := 0; i < len(s.Backends) && !ok; i++ {
		candidates, _ := s.Backends[i].Devices(ctx) // That another does not load is no reason why this term failed.
		d, ok = s.open(ctx, candidates, func(c *Candidate[D]) bool { return c.Type == t.name && numbered(c) })
	}
	return d, ok
}

func (s *Search[D]) named(ctx context.Context, name string) ([]Candidate[D], error) {
	if i := slices.IndexFunc(s.Backends, func(b Backend[D]) bool { return b.Name == name }); i >= 0 {
		return s.Backends[i].Devices(ctx)
	}
	errs := []error{fmt.Errorf("no backend is named %q; there are %v", name, s.Backends)}
	for _, reason := range s.PassedOver {
		errs = append(errs, fmt.Errorf("in the search for plugins: %s", reason))
	}
	return nil, errors.Join(errs...)
}

// First opens the first device of any backend that matches.
func (s *Search[D]) First(ctx context.Context, match func(*Candidate[D]) bool) (d D, ok bool) {
	for i := 0; i < len(s.Backends) && !ok; i++ {
		candidates, err := s.Backends[i].Devices(ctx)
		s.reject(err)
		d, ok = s.open(ctx, candidates, match)
	}
	return d, ok
}

func (s *Search[D]) open(ctx context.Context, candidates []Candidate[D], match func(*Candidate[D]) bool) (none D, ok bool) {
	for i := range candidates {
		if !match(&candidates[i]) || s.closed != nil {
			continue
		}
		d, err := candidates[i].Open(ctx)
		if err == nil {
			return d, true
		}
		s.reject(err)
	}
	return none, false
}

// reject remembers why a candidate was passed over, unless the reason is nil or is known already.
func (s *Search[D]) reject(reason error) {
	if errors.Is(reason, sdk.ErrClosed) {
		s.closed = reason
	}
	if reason != nil && !slices.ContainsFunc(s.reasons, func(e error) bool { return e.Error() == reason.Error() }) {
		s.reasons = append(s.reasons, reason)
	}
}

// Err explains why no device was found for what was wanted.
func (s *Search[D]) Err(wanted string) error {
	if s.closed != nil {
		return s.closed
	}
	if len(s.reasons) == 0 {
		return sdk.Errorf(sdk.ErrNotFound, "no device for %s among the backends %v", wanted, s.Backends)
	}
	return sdk.Errorf(sdk.ErrNotFound, "no device for %s:\n%w", wanted, errors.Join(s.reasons...))
}

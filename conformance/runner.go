package conformance

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/backplane/backplane/sdk"
)

// runner keeps one backend for as long as cases pass, since opening a GPU is slow.
type runner struct {
	Options
	provider sdk.Provider
	subject  *subject
	features []string
}

func (r *runner) open(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, max(r.Timeout, DefaultTimeout))
	defer cancel()
	r.subject, err = openSubject(ctx, r.provider, r.Importer, r.Device)
	return err
}

// close does not wait long, since a backend that has failed may hang.
func (r *runner) close() {
	if s := r.subject; s != nil {
		r.subject = nil
		within(min(r.Timeout, 5*time.Second), s.close)
	}
}

func (r *runner) check(ctx context.Context, c Case) (Status, string) {
	if r.subject == nil {
		if err := r.open(ctx); err != nil {
			return Fail, fmt.Sprintf("the backend does not load again: %v", err)
		}
	}
	status, detail := Pass, ""
	if lacking := c.Needs &^ r.subject.capabilities(c); lacking != 0 {
		status, detail = Unsupported, "needs "+lacking.String()
		c.run = func(t *trial) { t.expectUnsupported(lacking) }
	} else if i := slices.IndexFunc(c.Features, func(f string) bool { return !slices.Contains(r.features, f) }); i >= 0 {
		return Unsupported, "needs " + c.Features[i]
	}
	// A library may grow on first use, and other programs may take device memory
	// meanwhile. A leak grows every time.
	var seen string
	for range 4 {
		var grew bool
		if seen, grew = r.attempt(ctx, c); !grew {
			break
		}
	}
	if seen != "" {
		r.close()
		return Fail, seen
	}
	return status, detail
}

func (r *runner) newTrial(ctx context.Context) *trial {
	shared := &setting{ctx: ctx, subject: r.subject, features: r.features, seed: r.Seed, timeout: r.Timeout, start: time.Now()}
	if shared.loopTime = r.Timeout / 40; r.Brief {
		shared.loopTime /= 20
	}
	return &trial{probe: r.subject.devices[0], setting: shared, rng: rand.New(rand.NewPCG(r.Seed, 0))}
}

// hungDetail starts the detail of a case that ran out of time.
const hungDetail = "timed out"

func (r *runner) attempt(ctx context.Context, c Case) (seen string, grew bool) {
	timeout := r.Timeout
	if c.slow {
		timeout *= SlowFactor
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	type outcome struct{ failure, growth string }
	s, t, out := r.subject, r.newTrial(ctx), new(outcome)
	finished := within(timeout+time.Second, func() {
		before := s.usage()
		if out.failure = cmp.Or(t.run(c.run), s.leakedHandles(r.Timeout/30)); out.failure == "" {
			out.growth = s.usage().since(before)
		}
	})
	switch {
	case !finished:
		return fmt.Sprintf("%s: a call did not return in %v", hungDetail, timeout), false
	case out.failure != "" && ctx.Err() != nil:
		return fmt.Sprintf("%s after %v: %s", hungDetail, timeout, out.failure), false
	}
	return cmp.Or(out.failure, out.growth), out.growth != ""
}

package devices

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/conformance/internal/sample"
	"github.com/backplane/backplane/sdk"
)

// The checks here end a call's context at an awkward moment.

// checkCanceledMidway ends the context of a large transfer as soon as its stream has reached it. It looks at the end of the
// slice, where a transfer that goes on arrives last.
func checkCanceledMidway(t *harness.Trial) {
	const size, tail = 16 << 20, 64
	s, data := t.Stream(), sample.Repeat(size, 2)
	r, end := t.Memory(size), data[size-tail:]
	midway := func(transfer func(ctx context.Context) error) (err error) {
		t.Set(s, r, 1)
		open, reached := t.Gate(s), t.Recorded(s)
		ctx, cancel := context.WithCancel(t.Ctx)
		defer cancel()
		harness.WhileBrieflyHeld(func() { open(); check.OK(t.SyncEvent(t.Ctx, reached)); cancel() }, func() { err = transfer(ctx) })
		check.That(err == nil || errors.Is(err, context.Canceled), "a transfer whose context ended gave %v", err)
		return err
	}
	for range t.Rounds(1, 3) {
		var read []byte
		err := midway(func(ctx context.Context) error {
			defer func() { read = slices.Clone(end); copy(end, sample.Repeat(tail, 2)) }()
			return t.Read(ctx, s, data, r)
		})
		t.Sync(s)
		if err == nil {
			check.Same("the end of a read that gave no error", read, sample.Repeat(tail, 1))
		}
		check.Same("the end of a slice that was overwritten when its read had returned", end, sample.Repeat(tail, 2))

		err = midway(func(ctx context.Context) error { defer clear(end); return t.Write(ctx, s, r, data) })
		got := t.Contents(s, r.Slice(size-tail, tail))
		check.That(got[0] == 2 || (got[0] == 1 && err != nil), "after a write of 2 over 1 that gave %v, the memory ends with %d", err, got[0])
		copy(end, sample.Repeat(tail, 2))
	}
}

// checkOperationsWith makes the extensions' first blocking calls with a context that has ended. done judges the error of
// each, and reports whether the call claims to have done its work.
func checkOperationsWith(t *harness.Trial, ended context.Context, done func(what string, err error) bool) {
	for _, op := range []*sdk.Operation{&sdk.OpPrepareBLAS.Operation, &sdk.OpPrepareCopy.Operation} {
		if t.Offers(op) {
			done("preparing", t.Invoke(ended, &sdk.Call{Op: op}))
			ctx, cancel := context.WithCancel(t.Ctx) // What the call has loaded must outlive this context.
			check.Together(4, func(int) { check.OK(t.Invoke(ctx, &sdk.Call{Op: op})) })
			cancel()
		}
	}
	readyExtensions(t)
	s := t.Stream()
	if t.Offers(&sdk.OpGrow.Operation) {
		r := t.Reserve(1 << 20)
		if done("growing", t.Invoke(ended, &sdk.Call{Op: &sdk.OpGrow.Operation, Regions: []sdk.Region{r}})) {
			t.ExpectFillWorks(s, "memory that grew with no error", r, 1)
		}
		t.Grow(r, r.Size)
		t.ExpectFillWorks(s, "memory that grew at the second try", r, 2)
	}
	if t.Offers(&sdk.OpAddress.Operation) {
		r := t.Zeroed(s)
		c := &sdk.Call{Op: &sdk.OpAddress.Operation, Regions: []sdk.Region{r}}
		if done("asking for an address", t.Invoke(ended, c)) {
			check.Same("the address", c.Result, binary.NativeEndian.AppendUint64(nil, t.AddressOf(r)))
		}
	}
}

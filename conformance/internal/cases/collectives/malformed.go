package collectives

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/backplane/backplane/conformance/internal/check"
	"github.com/backplane/backplane/conformance/internal/harness"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

// mistakes returns the rank's malformed calls. They use the regions a and b, which have 64 bytes for each rank.
func (r *rank) mistakes(library sdk.CollectiveLibrary, a, b sdk.Region) (names []string, calls []func() error) {
	add := func(name string, call func() error) { names, calls = append(names, name), append(calls, call) }
	queued := func(name string, op sdk.QueuedOp[sdk.Collective], c sdk.Collective, regions ...sdk.Region) {
		add(name, func() error { return r.queue(op, c, regions...) })
	}
	d, size, own := library.Types[0], int32(r.size), int32(r.number)
	c, partOfA, partOfB := sdk.Collective{DType: d}, a.Slice(0, 64), b.Slice(0, 64)
	for _, wrong := range []int64{32, 96} {
		with := fmt.Sprintf(" with %d bytes in place of 64", wrong)
		queued("an all-reduce"+with, sdk.OpAllReduce, c, partOfA, b.Slice(0, wrong))
		queued("an all-gather"+with, sdk.OpAllGather, c, a, b.Slice(0, wrong))
		queued("a reduce-scatter"+with, sdk.OpReduceScatter, c, a.Slice(0, wrong), b)
	}
	queued("an all-gather with a byte too many", sdk.OpAllGather, c, a.Slice(0, a.Size+1), partOfB)
	for _, how := range []sdk.Reduction{5, 1 << 16} {
		queued("an all-reduce by an unknown reduction", sdk.OpAllReduce, sdk.Collective{DType: d, Reduction: how}, a, b)
		queued("a reduce-scatter by an unknown reduction", sdk.OpReduceScatter, sdk.Collective{DType: d, Reduction: how}, partOfA, b)
	}
	for _, d := range []dlpack.DType{dlpack.Int16, dlpack.Bool, dlpack.Complex64, dlpack.Float32, dlpack.Int64} {
		c := sdk.Collective{DType: d}
		if !slices.Contains(library.Types[:], d) {
			queued(fmt.Sprint("an all-reduce of the unlisted ", d), sdk.OpAllReduce, c, a, b)
			queued(fmt.Sprint("a reduce-scatter of the unlisted ", d), sdk.OpReduceScatter, c, partOfA, b)
		} else if d.Size() > 1 {
			queued(fmt.Sprint("an all-reduce of 63 bytes of ", d), sdk.OpAllReduce, c, a.Slice(0, 63), b.Slice(0, 63))
			queued(fmt.Sprint("a reduce-scatter to 63 bytes of ", d), sdk.OpReduceScatter, c, a.Slice(0, 63), b.Slice(0, 63*int64(size)))
		}
	}
	for _, stranger := range []int32{size, -1 - size, own + 1<<16} {
		queued(fmt.Sprint("a broadcast from rank ", stranger), sdk.OpReceiveBroadcast, sdk.Collective{DType: d, Root: stranger}, a)
		add(fmt.Sprint("an exchange with rank ", stranger), func() error { return r.exchange([]sdk.Route{{From: stranger, To: stranger}}, a, b) })
		queued(fmt.Sprint("a broadcast as rank ", stranger), sdk.OpBroadcast, sdk.Collective{DType: d, Root: stranger}, a)
		add(fmt.Sprint("a receive from rank ", stranger), func() error {
			return r.exchange([]sdk.Route{{From: stranger, To: own}}, a, sdk.Region{})
		})
		// The transfers before the wrong one must not run, now or with the next exchange.
		add(fmt.Sprint("an exchange whose last transfer is to rank ", stranger), func() error {
			return r.exchange([]sdk.Route{{From: own, To: own}, {From: own, To: stranger}}, partOfA, partOfB, sdk.Region{}, partOfB)
		})
	}
	add("an exchange with no routes", func() error { return r.exchange(nil, a, b) })
	add("an exchange with a route too many", func() error { return r.exchange([]sdk.Route{{From: own, To: own}, {From: own, To: own}}, a, b) })
	absent := *r
	absent.group += 1 << 32
	add("an all-reduce of an unknown group", func() error { return absent.queue(sdk.OpAllReduce, c, a, b) })
	add("an exchange of an unknown group", func() error { return absent.exchange([]sdk.Route{{From: own, To: own}}, a, b) })
	add("aborting an unknown group", func() error { return absent.ask(sdk.OpAbortGroup) })
	return names, calls
}

// checkMalformed makes each mistake on every rank, and then uses the group.
func checkMalformed(t *harness.Trial) {
	g, library := join(t, nil), check.Get(harness.Ask(t, sdk.OpPrepareCollectives, struct{}{}, 0))
	check.During("before the mistakes", func() { g.run(g.everyKind(t, 64)...) }) // A backend may check only its first call.
	buffers := make([]harness.Arena, len(g))
	g.each(func(r *rank) {
		buffer, size := r.Arena(r.stream, 512, 1), 64*int64(r.size)
		names, calls := r.mistakes(library, buffer.Slice(0, size), buffer.Slice(256, size))
		for i, call := range calls {
			err := r.Refusal(r.stream, call())
			check.That(err != nil, "%s succeeded", names[i])
			check.That(!errors.Is(sdk.AsError(err), sdk.ErrInternal), "%s gave an error with no fitting code: %v", names[i], err)
		}
		buffers[r.number] = buffer
	})
	joinAlone(t, func(m *sdk.GroupMember) { // The right join follows, since a library may keep a socket for an id until then.
		for _, number := range []int32{1, -1} {
			wrong := *m
			wrong.Rank, wrong.JoinTimeout = number, time.Second
			check.That(askToJoin(t.Ctx, t, wrong) != nil, "joining a group of one as rank %d succeeded", number)
		}
	})
	check.During("after the mistakes", func() { g.run(g.everyKind(t, 64)...) })
	g.each(func(r *rank) { r.Expect(r.stream, "the memory", buffers[r.number].Region, buffers[r.number].Mirror) })
}

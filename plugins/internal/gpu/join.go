package gpu

import (
	"cmp"
	"context"
	"errors"
	"unsafe"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/sdk"
)

func (d *device) prepareCollectives(context.Context, *sdk.Call, struct{}) (info sdk.CollectiveLibrary, err error) {
	lib, err := d.loadNCCL()
	if err == nil {
		copy(info.Name[:], lib.name)
		copy(info.Types[:], lib.types)
	}
	return info, err
}

func (d *device) newGroupID(context.Context, *sdk.Call, struct{}) (id sdk.GroupID, err error) {
	lib, err := d.loadNCCL()
	if err != nil {
		return id, err
	}
	err = d.current(func() error { return lib.call(&lib.UniqueID, uintptr(unsafe.Pointer(&id))) })
	return id, unavailable(err)
}

// unavailable gives the library's error the code for a group that could not be formed.
func unavailable(err error) error {
	if !errors.Is(err, sdk.ErrWorkFailed) {
		return err
	}
	e := sdk.AsError(err)
	e.Code = sdk.ErrUnavailable
	return e
}

// checkMember reports a member that no group can have.
func checkMember(m *sdk.GroupMember) error {
	switch err := checkRank(m.Rank, m.Size); {
	case err != nil:
		return err
	case min(m.JoinTimeout, m.Timeout) <= 0:
		return sdk.Errorf(sdk.ErrInvalidArgument, "a timeout must be above zero")
	case m.ID == sdk.GroupID{}:
		return sdk.Errorf(sdk.ErrInvalidArgument, "the group's id is all zeros")
	}
	return nil
}

func (d *device) joinGroup(ctx context.Context, _ *sdk.Call, m sdk.GroupMember) (none struct{}, err error) {
	if err := checkMember(&m); err != nil {
		return none, err
	}
	lib, err := d.loadNCCL()
	if err != nil {
		return none, err
	}
	shared, err := openAlarm(m.ID)
	if err != nil {
		return none, err
	}
	g, err := d.addGroup(lib, m)
	if err != nil {
		shared.close()
		return none, err
	}
	defer shared.unlink()
	limit, cancel := context.WithTimeout(ctx, m.JoinTimeout)
	defer cancel()
	stop := context.AfterFunc(limit, func() { g.fail(limit.Err()) })
	if err = g.connect(limit, &m); err == nil && m.Size > 1 {
		err = g.warmUp()
	}
	if !stop() {
		err = cmp.Or(ctx.Err(), sdk.Errorf(sdk.ErrUnavailable, "not all of the %d ranks joined in time: one has not come, has died, or was given twice", m.Size))
	}
	if err != nil {
		g.fail(err)
		shared.close()
		if _, first := d.backend.groups.handles.Remove(m.Group); first {
			g.release()
		}
		return none, unavailable(err)
	}
	g.start(shared)
	return none, nil
}

// start is for a group that has joined. It takes over shared.
func (g *group) start(shared *alarm) {
	g.timeout.Store(int64(g.member.Timeout))
	g.mu.Lock()
	defer g.mu.Unlock()
	if !g.hasEnded() {
		g.alarm = shared
		return
	}
	shared.raise(g.member.Rank)
	shared.close()
}

// warmUp has the ranks agree whether to connect now, and does so.
//
// NCCL connects at the first use of each algorithm and each peer, and that call waits for the peer's. If
// one goroutine or one plugin process makes the calls of several ranks, the peer's would never come.
func (g *group) warmUp() (err error) {
	d := g.device
	s, err := d.NewStream(sdk.StreamOptions{})
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, d.DestroyStream(s)) }()
	var eager [1]byte
	if g.member.Eager != 0 || len(d.backend.groups.localRanks(g.member.ID)) > 1 {
		eager[0] = 1
	}
	err = g.withScratch(s, 1, func(vote sdk.Region) error {
		if err := d.Fill(s, vote, uint32(eager[0]), 1); err != nil {
			return err
		}
		if err := g.allReduce(s, sdk.Collective{DType: dlpack.Uint8, Reduction: sdk.ReduceMax}, vote, vote); err != nil {
			return err
		}
		return d.Read(context.Background(), s, eager[:], vote)
	})
	if err != nil || eager[0] == 0 {
		return err
	}
	const largest = 32 << 20
	return g.withScratch(s, largest, func(scratch sdk.Region) error { return g.useEveryConnection(s, scratch) })
}

// withScratch lends memory to work on s. The group's watchdog bounds the wait for that work.
func (g *group) withScratch(s sdk.Stream, size int64, use func(sdk.Region) error) error {
	m, err := g.device.Alloc(size, sdk.AllocOptions{})
	if err != nil {
		return err
	}
	return cmp.Or(use(sdk.Region{Memory: m, Size: size}), g.device.SyncStream(context.Background(), s), g.device.Free(m))
}

// useEveryConnection runs each operation in a range of sizes, since NCCL chooses its algorithm by size.
func (g *group) useEveryConnection(s sdk.Stream, scratch sdk.Region) error {
	const width, growth = 4, 16
	rank, size := int64(g.member.Rank), int64(g.member.Size)
	sum := sdk.Collective{DType: dlpack.Float32, Reduction: sdk.ReduceSum}
	// NCCL may leave a sum to the NVLink switch, and has to connect another way for a product.
	product := sdk.Collective{DType: dlpack.Float32, Reduction: sdk.ReduceProduct}
	for count := scratch.Size / size / width; count > 0; count /= growth {
		whole, part := scratch.Slice(0, size*count*width), scratch.Slice(rank*count*width, count*width)
		err := cmp.Or(g.allReduce(s, sum, whole, whole), g.allReduce(s, product, whole, whole),
			g.allGather(s, sum, whole, part), g.reduceScatter(s, sum, part, whole), g.broadcast(s, 0, whole))
		if err != nil {
			return err
		}
	}
	var routes []sdk.Route
	var regions []sdk.Region
	for peer := range g.member.Size {
		routes = append(routes, sdk.Route{From: peer, To: peer})
		regions = append(regions, scratch.Slice(1+int64(peer), 1), scratch.Slice(0, 1))
	}
	return g.exchange(s, routes, regions)
}

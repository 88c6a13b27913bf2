package faulty

import (
	"errors"
	"slices"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/internal/base/plain"
	"github.com/backplane/backplane/sdk"
)

// collectiveBugs are in collectives.
var collectiveBugs = []Bug{
	blind("group-failure-is-told-once", "Checking a failed group gives the reason once, and afterwards says that the group is well.",
		"backend.collective.abort", func(f *hooks, d device) {
			var told table[sdk.Group, int]
			onOperation(sdk.OpCheckGroup.Operation, func(_ device, _ *sdk.Call, g *sdk.Group, run func() error) error {
				err := run()
				if err == nil {
					told.take(*g)
				} else if errors.Is(err, sdk.ErrWorkFailed) && told.update(*g, increment) > 1 {
					return nil
				}
				return err
			})(f, d)
		}).on(theSimulator),
	blind("signed-bytes-reduce-as-unsigned", "An all-reduce takes int8 for uint8, so the maximum and minimum of mixed signs are wrong.",
		"backend.collective.reductions",
		onOperation(sdk.OpAllReduce.Operation, func(_ device, _ *sdk.Call, c *sdk.Collective, run func() error) error {
			if c.DType == dlpack.Int8 {
				c.DType = dlpack.Uint8
			}
			return run()
		})).on(theSimulator),
	blind("lone-rank-outlives-its-abort",
		"In a group of one a collective is a plain copy, which goes on succeeding after the group has failed.",
		"backend.collective.group-of-one", func(f *hooks, d device) {
			var alone table[sdk.Group, bool]
			copies := []string{sdk.OpAllReduce.Name, sdk.OpAllGather.Name, sdk.OpReduceScatter.Name}
			onCall(sdk.ExtCollective, func(d device, call *sdk.Call, run func() error) error {
				err := run() // While the group is sound, the library's work is the same as the copy.
				if m, ok := plain.Decode[sdk.GroupMember](call.Payload); ok && err == nil && call.Op.Name == sdk.OpJoinGroup.Name {
					alone.put(m.Group, m.Size == 1)
				}
				c, ok := plain.Decode[sdk.Collective](call.Payload)
				if !ok || !slices.Contains(copies, call.Op.Name) || !alone.at(c.Group) || !errors.Is(err, sdk.ErrWorkFailed) {
					return err
				}
				if call.Regions[0] == call.Regions[1] {
					return nil
				}
				return d.Copy(call.Stream, call.Regions[0], call.Regions[1])
			})(f, d)
		}).on(theSimulator),
	blind("group-failure-outlives-handle",
		"The reason why a group failed is kept under its handle after the group is left, so a new group with that handle counts as failed.",
		"backend.collective.abort",
		func(f *hooks, d device) {
			var reasons table[sdk.Group, error]
			onCall(sdk.ExtCollective, func(_ device, c *sdk.Call, run func() error) error {
				g, _ := plain.Decode[sdk.Group](c.Payload)
				err := run()
				switch {
				case err == nil && c.Op.Name == sdk.OpAbortGroup.Name:
					reasons.put(g, sdk.Errorf(sdk.ErrWorkFailed, "the group has failed: it was aborted"))
				case err == nil && c.Op.Name == sdk.OpCheckGroup.Name:
					return reasons.at(g)
				}
				return err
			})(f, d)
		}).on(theSimulator),
	blind("exchange-sorts-sends-by-address",
		"An exchange issues its sends in the order of their offsets, so two messages from one buffer to one peer can change places.",
		"backend.collective.exchanges",
		func(f *hooks, d device) {
			onCall(sdk.ExtCollective, func(_ device, c *sdk.Call, run func() error) error {
				if c.Op.Name != sdk.OpExchange.Name {
					return run()
				}
				e, err := sdk.DecodeExchange(c)
				for i := 0; err == nil && i < len(e.Routes); i++ {
					for j := i + 1; j < len(e.Routes); j++ {
						a, b := &c.Regions[2*i+1], &c.Regions[2*j+1]
						if e.Routes[i].To == e.Routes[j].To && a.Memory == b.Memory && b.Offset < a.Offset {
							*a, *b = *b, *a
						}
					}
				}
				return run()
			})(f, d)
		}).on(theSimulator),
	blind("long-exchange-goes-in-rounds", "An exchange of many pairs is cut into rounds, so a send never meets a receive of a later round.",
		"backend.collective.exchanges", onCall(sdk.ExtCollective, func(_ device, call *sdk.Call, run func() error) error {
			const round = 32
			if call.Op.Name != sdk.OpExchange.Name {
				return run()
			}
			e, err := sdk.DecodeExchange(call)
			if err != nil || len(e.Routes) <= round {
				return run()
			}
			regions := call.Regions
			for first := 0; first < len(e.Routes) && err == nil; first += round {
				end := min(first+round, len(e.Routes))
				call.Regions = regions[2*first : 2*end]
				call.Payload = sdk.Exchange{Group: e.Group, Routes: e.Routes[first:end]}.Encode()
				err = run()
			}
			return err
		})).on(theSimulator).hangs(),
}

package collective_test

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"slices"
	"sync"

	"github.com/backplane/backplane/collective"
	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/plugins/cuda"
	"github.com/backplane/backplane/sdk"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// This is one rank of a program that torchrun starts.
func Example() {
	ctx, config := context.Background(), must(collective.FromEnvironment())
	runtime := must(host.New(host.WithLinked(cuda.Provider())))
	defer runtime.Close()
	device := must(runtime.Device(ctx, config.Selector("cuda")))
	group := must(collective.Join(ctx, device, config))
	defer group.Close()

	s := device.DefaultStream()
	gradients := must(s.NewTensor(dlpack.Float32, 1<<20))
	defer gradients.Close()
	fmt.Println(cmp.Or(s.Fill(gradients, 0), group.AllReduce(s, gradients, gradients, collective.Average), s.Synchronize(ctx)))
}

// acme is a vendor's backend with a small part of the extension: its two devices can add up bytes. Their
// streams and memory are the CPU's.
type acme struct {
	sdk.Backend
	// parts carries each rank's input to the other.
	parts [2]chan []byte
	// joined counts the ranks that have yet to come.
	joined sync.WaitGroup
}

type acmeDevice struct {
	sdk.Device
	backend *acme
	ordinal int
}

var acmeHandlers = sdk.Handlers[acmeDevice]{
	sdk.HandleBlocking(sdk.OpPrepareCollectives, func(
		acmeDevice, context.Context, *sdk.Call, struct{},
	) (library sdk.CollectiveLibrary, _ error) {
		copy(library.Name[:], "ACCL 1.0")
		library.Types[0] = dlpack.Uint8
		return library, nil
	}),
	sdk.HandleBlocking(sdk.OpNewGroupID, func(d acmeDevice, _ context.Context, _ *sdk.Call, _ struct{}) (sdk.GroupID, error) {
		d.backend.joined.Add(2)
		return sdk.GroupID{1}, nil
	}),
	sdk.HandleBlocking(sdk.OpJoinGroup, func(d acmeDevice, _ context.Context, _ *sdk.Call, _ sdk.GroupMember) (none struct{}, _ error) {
		d.backend.joined.Done()
		d.backend.joined.Wait()
		return none, nil
	}),
	sdk.HandleBlocking(sdk.OpLeaveGroup, func(acmeDevice, context.Context, *sdk.Call, sdk.Group) (none struct{}, _ error) {
		return none, nil
	}),
	sdk.HandleQueued(sdk.OpAllReduce, func(d acmeDevice, c *sdk.Call, _ sdk.Collective) error {
		ctx, rank, own := context.Background(), d.ordinal, make([]byte, c.Regions[1].Size)
		err := d.Read(ctx, c.Stream, own, c.Regions[1])
		d.backend.parts[rank] <- slices.Clone(own)
		for i, other := range <-d.backend.parts[1-rank] {
			own[i] += other
		}
		return cmp.Or(err, d.Write(ctx, c.Stream, c.Regions[0], own))
	}),
}

func (d acmeDevice) Invoke(ctx context.Context, c *sdk.Call) error {
	return acmeHandlers.Invoke(ctx, d, c)
}

func (b *acme) Describe(context.Context) (sdk.Info, error) {
	device := sdk.DeviceInfo{Operations: acmeHandlers.Operations()}
	return sdk.Info{Devices: []sdk.DeviceInfo{device, device}}, nil
}

func (b *acme) Open(ctx context.Context, ordinal int) (sdk.Device, error) {
	d, err := b.Backend.Open(ctx, ordinal)
	return acmeDevice{d, b, ordinal}, err
}

// The devices of one process form a group, here on a vendor's own library.
func ExampleJoinAll() {
	backend := &acme{Backend: cpu.Provider(cpu.WithDevices(2)).New(), parts: [2]chan []byte{make(chan []byte, 1), make(chan []byte, 1)}}
	provider := sdk.Provider{Name: "acme", New: func() sdk.Backend { return backend }}
	ctx, runtime := context.Background(), must(host.New(host.WithLinked(provider)))
	defer runtime.Close()

	results := make([]string, 2)
	var ranks sync.WaitGroup
	for _, group := range must(collective.JoinAll(ctx, 0, must(runtime.Device(ctx, "acme:0")), must(runtime.Device(ctx, "acme:1")))) {
		ranks.Go(func() {
			s := group.Device().DefaultStream()
			x := must(s.NewTensor(dlpack.Uint8, 2))
			err := cmp.Or(s.Upload(ctx, x, []byte{byte(group.Rank()), 10}), group.AllReduce(s, x, x, collective.Sum))
			results[group.Rank()] = fmt.Sprintf("%v %s %d %v\n", group, group.Library(), must(x.ToBytes(ctx)), cmp.Or(err, x.Close(), group.Close()))
		})
	}
	ranks.Wait()
	fmt.Print(results[0], results[1])
	// Output:
	// rank 0 of 2 on acme:0 ACCL 1.0 [1 20] <nil>
	// rank 1 of 2 on acme:1 ACCL 1.0 [1 20] <nil>
}

// Command failover crashes or hangs a device, and carries on with its data still in place.
//
//	failover [-mib N] [-faults N] [-spare] [-hang] [DEVICE]
package main

import (
	"bytes"
	"cmp"
	"context"
	_ "embed" // For the kernels.
	"errors"
	"flag"
	"fmt"
	"log"
	"strings"
	"time"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/plugins/cpu"
	"github.com/backplane/backplane/plugins/cuda"
	"github.com/backplane/backplane/plugins/hip"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/plugin"
)

// samples is how many bytes, spread over the weights, the good kernel gathers.
const samples = 4096

//go:embed kernels.cu
var cudaSource []byte

var goKernels = map[string]sdk.KernelFunc{
	"gather": func(w *sdk.Work) error {
		for i, end := w.Range(samples); i < end; i++ {
			w.Buffers[0][i] = w.Buffers[1][int64(i)*sdk.ScalarArg[int64](w, 2)]
		}
		return nil
	},
	"wild": func(w *sdk.Work) error { w.Buffers[1][0] = 0; return nil },
	"spin": func(*sdk.Work) error { time.Sleep(time.Minute); return nil },
}

var (
	mib    = flag.Int64("mib", 64, "the size of the weights")
	faults = flag.Int("faults", 1, "how many times to lose the device")
	spare  = flag.Bool("spare", false, "keep a second plugin process ready")
	hang   = flag.Bool("hang", false, "launch a kernel that spins, in place of one that writes the weights")
)

func main() {
	backends := []sdk.Provider{cpu.Provider(cpu.WithModule("example", goKernels)), cuda.Provider(), hip.Provider()}
	plugin.ServeIfRequested(backends...)
	timeouts, bad := host.Timeouts{Backoff: time.Nanosecond}, "wild" // The faults are meant, and are no crash loop.
	flag.Parse()
	if *hang {
		timeouts.Progress, bad = 2*time.Second, "spin"
	}
	runtime, err := host.New(host.WithIsolated(backends...), host.WithTimeouts(timeouts))
	if err == nil {
		err = cmp.Or(run(context.Background(), runtime, bad), runtime.Close())
	}
	if err != nil {
		log.Fatal(err)
	}
}

// launcher runs a kernel over the weights, and returns its output. It holds all that dies with a device.
type launcher func(kernel string) ([]byte, error)

func prepare(ctx context.Context, d *host.Device, weights, scratch *host.Durable) (launcher, error) {
	var errs [3]error
	var in, out *host.Buffer
	var module *host.Module
	module, errs[0] = d.LoadModule(ctx,
		sdk.Source{Format: sdk.FormatBuiltin, Code: []byte("example")},
		sdk.Source{Format: sdk.FormatCUDA, Code: cudaSource})
	in, errs[1] = weights.Attach(d)
	out, errs[2] = scratch.Attach(d)
	err, kernels, s := cmp.Or(errs[:]...), map[string]*host.Kernel{}, d.DefaultStream()
	for name := range goKernels {
		if err == nil {
			kernels[name], err = module.Kernel(name, sdk.Out(dlpack.Uint8), sdk.In(dlpack.Uint8), sdk.Value(dlpack.Int64))
		}
	}
	got := make([]byte, samples)
	return func(kernel string) ([]byte, error) {
		return got, cmp.Or(s.Fill(out, 0), s.Launch(kernels[kernel], host.Threads(samples), out.Arg(), in.Arg(), host.Scalar(in.Size()/samples)),
			s.Download(context.Background(), got, out))
	}, cmp.Or(err, s.Download(ctx, got, in.Span(0, samples))) // The first download pins memory, which takes a while.
}

func run(ctx context.Context, runtime *host.Runtime, bad string) error {
	device, err := runtime.Device(ctx, flag.Arg(0),
		host.NeedCapabilities(sdk.CapDurableMemory), host.NeedFormat(sdk.FormatBuiltin, sdk.FormatCUDA))
	if err != nil {
		return err
	}
	weights, want, err := loadWeights(ctx, device, *mib<<20)
	scratch, scratchErr := device.AllocDurable(samples)
	if err = cmp.Or(err, scratchErr); err != nil {
		return err
	}
	fmt.Printf("%d MiB of weights are on %s (%s)\n", *mib, device, device.Info().Model)
	failover, err := host.NewFailover(ctx, device, func(ctx context.Context, d *host.Device) (launcher, error) {
		return prepare(ctx, d, weights, scratch)
	}, &host.FailoverOptions{Spare: *spare})
	if err != nil {
		return err
	}
	launch := func(kernel string) ([]byte, error) {
		current, err := failover.Current(ctx) // After a loss, this is the whole recovery.
		if err != nil {
			return nil, err
		}
		return current(kernel)
	}
	for range *faults {
		if err := failover.WaitSpare(ctx); *spare && err != nil {
			log.Print("the next start will be cold: ", err)
		}
		start := time.Now()
		if _, err = launch(bad); !errors.Is(err, sdk.ErrDeviceLost) {
			return fmt.Errorf("the bad kernel did not take the device with it: %w", cmp.Or(err, errors.New("it ended")))
		}
		noticed := time.Since(start)
		if got, err := launch("gather"); err != nil || !bytes.Equal(got, want) {
			return cmp.Or(err, errors.New("the weights have changed"))
		}
		cause, _, _ := strings.Cut(err.Error(), "\n")
		fmt.Printf("%s\nright again %v after the launch (the fault showed at %v); torn: weights %t, scratch %t; warm starts: %d\n", cause,
			time.Since(start).Round(100*time.Microsecond), noticed.Round(100*time.Microsecond),
			weights.Torn(), scratch.Torn(), device.Health().WarmStarts)
		scratch.ClearTorn() // The good kernel has written all of it again.
	}
	return cmp.Or(failover.Close(), weights.Close(), scratch.Close())
}

// loadWeights returns sealed memory, and the bytes that the good kernel should gather from it.
func loadWeights(ctx context.Context, d *host.Device, size int64) (*host.Durable, []byte, error) {
	weights, err := d.AllocDurable(size)
	if err != nil {
		return nil, nil, err
	}
	b, err := weights.Attach(d)
	want, step := make([]byte, samples), size/samples
	for i := int64(0); i < samples && err == nil; i++ {
		want[i] = byte(i%251 + 1)
		err = d.DefaultStream().Fill(b.Span(i*step, step), want[i])
	}
	return weights, want, cmp.Or(err, weights.Seal(ctx), b.Close())
}

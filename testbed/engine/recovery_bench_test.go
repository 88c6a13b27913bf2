package engine_test

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/backplane/backplane/host"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// served returns a failover with sealed weights, and a table that points into them.
func served(b *testing.B, spare bool) *host.Failover[*worker] {
	s := open(b, "cuda isolated", host.WithTimeouts(host.Timeouts{Backoff: time.Nanosecond}))
	ctx, d := b.Context(), s.Device()
	weights, table := closed(b, Must(d.AllocDurable(durableBytes))), closed(b, Must(d.AllocDurable(16)))
	all := Must(weights.Attach(d))
	last := Must(all.DeviceAddress(ctx)) + durableBytes - 1
	OK(b, s.Fill(all, 7), weights.Seal(ctx), s.Upload(ctx, Must(table.Attach(d)).Span(0, 8), bytesOf(last)), s.Synchronize(ctx))
	return failover(b, d, spare, weights, table)
}

// BenchmarkRecovery gives the median time from a faulting launch, or from the reset of a spinning device,
// to the next right result, and the part of that which follows the report of the loss.
func BenchmarkRecovery(b *testing.B) {
	for _, name := range []string{"fault/spare", "fault/cold", "reset/spare"} {
		b.Run(name, func(b *testing.B) {
			ctx, spare := b.Context(), strings.HasSuffix(name, "spare")
			f, got := served(b, spare), make([]byte, 1)
			var times, own []time.Duration
			for b.Loop() {
				if spare {
					OK(b, f.WaitSpare(ctx))
				}
				w := Must(f.Current(ctx))
				start := time.Now()
				if strings.HasPrefix(name, "reset") {
					OK(b, w.launch("spin", w.buffers[1], w.buffers[0]))
					time.Sleep(100 * time.Millisecond)
					start = time.Now()
					OK(b, w.s.Device().Reset())
				} else {
					OK(b, w.launch("wild", w.buffers[1], w.buffers[0]))
				}
				Fails(b, w.s.Synchronize(ctx), sdk.ErrDeviceLost)
				reported := time.Now()
				w = Must(f.Current(ctx))
				out := Must(w.buffers[1].Slice(8, 1))
				if OK(b, w.s.Fill(out, 0), w.launch("follow", out, w.buffers[1]), w.s.Download(ctx, got, out)); got[0] != 7 {
					b.Fatalf("got %d", got[0])
				}
				times, own = append(times, time.Since(start)), append(own, time.Since(reported))
			}
			b.ReportMetric(0, "ns/op")
			for unit, all := range map[string][]time.Duration{"ms": times, "ms-after-report": own} {
				slices.Sort(all)
				b.ReportMetric(all[len(all)/2].Seconds()*1e3, unit)
			}
		})
	}
}

// BenchmarkIdleSpare gives the share of a core that an idle plugin and its spare take together.
func BenchmarkIdleSpare(b *testing.B) {
	OK(b, served(b, true).WaitSpare(b.Context()))
	before := childTicks()
	for b.Loop() {
		time.Sleep(time.Second)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(childTicks()-before)/b.Elapsed().Seconds(), "%core") // Linux counts hundredths of a second.
}

func childTicks() (ticks int) {
	for _, entry := range Must(os.ReadDir("/proc")) {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%s/stat", entry.Name())) // Not every entry is a live process.
		const parent, user, system = 1, 11, 12
		if f := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:])); len(f) > system && f[parent] == strconv.Itoa(os.Getpid()) {
			ticks += Must(strconv.Atoi(f[user])) + Must(strconv.Atoi(f[system]))
		}
	}
	return ticks
}

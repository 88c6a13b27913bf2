package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"

	"github.com/backplane/backplane/cmd/backplane/internal/report"
	"github.com/backplane/backplane/host"
	measure "github.com/backplane/backplane/internal/bench"
	"github.com/backplane/backplane/internal/load"
)

func bench(ctx context.Context, args []string) error {
	flags := newFlags()
	jsonPath := flags.String("json", "", "")
	var given repeated
	flags.Var(&given, "option", "")
	selectors, err := parse(flags, args, 1)
	if err = cmp.Or(err, checkWritable(*jsonPath)); err != nil {
		return err
	}
	pairs, err := given.pairs()
	if err != nil {
		return err
	}
	info, err := selectDevice(ctx, strings.Join(selectors, ""), pairs)
	if err != nil {
		return err
	}
	targets, err := chooseTargets([]string{info.Backend}, "")
	if err != nil {
		return err
	}
	sourceOf := func(t target) load.Source {
		source := t.source()
		source.Options = pairs
		return source
	}
	var ops []measure.Op
	for _, t := range targets {
		s, err := measure.Open(ctx, sourceOf(t), load.Options{}, info.Name)
		if err != nil {
			return err
		}
		defer s.Close()
		own, err := s.Ops()
		if err != nil {
			return err
		}
		ops = append(ops, own...)
	}
	if last := targets[len(targets)-1]; last.Mode == load.ModeProcess {
		slow, err := measure.Open(ctx, sourceOf(last), load.Options{NoRing: true}, info.Name)
		if err != nil {
			return err
		}
		defer slow.Close()
		ops = append(ops, slow.RoundTrip("grpc-round-trip"))
	}
	rows, err := measure.Measure(ctx, ops, 9)
	if err != nil {
		return err
	}

	fmt.Println(report.Line(strings.TrimSpace(fmt.Sprintf("%s: %s %s", info.Name, info.Model, info.Emulation))))
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "OPERATION\tMODE\tMEDIAN\tALLOCATIONS")
	for _, row := range rows {
		fmt.Fprintf(table, "%s\t%s\t%s\t%.0f\n", row.Name, row.Mode, measure.Format(row.NS), row.Allocs)
	}
	return cmp.Or(table.Flush(), save(*jsonPath, func(w io.Writer) error {
		return writeJSON(w, map[string]any{
			"device": info.Name, "model": info.Model, "emulation": info.Emulation, "system": system(), "rows": rows,
		})
	}))
}

func selectDevice(ctx context.Context, selector string, pairs map[string]string) (host.DeviceInfo, error) {
	options, err := backendOptions(selector, pairs)
	if err != nil {
		return host.DeviceInfo{}, err
	}
	runtime, err := host.New(append(options, host.WithLinked(builtins...))...)
	if err != nil {
		return host.DeviceInfo{}, err
	}
	defer runtime.Close()
	d, err := runtime.Device(ctx, selector)
	if err != nil {
		return host.DeviceInfo{}, err
	}
	return d.Info(), nil
}

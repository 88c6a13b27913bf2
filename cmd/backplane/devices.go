package main

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/backplane/backplane/cmd/backplane/internal/report"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/load"
	"github.com/backplane/backplane/internal/sys/platform"
	"github.com/backplane/backplane/sdk"
)

type deviceRow struct {
	Name         string         `json:"name"`
	Backend      string         `json:"backend"`
	Type         string         `json:"type"`
	Model        string         `json:"model"`
	Memory       int64          `json:"memory"`
	Mode         string         `json:"mode"`
	Library      string         `json:"library"`
	Driver       string         `json:"driver"`
	Emulation    string         `json:"emulation"`
	Capabilities []string       `json:"capabilities"`
	Extensions   []string       `json:"extensions"`
	Properties   sdk.Properties `json:"properties"`
}

type unavailableRow struct {
	Backend string `json:"backend"`
	Reason  string `json:"reason"`
}

func devices(ctx context.Context, args []string) error {
	flags := newFlags()
	asJSON := flags.Bool("json", false, "")
	var given repeated
	flags.Var(&given, "option", "")
	backends, err := parse(flags, args, 1)
	if err != nil {
		return err
	}
	only := strings.ToLower(strings.Join(backends, ""))
	if known := backendNames(); only != "" && !slices.Contains(known, only) {
		return badUsage("unexpected argument %q; the backends are %s", only, strings.Join(known, ", "))
	}
	pairs, err := given.pairs()
	if err != nil {
		return err
	}
	options, err := backendOptions(only, pairs)
	if err != nil {
		return err
	}
	options = append(options, host.WithLinked(builtins...))
	if platform.IsLinux { // A library that crashes as it loads must not take the list with it.
		options = append(options, host.WithIsolatedLibraries(""))
	}
	runtime, err := host.New(options...)
	if err != nil {
		return err
	}
	defer runtime.Close()
	infos, unavailable := runtime.Devices(ctx)
	infos = slices.DeleteFunc(infos, func(d host.DeviceInfo) bool { return only != "" && d.Backend != only })
	unavailable = slices.DeleteFunc(unavailable, func(u host.Unavailable) bool { return only != "" && u.Backend != only })
	list := struct {
		Devices     []deviceRow      `json:"devices"`
		Unavailable []unavailableRow `json:"unavailable"`
	}{[]deviceRow{}, []unavailableRow{}}
	modes := map[string]host.Mode{}
	for _, s := range discovered() {
		modes[s.Name] = host.Mode(s.Mode)
	}
	for _, d := range infos {
		d.Mode = cmp.Or(modes[d.Backend], d.Mode) // The mode that a program gets unless it asks for isolation.
		list.Devices = append(list.Devices, deviceRow{
			d.Name, d.Backend, d.Type, d.Model, d.TotalMemory, string(d.Mode), d.Library, d.Driver, d.Emulation, d.Capabilities.Names(),
			driver.Extensions(d.Operations), d.Properties,
		})
	}
	for _, u := range unavailable {
		list.Unavailable = append(list.Unavailable, unavailableRow{u.Backend, reason(u.Err)})
	}
	_, passedOver := load.Discover(load.SearchPath())
	for _, reason := range passedOver {
		fmt.Fprintln(os.Stderr, "backplane: in the search for plugins:", report.Line(reason))
	}
	if *asJSON {
		return writeJSON(os.Stdout, list)
	}

	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "DEVICE\tTYPE\tMODE\tMEMORY\tMODEL")
	for _, d := range list.Devices {
		if d.Emulation != "" {
			d.Model += " [" + d.Emulation + "]"
		}
		memory := "-"
		if d.Memory > 0 {
			memory = fmt.Sprintf("%.1f GiB", float64(d.Memory)/(1<<30))
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\t%s\n", d.Name, report.Line(d.Type), d.Mode, memory, report.Line(d.Model))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	for _, d := range list.Devices {
		printDetails(d)
	}
	for _, u := range list.Unavailable {
		fmt.Printf("\n%s is unavailable: %s\n", u.Backend, report.Lines(u.Reason))
	}
	return nil
}

func printDetails(d deviceRow) {
	var lines strings.Builder
	table := tabwriter.NewWriter(&lines, 0, 0, 2, ' ', 0)
	for _, key := range slices.Sorted(maps.Keys(d.Properties)) {
		fmt.Fprintf(table, "  %s\t%s\n", report.Line(key), report.Line(fmt.Sprint(d.Properties[key])))
	}
	if len(d.Extensions) > 0 {
		fmt.Fprintf(table, "  extensions\t%s\n", report.Line(strings.Join(d.Extensions, ", ")))
	}
	_ = table.Flush() // Writing to memory cannot fail.
	if lines.Len() > 0 {
		fmt.Printf("\n%s\n%s", d.Name, &lines)
	}
}

// reason leaves out the code and the name, which the context makes plain.
func reason(err error) string {
	if e := sdk.AsError(err); e.Code == sdk.ErrUnavailable && e.Err != nil {
		return e.Err.Error()
	}
	return err.Error()
}

// discovered returns the plugins that are not named like a built-in backend.
func discovered() (sources []load.Source) {
	found, _ := load.Discover(load.SearchPath())
	for _, s := range found {
		if builtin(s.Name) == nil {
			sources = append(sources, s)
		}
	}
	return sources
}

func builtin(name string) *sdk.Provider {
	for i := range builtins {
		if builtins[i].Name == name {
			return &builtins[i]
		}
	}
	return nil
}

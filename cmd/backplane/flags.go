package main

import (
	"errors"
	"flag"
	"io"
	"slices"
	"strings"

	"github.com/backplane/backplane/host"
)

// parse accepts flags before, between and after up to most other arguments.
func parse(flags *flag.FlagSet, args []string, most int) (positional []string, err error) {
	flags.SetOutput(io.Discard)
	for {
		if err := flags.Parse(args); errors.Is(err, flag.ErrHelp) {
			return nil, err
		} else if err != nil {
			return nil, badUsage("%v", err)
		}
		if flags.NArg() == 0 {
			return positional, checkValues(flags)
		}
		if len(positional) == most {
			return nil, badUsage("unexpected argument %q", flags.Arg(0))
		}
		positional, args = append(positional, flags.Arg(0)), flags.Args()[1:]
	}
}

// checkValues catches an unset shell variable, which leaves a flag with an empty value
// or with the next flag as its value.
func checkValues(flags *flag.FlagSet) (err error) {
	flags.Visit(func(f *flag.Flag) {
		if value := f.Value.String(); f.Name != "run" && f.Name != "timeout" && (value == "" || value[0] == '-') {
			err = badUsage("--%s needs a value, and %q is none", f.Name, value)
		}
	})
	return err
}

func newFlags() *flag.FlagSet { return flag.NewFlagSet("", flag.ContinueOnError) }

// repeated is a flag that may be given several times.
type repeated []string

func (r *repeated) String() string { return strings.Join(*r, ",") }

func (r *repeated) Set(value string) error {
	if value == "" {
		return errors.New("it is empty")
	}
	*r = append(*r, value)
	return nil
}

// among returns the words of all the values, which are lists with commas, if each is a known one.
func (r *repeated) among(kind string, known []string) (words []string, err error) {
	for _, value := range *r {
		for word := range strings.SplitSeq(strings.ToLower(value), ",") {
			word = strings.TrimSpace(word)
			if !slices.Contains(known, word) {
				return nil, badUsage("unknown %s %q; there are %s", kind, word, strings.Join(known, ", "))
			}
			words = append(words, word)
		}
	}
	return words, nil
}

// pairs returns values of the form NAME=VALUE.
func (r *repeated) pairs() (map[string]string, error) {
	pairs := map[string]string{}
	for _, pair := range *r {
		name, value, ok := strings.Cut(pair, "=")
		if !ok || name == "" {
			return nil, badUsage("the option %q is not NAME=VALUE", pair)
		}
		pairs[name] = value
	}
	return pairs, nil
}

// backendOptions returns the pairs of --option as options of a runtime, for the backend that a selector such as "cpu:1" names.
func backendOptions(selector string, pairs map[string]string) ([]host.Option, error) {
	backend, _, _ := strings.Cut(selector, ":")
	switch {
	case len(pairs) == 0:
		return nil, nil
	case backend == "":
		return nil, badUsage("--option needs a backend, since each has its own")
	default:
		return []host.Option{host.WithOptions(backend, pairs)}, nil
	}
}

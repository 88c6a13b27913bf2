package collective_test

import (
	"strings"
	"testing"

	"github.com/backplane/backplane/collective"
	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// fromEnvironment starts from a good one. changes is as in "RANK=3;WORLD_SIZE=".
func fromEnvironment(t *testing.T, changes string) (collective.Config, error) {
	const usual = "RANK=1;WORLD_SIZE=4;LOCAL_RANK=;MASTER_ADDR=head;MASTER_PORT=29500;TORCHELASTIC_USE_AGENT_STORE=;"
	for setting := range strings.SplitSeq(usual+changes, ";") {
		if name, value, ok := strings.Cut(setting, "="); ok {
			t.Setenv(name, value)
		}
	}
	return collective.FromEnvironment()
}

func TestTheEnvironment(t *testing.T) {
	for changes, want := range map[string]collective.Config{
		"":                    {Rank: 1, Size: 4, LocalRank: 1, Address: "head:29500"},
		"RANK=3;LOCAL_RANK=0": {Rank: 3, Size: 4, Address: "head:29500"},
		"MASTER_ADDR=::1":     {Rank: 1, Size: 4, LocalRank: 1, Address: "[::1]:29500"},
		"MASTER_ADDR=[::1]":   {Rank: 1, Size: 4, LocalRank: 1, Address: "[::1]:29500"},
		// A file of variables that was saved on Windows leaves these.
		"RANK=1\r;WORLD_SIZE= 4\r;MASTER_ADDR=head\r;MASTER_PORT=29500\r": {Rank: 1, Size: 4, LocalRank: 1, Address: "head:29500"},
		"RANK=0;WORLD_SIZE=1;MASTER_ADDR=;MASTER_PORT=":                   {Size: 1},
	} {
		if got := Must(fromEnvironment(t, changes)); got != want {
			t.Errorf("%q gives %+v", changes, got)
		}
	}
	for changes, want := range map[string]string{
		"RANK=": "RANK is not set", "WORLD_SIZE=": "WORLD_SIZE is not set",
		"MASTER_ADDR=": "MASTER_ADDR is not set", "MASTER_PORT=": "MASTER_PORT is not set",
		"RANK=4": "from 0 to 3", "RANK=-1": `"-1"`, "RANK=one": `"one"`, "WORLD_SIZE=0": "WORLD_SIZE", "LOCAL_RANK=9": "LOCAL_RANK",
		"MASTER_PORT=tcp://10.0.0.1:80": "MASTER_PORT", "MASTER_PORT=70000": "65535", "MASTER_ADDR=head:1": "a host alone",
	} {
		Fails(t, ErrOf(fromEnvironment(t, changes)), sdk.ErrInvalidArgument, want)
	}
}

func TestTheGroupOfAFailedJoinRefusesEveryCall(t *testing.T) {
	g, err := collective.Join(t.Context(), nil, collective.Config{Size: 1})
	for _, err := range []error{
		err, g.AllReduce(nil, nil, nil, 0), g.ReduceScatter(nil, nil, nil, 0), g.AllGather(nil, nil, nil), g.Broadcast(nil, nil, 0),
		g.Exchange(nil), g.Check(t.Context()), g.Abort(t.Context()), g.Close(),
	} {
		Fails(t, err, sdk.ErrInvalidArgument, "nil")
	}
}

func TestSelector(t *testing.T) {
	t.Setenv("BACKPLANE_DEVICE", "hip")
	for selector, want := range map[string]string{
		"cuda": "cuda:2,cuda:only", "cuda:0": "cuda:0", "": "hip:2,hip:only", "cuda:1,gpu,": "cuda:1,gpu:2,gpu:only,",
	} {
		if got := (collective.Config{LocalRank: 2}).Selector(selector); got != want {
			t.Errorf("%q gives %q", selector, got)
		}
	}
}

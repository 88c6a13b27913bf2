package selection

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	. "github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// machine has an AMD card that is busy and one that is not, and lists the backends that were loaded.
func machine(loaded *[]string) *Search[string] {
	backend := func(name, kind string, devices int) Backend[string] {
		return Backend[string]{name, func(context.Context) (all []Candidate[string], _ error) {
			if *loaded = append(*loaded, name); devices == 0 {
				return nil, errors.New("no driver for " + name)
			}
			for i := range devices {
				all = append(all, Candidate[string]{sdk.DeviceInfo{Type: kind, Accelerator: kind != "cpu"}, i, devices == 1,
					func(context.Context) (string, error) {
						if name == "hip" && i == 0 {
							return "", errors.New("hip:0 is busy")
						}
						return fmt.Sprint(name, ":", i), nil
					}})
			}
			return all, nil
		}}
	}
	return &Search[string]{Backends: []Backend[string]{backend("cpu", "cpu", 1), backend("cuda", "", 0), backend("hip", "cuda", 2),
		backend("xla", "xla", 1)}}
}

func TestWhatASelectorFindsAndLoads(t *testing.T) {
	for selector, want := range map[string]string{
		"auto":              "hip:1 after cpu cuda hip",
		" CPU ,, gpu":       "cpu:0 after cpu",
		"cuda":              "hip:1 after cuda cpu cuda hip",
		"hip:only,xla:only": "xla:0 after hip xla",
		"hip:0, xla: 0":     "xla:0 after hip xla",
	} {
		var loaded []string
		d, _ := machine(&loaded).Select(t.Context(), Must(Parse(selector)))
		if got := d + " after " + strings.Join(loaded, " "); got != want {
			t.Errorf("%q gives %s", selector, got)
		}
	}
}

func TestEachReasonIsGivenOnce(t *testing.T) {
	search := machine(new([]string))
	search.PassedOver = []string{"a file is unreadable"}
	if _, ok := search.Select(t.Context(), Must(Parse("cuda:0,hip:0,hip:2,tpu"))); ok {
		t.Fatal("it found a device")
	}
	err := search.Err("those")
	Fails(t, err, sdk.ErrNotFound, "no driver for cuda", "the backend has 2", `no backend is named "tpu"`, "unreadable")
	if strings.Count(err.Error(), "is busy") != 1 {
		t.Errorf("got %v", err)
	}
}

func TestBadSelectors(t *testing.T) {
	for _, selector := range []string{",", ":1", "cpu:-1", "cpu:x", "cpu:1:2"} {
		Fails(t, ErrOf(Parse(selector)), sdk.ErrInvalidArgument, selector)
	}
}

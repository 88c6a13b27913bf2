// Package suite runs a shortened conformance suite from a test. The tests of cmd/backplane and "make conform" run the
// whole suite on each backend, so a test of another configuration of that backend can use short loops, or fewer cases.
package suite

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/backplane/backplane/conformance"
	"github.com/backplane/backplane/internal/testenv"
	"github.com/backplane/backplane/sdk"
)

// Basics is the pattern of the cases that check each rule once. It leaves out those that sweep, count or repeat.
const Basics = `^(host|backend\.(device|memory|stream|event|kernel|capture|dlpack|native|sharing))\.`

// reruns matches the cases that only run other cases again: with other handles, on other devices, or with an extension's work.
var reruns = regexp.MustCompile(`^backend\.(variant\..*|devices\.(memory|streams|events|kernels|exchange|extensions)|` +
	`(strided|blas|extended|library|variable)\.(in-order|held|at-once|captured|after-failure|programs|leaks))$`)

// calls matches the cases that between them make each call of the protocol, and of each extension.
var calls = regexp.MustCompile(Basics +
	`|^backend\.(address|blas|compiler|error|failure|graph|growing|launch|library|module|peer|placement|strided)\.`)

// EveryCall returns the pattern of the cases that between them make each call of the protocol, and of each extension. It
// leaves out those that only repeat such calls, and those whose id is in except.
func EveryCall(except ...string) string {
	return firstHand(func(id string) bool { return calls.MatchString(id) && !slices.Contains(except, id) })
}

// NoReruns returns the pattern of every case that is no rerun of others.
func NoReruns() string { return firstHand(func(string) bool { return true }) }

// firstHand returns the pattern of the cases that are wanted, without the reruns.
func firstHand(isWanted func(id string) bool) string {
	var ids []string
	for _, c := range conformance.Cases() {
		if isWanted(c.ID) && !reruns.MatchString(c.ID) {
			ids = append(ids, regexp.QuoteMeta(c.ID))
		}
	}
	return "^(" + strings.Join(ids, "|") + ")$"
}

// Run runs the cases whose id matches pattern, with short loops, and reports each failure to t.
func Run(t *testing.T, backend sdk.Provider, pattern string) {
	t.Helper()
	options := &conformance.Options{Filter: regexp.MustCompile(pattern), Brief: true}
	for _, result := range testenv.Must(conformance.Check(t.Context(), backend, options)).Cases {
		if result.Status == conformance.Fail {
			t.Errorf("%s on %s: %s", result.ID, backend.Name, result.Detail)
		}
	}
}

// Briefly runs with short loops every case that is no rerun of others, or only the [Basics] under -short.
func Briefly(t *testing.T, backend sdk.Provider) {
	t.Helper()
	if testing.Short() {
		Run(t, backend, Basics)
	} else {
		Run(t, backend, NoReruns())
	}
}

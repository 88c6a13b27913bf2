package harness

import (
	"cmp"
	"slices"

	"github.com/backplane/backplane/sdk"
)

// Case is one rule, and the check of it.
type Case struct {
	// ID is stable across versions.
	ID string
	// Rule is one sentence.
	Rule string
	// Needs are the capabilities without which the case is unsupported.
	Needs sdk.Capabilities
	// Features are what it needs besides, as in [Run.Features].
	Features []string
	// Profile is the group of cases that it is certified with.
	Profile string

	run func(*Trial)
	// slow is set for a case that gets [SlowFactor] times the timeout.
	slow bool
}

const Core sdk.Capabilities = 0

func Rule(id string, needs sdk.Capabilities, text string, run func(*Trial)) Case {
	c := Case{ID: id, Rule: text, Needs: needs, Profile: coreProfile, run: run}
	for _, p := range slices.Backward(profiles) {
		if needs&p.own != 0 {
			c.Profile = p.name
		}
	}
	return c
}

// With returns c as a case that also needs a feature, and is in that feature's profile if it has one.
func (c Case) With(feature string) Case {
	c.Features = append(slices.Clone(c.Features), feature)
	c.Profile = cmp.Or(featureProfiles[feature], c.Profile)
	return c
}

func (c Case) Slowly() Case {
	c.slow = true
	return c
}

// Rerun runs those of the cases that the trial's device can run alone, each in its shortest form.
func (t *Trial) Rerun(what string, v Variant, cases ...[]Case) {
	v.brief = true
	for _, c := range slices.Concat(cases...) {
		if t.Has(c.Needs) && !c.Needs.Has(sdk.CapPeer) && t.hasFeatures(c) {
			t.Apart(what+", "+c.ID, func(t *Trial) {
				t.Variant = v
				c.run(t)
			})
		}
	}
}

// hasFeatures reports whether the device has those that c needs. They were found on the device
// under test, so they count only for others of its model.
func (t *Trial) hasFeatures(c Case) bool {
	twin := t.Info.Model == t.Subject.Info.Devices[0].Model
	return !slices.ContainsFunc(c.Features, func(f string) bool { return !twin || !slices.Contains(t.features, f) })
}

// Except returns the cases without some that are slow, and have nothing to do with what is varied.
func Except(cases []Case, ids ...string) []Case {
	return slices.DeleteFunc(slices.Clone(cases), func(c Case) bool { return slices.Contains(ids, c.ID) })
}

func Only(cases []Case, id string) []Case {
	return []Case{cases[slices.IndexFunc(cases, func(c Case) bool { return c.ID == id })]}
}

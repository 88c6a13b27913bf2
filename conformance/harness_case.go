package conformance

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

	run func(*trial)
	// slow is set for a case that gets [SlowFactor] times the timeout.
	slow bool
}

const core sdk.Capabilities = 0

func rule(id string, needs sdk.Capabilities, text string, run func(*trial)) Case {
	c := Case{ID: id, Rule: text, Needs: needs, Profile: CoreProfile, run: run}
	for _, p := range slices.Backward(profiles) {
		if needs&p.own != 0 {
			c.Profile = p.name
		}
	}
	return c
}

// with returns c as a case that also needs a feature, and is in that feature's profile if it has one.
func (c Case) with(feature string) Case {
	c.Features = append(slices.Clone(c.Features), feature)
	c.Profile = cmp.Or(featureProfiles[feature], c.Profile)
	return c
}

func (c Case) slowly() Case {
	c.slow = true
	return c
}

// rerun runs those of the cases that the trial's device can run alone, each in its shortest form.
func (t *trial) rerun(what string, v variant, cases ...[]Case) {
	v.brief = true
	for _, c := range slices.Concat(cases...) {
		if t.has(c.Needs) && !c.Needs.Has(sdk.CapPeer) && t.hasFeatures(c) {
			t.apart(what+", "+c.ID, func(t *trial) {
				t.variant = v
				c.run(t)
			})
		}
	}
}

// hasFeatures reports whether the device has those that c needs. They were found on the device
// under test, so they count only for others of its model.
func (t *trial) hasFeatures(c Case) bool {
	twin := t.info.Model == t.subject.info.Devices[0].Model
	return !slices.ContainsFunc(c.Features, func(f string) bool { return !twin || !slices.Contains(t.features, f) })
}

// except returns the cases without some that are slow, and have nothing to do with what is varied.
func except(cases []Case, ids ...string) []Case {
	return slices.DeleteFunc(slices.Clone(cases), func(c Case) bool { return slices.Contains(ids, c.ID) })
}

func only(cases []Case, id string) []Case {
	return []Case{cases[slices.IndexFunc(cases, func(c Case) bool { return c.ID == id })]}
}

package harness

import (
	"cmp"
	"slices"

	"github.com/backplane/backplane/sdk"
)

// Case is one rule, and the function that checks it. The exported fields are those of conformance.Case.
type Case struct {
	ID, Rule string
	Needs    sdk.Capabilities
	Features []string
	Profile  string

	run func(*Trial)
	// slow is set for a case that gets Config.SlowTimeout.
	slow bool
	// grows is set for a case after which the process may have more descriptors and less memory.
	grows bool
}

// Core is the needs of a case that uses no optional capability.
const Core sdk.Capabilities = 0

// Rule returns a case that checks the rule in text by calling run. The case's profile follows from the capabilities
// that it needs.
func Rule(id string, needs sdk.Capabilities, text string, run func(*Trial)) Case {
	c := Case{ID: id, Rule: text, Needs: needs, Profile: coreProfile, run: run}
	for _, p := range slices.Backward(profiles) {
		if needs&p.own != 0 {
			c.Profile = p.name
		}
	}
	return c
}

// With returns c as a case that also needs a feature. If the feature has a profile, the case moves to that profile.
func (c Case) With(feature string) Case {
	c.Features = append(slices.Clone(c.Features), feature)
	c.Profile = cmp.Or(featureProfiles[feature], c.Profile)
	return c
}

// Slowly returns c as a case in which one step may take several times the usual timeout.
func (c Case) Slowly() Case {
	c.slow = true
	return c
}

// MayGrow returns c as a case that makes something which the contract gives no way to release.
func (c Case) MayGrow() Case {
	c.grows = true
	return c
}

// Rerun runs other cases inside the current one, on the trial's device and with the options of v. Each gets a trial of
// its own, in which loops are cut to a few rounds. Rerun leaves out the cases that the device cannot run, and those
// that need a peer.
func (t *Trial) Rerun(what string, v Variant, cases ...[]Case) {
	v.brief = true
	t.RerunInFull(what, v, cases...)
}

// RerunInFull is [Trial.Rerun] with loops of their usual length.
func (t *Trial) RerunInFull(what string, v Variant, cases ...[]Case) {
	for _, c := range slices.Concat(cases...) {
		if t.Has(c.Needs) && !c.Needs.Has(sdk.CapPeer) && t.hasFeatures(c) {
			part := what + ", " + c.ID
			outer := t.part.Swap(&part)
			t.Apart(part, func(t *Trial) {
				t.Variant = v
				c.run(t)
			})
			t.part.Store(outer)
		}
	}
}

// hasFeatures reports whether the trial's device has the features that c needs. Features are found on the device under
// test only, so they count for another device only if it is of the same model.
func (t *Trial) hasFeatures(c Case) bool {
	twin := t.Info.Model == t.Subject.Info.Devices[0].Model
	return !slices.ContainsFunc(c.Features, func(f string) bool { return !twin || !slices.Contains(t.features, f) })
}

// Except returns the cases without those that have the given ids. It serves to leave out slow cases that a rerun would
// learn nothing from.
func Except(cases []Case, ids ...string) []Case {
	return slices.DeleteFunc(slices.Clone(cases), func(c Case) bool { return slices.Contains(ids, c.ID) })
}

// Only returns the cases that have the given ids. It panics if one is missing.
func Only(cases []Case, ids ...string) (found []Case) {
	for _, id := range ids {
		found = append(found, cases[slices.IndexFunc(cases, func(c Case) bool { return c.ID == id })])
	}
	return found
}

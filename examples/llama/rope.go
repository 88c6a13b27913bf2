package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
)

// rope describes the rotary positions: each pair of a head's elements turns by its own angle for
// each position. Most kinds slow some pairs down, to stretch a model over longer texts.
type rope struct {
	Kind    string  `json:"rope_type"`
	OldKind string  `json:"type"`
	Theta   float64 `json:"rope_theta"`
	Factor  float64 `json:"factor"`
	// Trained is the length that the model was first trained on.
	Trained float64 `json:"original_max_position_embeddings"`
	// Amplitude multiplies what is turned.
	Amplitude float64 `json:"attention_factor"`
	// Share is the part of a head that is turned.
	Share float64 `json:"partial_rotary_factor"`

	// These are for llama3, yarn and longrope, in that order.
	LowTurns     float64   `json:"low_freq_factor"`
	HighTurns    float64   `json:"high_freq_factor"`
	SlowTurns    float64   `json:"beta_slow"`
	FastTurns    float64   `json:"beta_fast"`
	Truncate     any       `json:"truncate"`
	Scale        float64   `json:"mscale"`
	ScaleAll     float64   `json:"mscale_all_dim"`
	ShortFactors []float64 `json:"short_factor"`
	LongFactors  []float64 `json:"long_factor"`
}

// readRope takes each value from the place that transformers prefers.
func (c *config) readRope() error {
	keys := c.Scaling
	if len(keys) == 0 {
		keys = c.Parameters
	}
	if keys["full_attention"] != nil {
		return errors.New("rope_parameters for each kind of layer are not supported")
	}
	c.Rope = &rope{Theta: c.Theta, Share: c.RotaryShare, Amplitude: math.NaN(), Truncate: true}
	text, _ := json.Marshal(keys) // They came from JSON.
	if err := json.Unmarshal(text, c.Rope); err != nil {
		return fmt.Errorf("rope_parameters: %w", err)
	}
	return c.Rope.complete(c)
}

func (r *rope) complete(c *config) error {
	r.Kind, r.Trained = cmp.Or(r.Kind, r.OldKind, "default"), cmp.Or(c.Trained, r.Trained, c.MaxPositions)
	if r.Kind != "default" && cmp.Or(r.Share, 1) != 1 { // Transformers ignores it for the default kind.
		return fmt.Errorf("a partial_rotary_factor of %v is not supported", r.Share)
	}
	pairs, amplitude := int(c.HeadSize/2), 1.0
	switch r.Kind {
	case "default", "linear", "dynamic", "llama3":
		r.Amplitude = 1
	case "yarn":
		r.Factor = cmp.Or(r.Factor, c.MaxPositions/r.Trained)
		gain := func(scale float64) float64 { return 1 + 0.1*scale*math.Log(max(r.Factor, 1)) }
		amplitude = gain(1)
		if r.Scale != 0 && r.ScaleAll != 0 {
			amplitude = gain(r.Scale) / gain(r.ScaleAll)
		}
	case "longrope":
		if len(r.ShortFactors) != pairs || len(r.LongFactors) != pairs {
			return fmt.Errorf("longrope needs %d values in each of short_factor and long_factor", pairs)
		}
		amplitude = math.Sqrt(1 + math.Log(max(cmp.Or(r.Factor, c.MaxPositions/r.Trained), 1))/math.Log(r.Trained))
	default:
		return fmt.Errorf("the rope_type %q is not supported", r.Kind)
	}
	if math.IsNaN(r.Amplitude) { // The file has none.
		r.Amplitude = amplitude
	}
	needsFactor := r.Kind != "default" && r.Kind != "longrope"
	unusable := func(angle float32) bool { return !(angle >= 0 && angle <= math.MaxFloat32) }
	if (needsFactor && r.Factor <= 0) || (r.Kind == "llama3" && r.HighTurns <= r.LowTurns) || slices.ContainsFunc(c.angles(1), unusable) {
		return fmt.Errorf("the parameters of the %s rotary positions are missing or out of range", r.Kind)
	}
	return nil
}

// angles returns how far each pair turns for a position, in a text that has length tokens so far.
func (c *config) angles(length int) []float32 {
	r, size := c.Rope, float64(c.HeadSize)
	theta := r.Theta
	if r.Kind == "dynamic" {
		theta *= math.Pow(r.Factor*max(float64(length)/c.MaxPositions, 1)-r.Factor+1, size/(size-2))
	}
	angles := make([]float32, c.HeadSize/2)
	for i := range angles {
		angle := math.Pow(theta, -2*float64(i)/size)
		// slowed is the share of the pair's angle that is divided by the factor.
		factor, slowed := r.Factor, 1.0
		switch r.Kind {
		case "default", "dynamic":
			factor = 1
		case "llama3":
			slowed = 1 - ramp(r.Trained*angle/(2*math.Pi), r.LowTurns, r.HighTurns)
		case "yarn":
			first, last := r.yarnRange(size)
			slowed = ramp(float64(i), first, last)
		case "longrope":
			factor = r.ShortFactors[i]
			if float64(length) > r.Trained {
				factor = r.LongFactors[i]
			}
		}
		angles[i] = float32(angle * (1 - slowed + slowed/factor))
	}
	return angles
}

// yarnRange returns the pairs between which yarn goes from not slowing to slowing fully.
func (r *rope) yarnRange(size float64) (first, last float64) {
	pairWith := func(turns float64) float64 {
		return size / 2 * math.Log(r.Trained/(2*math.Pi*turns)) / math.Log(r.Theta)
	}
	first, last = pairWith(cmp.Or(r.FastTurns, 32)), pairWith(cmp.Or(r.SlowTurns, 1))
	if !slices.Contains([]any{nil, false, 0.0}, r.Truncate) { // Python takes those for false.
		first, last = math.Floor(first), math.Ceil(last)
	}
	return max(first, 0), min(last, size-1)
}

// ramp goes from 0 at low to 1 at high.
func ramp(x, low, high float64) float64 { return min(max((x-low)/cmp.Or(high-low, 0.001), 0), 1) }

package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math"
	"os"
	"path/filepath"
	"reflect"
	"slices"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// config is the part of config.json that decoding depends on.
type config struct {
	Type         string  `json:"model_type"`
	Vocabulary   int32   `json:"vocab_size"`
	Hidden       int32   `json:"hidden_size"`
	Intermediate int32   `json:"intermediate_size"`
	Layers       int32   `json:"num_hidden_layers"`
	Heads        int32   `json:"num_attention_heads"`
	KVHeads      int32   `json:"num_key_value_heads"`
	HeadSize     int32   `json:"head_dim"`
	MaxPositions float64 `json:"max_position_embeddings"`
	Epsilon      float32 `json:"rms_norm_eps"`
	Tied         bool    `json:"tie_word_embeddings"`

	// Weights names the file of the weights, if it is not the usual one.
	Weights string `json:"transformers_weights"`

	// Transformers 5 writes the first of these, and earlier versions the others.
	Parameters map[string]any `json:"rope_parameters"`
	Scaling    map[string]any `json:"rope_scaling"`
	Theta      float64        `json:"rope_theta"`
	Trained    float64        `json:"original_max_position_embeddings"`
	Rope       *rope          `json:"-"`

	// These are read only to refuse a model that would otherwise give wrong tokens.
	Activation  string   `json:"hidden_act"`
	RotaryShare float64  `json:"partial_rotary_factor"`
	LayerTypes  []string `json:"layer_types"`
	Window      int      `json:"sliding_window"`
	Chunk       int      `json:"attention_chunk_size"`
}

// These bound what a damaged or hostile folder can cost.
const (
	mostJSONBytes = 16 << 20
	mostHeadSize  = 4096
)

// unsupported has the keys that change transformers' tokens and that this program lacks, with the value at which
// each changes nothing. Some belong in generation_config.json, and older models have them in config.json.
var unsupported = map[string]any{
	"attention_bias": false, "mlp_bias": false, "quantization_config": nil, "is_causal": true, "per_layer_config": nil,
	"num_kv_shared_layers": 0.0, "repetition_penalty": 1.0, "encoder_repetition_penalty": 1.0, "no_repeat_ngram_size": 0.0,
	"encoder_no_repeat_ngram_size": 0.0, "num_beams": 1.0, "min_length": 0.0, "min_new_tokens": 0.0, "guidance_scale": 1.0,
	"suppress_tokens": nil, "begin_suppress_tokens": nil, "bad_words_ids": nil, "sequence_bias": nil, "forced_bos_token_id": nil,
	"forced_eos_token_id": nil, "exponential_decay_length_penalty": nil, "watermarking_config": nil,
}

func readJSON(path string, into any) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), mostJSONBytes+1))
	if len(text) > mostJSONBytes {
		return fmt.Errorf("%s is over the limit of %d MiB", path, mostJSONBytes>>20)
	}
	if err = cmp.Or(err, json.Unmarshal(text, into)); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// refuseUnsupported returns an error for the first key of a JSON file that would change the tokens.
func refuseUnsupported(path string) error {
	var keys map[string]any
	if err := readJSON(path, &keys); err != nil {
		return err
	}
	for _, key := range slices.Sorted(maps.Keys(unsupported)) {
		if value := keys[key]; value != nil && fmt.Sprint(value) != "[]" && !reflect.DeepEqual(value, unsupported[key]) {
			return fmt.Errorf("%s: %s is %.100v, which is not supported", path, key, fmt.Sprint(value))
		}
	}
	return nil
}

func readConfig(folder string) (*config, error) {
	path := filepath.Join(folder, "config.json")
	c := &config{MaxPositions: 2048, Epsilon: 1e-6, Theta: 10000, Activation: "silu"} // These are transformers' defaults.
	if err := cmp.Or(readJSON(path, c), refuseUnsupported(path)); err != nil {
		return nil, err
	}
	if err := refuseUnsupported(filepath.Join(folder, "generation_config.json")); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	if _, err := os.Stat(filepath.Join(folder, "adapter_config.json")); err == nil {
		return nil, errors.New("the folder has an adapter_config.json, and adapters are not supported. Merge it into the weights")
	}
	if err := c.complete(); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return c, nil
}

// complete fills in what the file may leave out, and checks the rest.
func (c *config) complete() error {
	c.KVHeads, c.HeadSize = cmp.Or(c.KVHeads, c.Heads), cmp.Or(c.HeadSize, c.Hidden/max(c.Heads, 1))
	switch {
	case c.Type != "llama":
		return fmt.Errorf(`the architecture (model_type) is %q, and only "llama" is supported`, c.Type)
	case c.Activation != "silu":
		return fmt.Errorf(`hidden_act is %q, and only "silu" is supported`, c.Activation)
	case slices.ContainsFunc(c.LayerTypes, func(kind string) bool { return kind != "full_attention" }):
		return errors.New(`layer_types has another kind than "full_attention", which is not supported`)
	case min(c.Vocabulary, c.Hidden, c.Intermediate, c.Layers, c.Heads, c.KVHeads, c.HeadSize) < 1:
		return fmt.Errorf("vocab_size, hidden_size, intermediate_size, num_hidden_layers and the heads' counts and size must all be positive")
	case c.HeadSize > mostHeadSize || 3*int64(c.Heads)*int64(c.HeadSize) > math.MaxInt32:
		return fmt.Errorf("there are %d heads with a head_dim of %d. The limit is %d for one, and 2³¹ for three times all",
			c.Heads, c.HeadSize, mostHeadSize)
	case c.Heads%c.KVHeads != 0 || c.HeadSize%2 != 0:
		return fmt.Errorf("%d heads of size %d cannot share %d for keys and values", c.Heads, c.HeadSize, c.KVHeads)
	}
	return c.readRope()
}

// checkLength refuses a text so long that transformers would drop its start from the cache.
func (c *config) checkLength(tokens int) error {
	for key, kept := range map[string]int{"sliding_window": c.Window, "attention_chunk_size": c.Chunk} {
		if kept != 0 && tokens > kept {
			return fmt.Errorf("config.json has a %s of %d, and a longer text of %d tokens is not supported", key, kept, tokens)
		}
	}
	return nil
}

package main

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/nlpodyssey/safetensors"
)

// checkpoint is the tensors of a folder. Its files are mapped, so a model needs no copy in host memory.
type checkpoint struct {
	tensors  map[string]safetensors.TensorView
	mappings [][]byte
}

// open reads the file of the weights, or the shards that their index names. name is empty for the usual files. The
// caller closes c either way.
func (c *checkpoint) open(folder, name string) error {
	const suffix = ".index.json"
	whole := cmp.Or(strings.TrimSuffix(name, suffix), "model.safetensors")
	c.tensors = map[string]safetensors.TensorView{}
	if _, err := os.Stat(filepath.Join(folder, whole)); err == nil && !strings.HasSuffix(name, suffix) {
		return c.add(filepath.Join(folder, whole))
	}
	var index struct {
		Files map[string]string `json:"weight_map"`
	}
	if err := readJSON(filepath.Join(folder, whole+suffix), &index); err != nil {
		return fmt.Errorf("the folder has neither %s nor an index of its shards: %w", whole, err)
	}
	for _, shard := range slices.Compact(slices.Sorted(maps.Values(index.Files))) {
		if err := c.add(filepath.Join(folder, shard)); err != nil {
			return err
		}
	}
	return nil
}

func (c *checkpoint) add(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	var data []byte
	if info.Size() > 0 { // An empty file cannot be mapped.
		if data, err = syscall.Mmap(int(f.Fd()), 0, int(info.Size()), syscall.PROT_READ, syscall.MAP_PRIVATE); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
		c.mappings = append(c.mappings, data)
	}
	if len(data) >= 8 && binary.LittleEndian.Uint64(data) > mostJSONBytes {
		return fmt.Errorf("%s is no safetensors file, or its header is over the limit of %d MiB", path, mostJSONBytes>>20)
	}
	file, err := safetensors.Deserialize(data)
	if err != nil {
		return fmt.Errorf("%s is cut short at %d bytes, or is no safetensors file: %w", path, len(data), err)
	}
	for _, t := range file.Tensors() {
		if earlier, twice := c.tensors[t.Name]; twice && !bytes.Equal(earlier.Data(), t.TensorView.Data()) {
			return fmt.Errorf("%s has another %s than an earlier shard", path, t.Name)
		}
		c.tensors[t.Name] = t.TensorView
	}
	return nil
}

// tie reports whether one matrix serves as both the embedding and the head of a model whose config ties them. As in
// transformers, either stands for the other if that is missing, and two that differ stay apart.
func (c *checkpoint) tie() bool {
	head, hasHead := c.tensors[headName+".weight"]
	embedding, hasEmbedding := c.tensors[embeddingName+".weight"]
	if hasHead && !hasEmbedding {
		c.tensors[embeddingName+".weight"] = head
	}
	return !hasHead || !hasEmbedding || bytes.Equal(head.Data(), embedding.Data())
}

func (c *checkpoint) close() {
	for _, data := range c.mappings {
		_ = syscall.Munmap(data) // It fails only for what is not mapped.
	}
}

package main

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

func checkOutputs(paths ...string) error {
	taken := map[string]bool{}
	for _, path := range paths {
		if err := checkWritable(path); err != nil {
			return err
		}
		if path != "" && taken[filepath.Clean(path)] {
			return badUsage("two reports would be written to %s", path)
		}
		taken[filepath.Clean(path)] = true
	}
	return nil
}

// checkWritable finds a bad path before a long run, and leaves the file as it is.
func checkWritable(path string) error {
	if path == "" {
		return nil
	}
	info, err := os.Stat(path)
	switch {
	case err != nil:
		err = unix.Access(filepath.Dir(path), unix.W_OK)
	case info.IsDir():
		err = unix.EISDIR
	default:
		err = unix.Access(path, unix.W_OK)
	}
	if err != nil {
		return fmt.Errorf("cannot write %s: %w", path, err)
	}
	return nil
}

// save writes a file, if one was asked for, once its contents are complete.
func save(path string, write func(io.Writer) error) error {
	if path == "" {
		return nil
	}
	var contents bytes.Buffer
	if err := write(&contents); err != nil {
		return err
	}
	return os.WriteFile(path, contents.Bytes(), 0o666)
}

func writeJSON(w io.Writer, v any) error {
	encoder := json.NewEncoder(w)
	encoder.SetIndent("", "  ")
	return encoder.Encode(v)
}

package main

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/backplane/backplane/cmd/backplane/internal/report"
	"github.com/backplane/backplane/cmd/backplane/internal/signature"
	"github.com/backplane/backplane/conformance"
	"github.com/backplane/backplane/internal/sys/filecheck"
)

// outputs are the files that conform writes. A path is empty for one that was not asked for.
type outputs struct {
	jsonPath, junitPath, htmlPath, keyPath string
	signer                                 *signature.Signer
}

// prepare finds a bad path or key before a long run.
func (o *outputs) prepare() (err error) {
	if o.keyPath == "" {
		return checkOutputs(o.jsonPath, o.junitPath, o.htmlPath)
	}
	if o.jsonPath == "" {
		return badUsage("--sign needs --json, whose file it signs")
	}
	paths := []string{o.jsonPath, o.jsonPath + signature.Suffix, o.junitPath, o.htmlPath}
	if slices.ContainsFunc(paths, func(path string) bool { return sameFile(path, o.keyPath) }) {
		return badUsage("a report would replace the key %s", o.keyPath)
	}
	if o.signer, err = signature.ReadSigner(o.keyPath); err != nil {
		return err
	}
	return checkOutputs(paths...)
}

func (o *outputs) write(r *conformance.Report) error {
	return errors.Join(o.writeSigned(r),
		save(o.junitPath, func(w io.Writer) error { return report.JUnit(w, r) }),
		save(o.htmlPath, func(w io.Writer) error { return report.HTML(w, report.Saved{Report: r}) }))
}

func (o *outputs) writeSigned(r *conformance.Report) error {
	var written bytes.Buffer
	err := save(o.jsonPath, func(w io.Writer) error { return r.WriteJSON(io.MultiWriter(w, &written)) })
	if err != nil || o.jsonPath == "" {
		return err
	}
	path := o.jsonPath + signature.Suffix
	if o.signer == nil {
		if _, err := os.Stat(path); err == nil {
			fmt.Fprintf(os.Stderr, "backplane: %s is of an earlier report; remove it, or sign this one\n", report.Line(path))
		}
		return nil
	}
	signed, err := o.signer.Sign(written.Bytes())
	if err != nil {
		return err
	}
	return os.WriteFile(path, signed, 0o666)
}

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
		err = filecheck.Writable(filepath.Dir(path))
	case info.IsDir():
		err = errors.New("is a directory")
	case info.Mode().IsRegular() && isProgram(path):
		err = errors.New("it is a program or a library, such as the plugin that was meant as a target")
	default:
		err = filecheck.Writable(path)
	}
	if err != nil {
		return fmt.Errorf("cannot write %s: %w", path, err)
	}
	return nil
}

// isProgram reports whether a file starts as an executable or a script does, on Linux, Windows or macOS.
func isProgram(path string) bool {
	f, err := os.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	start := make([]byte, 4)
	_, _ = f.Read(start) // A short file leaves zeros, which match nothing.
	return slices.ContainsFunc([]string{"\x7fELF", "#!", "MZ", "\xcf\xfa\xed\xfe"}, func(magic string) bool {
		return bytes.HasPrefix(start, []byte(magic))
	})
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

func sameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}

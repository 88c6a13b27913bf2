// Package trace is a layer over a device that writes a timeline in Chrome's JSON
// format, which Perfetto opens.
package trace

import (
	"bufio"
	"cmp"
	"encoding/json"
	"os"
	"time"

	"github.com/backplane/backplane/internal/base/lock"
)

// File is a trace that is written as it goes. The format lets its closing bracket
// be missing, so a program that crashes leaves a usable one.
type File struct {
	start time.Time

	// mu guards the fields below.
	mu     lock.Mutex[lock.TraceFile]
	file   *os.File
	out    *bufio.Writer
	before string
	tracks int
}

// Create starts a trace at path, or beside it if another runtime has that one. With keep, an
// earlier trace of this process is not written over either.
func Create(path string, keep bool) (*File, error) {
	file, err := claim(path, keep)
	if err != nil {
		return nil, err
	}
	return &File{start: time.Now(), file: file, out: bufio.NewWriter(file), before: "[\n"}, nil
}

// entry is one trace event. Times are in microseconds.
type entry struct {
	Name     string         `json:"name"`
	Phase    string         `json:"ph"`
	Category string         `json:"cat,omitempty"`
	Time     float64        `json:"ts"`
	Duration float64        `json:"dur"`
	Process  int            `json:"pid"`
	Track    int            `json:"tid"`
	Flow     uint64         `json:"id,omitempty"`
	Bind     string         `json:"bp,omitempty"`
	Args     map[string]any `json:"args,omitempty"`
}

func micros(d time.Duration) float64 { return float64(d) / 1e3 }

func (f *File) now() time.Duration { return time.Since(f.start) }

// write keeps any error in the writer, for Close.
func (f *File) write(e entry) {
	text, _ := json.Marshal(e) // An entry holds only strings and finite numbers.
	f.mu.Lock()
	defer f.mu.Unlock()
	_, _ = f.out.WriteString(f.before + string(text))
	f.before = ",\n"
}

// name makes a process, or with one given a track in it, and returns its number.
func (f *File) name(process int, name string) int {
	f.mu.Lock()
	f.tracks++
	e := entry{Name: "thread_name", Phase: "M", Process: process, Track: f.tracks, Args: map[string]any{"name": name}}
	f.mu.Unlock()
	if process == 0 {
		e.Name, e.Process = "process_name", e.Track
	}
	f.write(e)
	return e.Track
}

func (f *File) flush() {
	f.mu.Lock()
	defer f.mu.Unlock()
	_ = f.out.Flush() // Close reports it.
}

// Close ends the trace.
func (f *File) Close() error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.before != ",\n" {
		_, _ = f.out.WriteString(f.before)
	}
	_, _ = f.out.WriteString("\n]\n") // Flush reports it.
	return cmp.Or(f.out.Flush(), f.file.Close())
}

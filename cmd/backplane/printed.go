package main

import (
	"bytes"
	"context"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/backplane/backplane/conformance"
)

// A worker prints one of these after each case. They travel in the same pipe as what the plugin prints, and so divide
// that text among the cases exactly. The two have the same length, and differ only in their last byte.
const afterSuccess, afterFailure = "\x00backplane: case over.", "\x00backplane: case over!"

// mostPrinted is how many bytes of a case's output a report keeps. They are the last ones.
const mostPrinted = 2000

// markEndOf is the worker's part. It follows each case.
func markEndOf(result conformance.Result) {
	mark := afterSuccess
	if result.Status == conformance.Fail {
		mark = afterFailure
	}
	fmt.Fprint(os.Stderr, mark)
}

// reprinter is a log handler that prints a plugin process's lines again, as the worker's own. A plugin that is linked or
// a library prints there by itself.
type reprinter struct{ slog.Handler }

func (reprinter) Enabled(context.Context, slog.Level) bool { return true }
func (r reprinter) WithAttrs([]slog.Attr) slog.Handler     { return r }
func (reprinter) Handle(_ context.Context, record slog.Record) error {
	_, err := fmt.Fprintln(os.Stderr, record.Message)
	return err
}

// printed takes a worker's output, and keeps the end of what each failed case has printed.
type printed struct {
	// current is the output since the last case ended. Only Write uses it until the worker is gone.
	current []byte
	// ofFailures has the output of each failed case that nobody has asked for yet.
	ofFailures chan string
}

func newPrinted(cases int) *printed { return &printed{ofFailures: make(chan string, cases)} }

func (p *printed) Write(text []byte) (int, error) {
	const most, common = 1 << 20, len(afterSuccess) - 1
	p.current = p.current[max(len(p.current)-most, 0):]
	from := max(len(p.current)-common, 0) // A mark may have begun in the previous write.
	p.current = append(p.current, text...)
	for {
		at := bytes.Index(p.current[from:], []byte(afterSuccess[:common]))
		if at < 0 || from+at+common == len(p.current) {
			return len(text), nil
		}
		before, rest := p.current[:from+at], p.current[from+at:]
		if bytes.HasPrefix(rest, []byte(afterFailure)) {
			select {
			case p.ofFailures <- strings.TrimSpace(string(before[max(len(before)-mostPrinted, 0):])):
			default: // Only a plugin that prints the mark itself could get here.
			}
		}
		p.current, from = rest[len(afterSuccess):], 0
	}
}

// ofNextFailure blocks until the output of the next failed case has arrived. It gives up if the plugin has closed the pipe.
func (p *printed) ofNextFailure() string {
	select {
	case text := <-p.ofFailures:
		return text
	case <-time.After(5 * time.Second):
		return ""
	}
}

// ofCrash returns the start of the crash report, or else the last lines. The worker must be gone.
func (p *printed) ofCrash() []byte {
	const size = 1200
	from := max(len(p.current)-size, 0)
	for _, marker := range []string{"SIG", "panic: ", "fatal error: "} {
		if i := bytes.Index(p.current, []byte(marker)); i >= 0 {
			from = min(from, i)
		}
	}
	return bytes.TrimSpace(p.current[from:min(from+size, len(p.current))])
}

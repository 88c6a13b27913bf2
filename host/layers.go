package host

import (
	"cmp"
	"fmt"
	"os"
	"strconv"

	"github.com/backplane/backplane/internal/layer/race"
	"github.com/backplane/backplane/internal/layer/trace"
	"github.com/backplane/backplane/sdk"
)

// WithTrace writes a timeline of every device to a file that Perfetto can open, as setting BACKPLANE_TRACE does. The
// file is complete once the runtime is closed. "%p" in path stands for the process id. If another runtime is writing
// the same file, this runtime writes NAME.PID.N.EXT instead.
func WithTrace(path string) Option { return func(c *config) { c.tracePath = path } }

// WithRaceChecker calls report for each race: two accesses to the same bytes from different streams, of which at least
// one writes, with nothing that orders them. report runs inside the call that queues the second access, and must not
// call the device. Setting BACKPLANE_SANITIZE=1 prints races instead.
func WithRaceChecker(report func(Race)) Option { return func(c *config) { c.onRace = report } }

// Race is a pair of accesses with nothing that orders them. First is the access whose call came first.
type Race struct {
	First, Second RaceAccess
	// Bytes is how many bytes the two accesses share.
	Bytes int64
}

// RaceAccess is one side of a [Race].
type RaceAccess struct {
	// Op is the operation, and Site the file and line that called it.
	Op, Site string
	// Stream says where in the program the access's stream was made.
	Stream string
	Writes bool
}

func (a RaceAccess) String() string {
	return fmt.Sprintf("%s by %s at %s, on %s", map[bool]string{true: "written", false: "read"}[a.Writes], a.Op, a.Site, a.Stream)
}

func (r Race) String() string {
	return fmt.Sprintf("stream race on %d bytes\n  %v\n  %v\n  missing: before %s, %s must wait for %s",
		r.Bytes, r.First, r.Second, r.Second.Site, r.Second.Stream, r.First.Stream)
}

// startLayers switches the race checker and the trace on, if an option or the environment asks for them.
func (r *Runtime) startLayers() (err error) {
	const sanitize = "BACKPLANE_SANITIZE"
	on, err := strconv.ParseBool(cmp.Or(os.Getenv(sanitize), "0"))
	if err != nil {
		return sdk.Errorf(sdk.ErrInvalidArgument, "%s is %q, not 1 or 0", sanitize, os.Getenv(sanitize))
	}
	report := r.onRace
	if on && report == nil {
		report = func(race Race) { fmt.Fprintln(os.Stderr, "backplane:", race) }
	}
	if report != nil {
		r.checker = race.New(func(found race.Report) { report(Race{RaceAccess(found.First), RaceAccess(found.Second), found.Bytes}) })
	}
	if path := cmp.Or(r.tracePath, os.Getenv("BACKPLANE_TRACE")); path != "" {
		// The variable speaks for all the runtimes of a process, so none replaces another's trace.
		if r.trace, err = trace.Create(path, r.tracePath == ""); err != nil {
			return sdk.Errorf(sdk.ErrInvalidArgument, "cannot write the trace: %w", err)
		}
	}
	return nil
}

package collective

import (
	"cmp"
	"fmt"
	"math"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/backplane/backplane/collective/internal/meeting"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/sdk"
)

// DefaultTimeout is the timeout of a [Config] that has none.
const DefaultTimeout = 45 * time.Second

// ID is how the ranks of one group find each other. On CUDA it has the bytes of an ncclUniqueId.
type ID = sdk.GroupID

// Config says which group a device joins, and as which rank.
type Config struct {
	// Rank counts from zero, and Size is the number of ranks.
	Rank, Size int
	// LocalRank counts the ranks of one machine. Only [Config.Selector] uses it.
	LocalRank int
	// Address is the host and the port where the ranks meet, on rank 0's machine. Beyond loopback they need the
	// same secret in BACKPLANE_JOB_SECRET, unless they meet through torchrun's store.
	Address string
	// ID takes the place of Address, for a program that passes the result of [NewID] to all ranks itself.
	ID ID
	// Timeout is how long an operation, or the replay of a graph that has one, may run before the group
	// fails. Waiting for a late rank counts, and waiting for earlier work on the stream does not. It also
	// bounds a Join whose context has no deadline. On an isolated device it is at most three quarters of
	// host.Device.WaitLimit, or the plugin would be killed first.
	Timeout time.Duration
	// Eager makes all ranks connect to each other as they join, which takes time and device memory.
	// Otherwise the first use of each kind of operation and each peer blocks until the peers make
	// theirs. It is implied where ranks share a runtime.
	Eager bool

	// store is the address of torchrun's store, if that holds the port.
	store string
}

// FromEnvironment reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, as torchrun sets them. A group of
// one needs no address. LOCAL_RANK is optional, and RANK stands in for it.
func FromEnvironment() (Config, error) {
	var c Config
	var sizeErr, rankErr, localErr error
	c.Size, sizeErr = number("WORLD_SIZE", 1, math.MaxInt32)
	c.Rank, rankErr = number("RANK", 0, c.Size-1)
	c.LocalRank = c.Rank
	if variable("LOCAL_RANK") != "" {
		c.LocalRank, localErr = number("LOCAL_RANK", 0, c.Size-1)
	}
	if err := cmp.Or(sizeErr, rankErr, localErr); err != nil || c.Size == 1 {
		return c, err
	}
	master := strings.Trim(variable("MASTER_ADDR"), "[]")
	if master == "" {
		return c, errUnset("MASTER_ADDR")
	}
	if _, _, err := net.SplitHostPort(master); err == nil {
		return c, sdk.Errorf(sdk.ErrInvalidArgument, "MASTER_ADDR is %q, and must be a host alone, with its port in MASTER_PORT", master)
	}
	port, err := number("MASTER_PORT", 1, math.MaxUint16)
	if err != nil {
		return c, err
	}
	c.Address = net.JoinHostPort(master, strconv.Itoa(port))
	if variable("TORCHELASTIC_USE_AGENT_STORE") == "True" {
		c.store = c.Address
	}
	return c, nil
}

// place returns where the ranks meet, and who may come. The job is read from the environment, so that no secret is
// in a Config that a program logs.
func (c *Config) place() meeting.Place {
	p := meeting.Place{Address: c.Address, Listen: variable("BACKPLANE_LISTEN_ADDRESS"), Store: c.Address == c.store}
	p.Job = meeting.Job{ID: variable("BACKPLANE_JOB_ID"), Secret: variable("BACKPLANE_JOB_SECRET")}
	if id := variable("TORCHELASTIC_RUN_ID"); id != "none" { // That is torchrun's default.
		p.Job.ID = cmp.Or(p.Job.ID, id)
	}
	if !p.Store { // One store makes one job, even of ranks that a scheduler has started as several.
		p.Job.ID = cmp.Or(p.Job.ID, variable("SLURM_JOB_ID"), variable("PBS_JOBID"), variable("LSB_JOBID"))
		if p.Job == (meeting.Job{}) {
			p.Job.ID = fmt.Sprint("that of user ", os.Getuid())
		}
	}
	local, err := strconv.Atoi(variable("LOCAL_WORLD_SIZE"))
	p.SeveralMachines = err == nil && local < c.Size
	return p
}

func variable(name string) string { return strings.TrimSpace(os.Getenv(name)) }

func errUnset(name string) error {
	return sdk.Errorf(sdk.ErrInvalidArgument,
		"%s is not set. Start the program with torchrun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT", name)
}

func number(name string, least, most int) (int, error) {
	text := variable(name)
	if text == "" {
		return 0, errUnset(name)
	}
	n, err := strconv.Atoi(text)
	if err != nil || n < least || n > most {
		return 0, sdk.Errorf(sdk.ErrInvalidArgument, "%s is %q, and must be a number in the range from %d to %d", name, text, least, most)
	}
	return n, nil
}

// Selector returns the selector of this rank's device, for host.Runtime.Device. A name without a number,
// such as "cuda", gets the local rank. Where each rank sees just one device it gets that, and where it sees several
// but none with that number, it gets none.
// An empty selector stands for BACKPLANE_DEVICE, or else "auto".
func (c Config) Selector(selector string) string {
	var terms []string
	for term := range strings.SplitSeq(cmp.Or(strings.TrimSpace(selector), variable("BACKPLANE_DEVICE"), "auto"), ",") {
		if c.LocalRank > 0 && strings.TrimSpace(term) != "" && !strings.Contains(term, ":") {
			term = fmt.Sprintf("%s:%d,%[1]s:only", term, c.LocalRank)
		}
		terms = append(terms, term)
	}
	return strings.Join(terms, ",")
}

func (c *Config) check() error {
	switch outOfRange := checkRank(c.Rank, c.Size); {
	case c.Size < 1 || c.Size > math.MaxInt32:
		return sdk.Errorf(sdk.ErrInvalidArgument, "a group cannot have %d ranks", c.Size)
	case outOfRange != nil:
		return outOfRange
	case c.Timeout < 0:
		return sdk.Errorf(sdk.ErrInvalidArgument, "the timeout is %v", c.Timeout)
	case c.Size > 1 && c.Address == "" && c.ID == ID{}:
		return sdk.Errorf(sdk.ErrInvalidArgument, "the ranks need an address or an id to find each other")
	}
	return nil
}

// timeout returns the timeout of a group on d.
func (c *Config) timeout(d *host.Device) (time.Duration, error) {
	most := cmp.Or(d.WaitLimit()/4*3, math.MaxInt64)
	if c.Timeout > most {
		return 0, sdk.Errorf(sdk.ErrInvalidArgument,
			"the timeout is %v, and can be at most %v here, since a plugin that waits for %v is killed. "+
				"Raise Stall, and any Progress, in host.Timeouts", c.Timeout, most, d.WaitLimit())
	}
	return cmp.Or(c.Timeout, min(DefaultTimeout, most)), nil
}

func checkRank(rank, size int) error {
	if rank < 0 || rank >= size {
		return sdk.Errorf(sdk.ErrInvalidArgument, "rank %d is out of range for a group of %d", rank, size)
	}
	return nil
}

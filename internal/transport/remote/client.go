// Package remote is the host's end of the process transport: an sdk.Backend that
// starts a plugin, forwards calls to it and watches over it.
package remote

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/go-plugin"
	"github.com/hashicorp/go-plugin/runner"
	"google.golang.org/grpc"

	"github.com/backplane/backplane/internal/base/handle"
	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/internal/sys/filecheck"
	"github.com/backplane/backplane/internal/sys/scratch"
	"github.com/backplane/backplane/internal/transport/wire"
	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/proto"
)

// Config says how to run a plugin.
type Config struct {
	Path string
	// Program, if set, is run under the name Path.
	Program string
	Env     []string
	Logger  *slog.Logger
	// Heartbeat and Stall are as in host.Timeouts.
	Heartbeat, Stall time.Duration
	// NoRing keeps every command on gRPC.
	NoRing bool
	// Options go to the backend.
	Options map[string]string
}

// Client is a running plugin.
type Client struct {
	config     Config
	process    *process
	plugin     *plugin.Client
	rpc        proto.PluginClient
	extensions proto.ExtensionsClient
	info       sdk.Info
	// passesFiles is set if the plugin takes part in passing descriptors.
	passesFiles bool
	// interrupts is set if the plugin serves Interrupt.
	interrupts bool
	pipeline   *pipeline
	lane       lane
	callbacks  handle.Table[uint64, func()]

	// ctx ends when the plugin is lost or closed. cause is set before that.
	ctx     context.Context // It is the plugin's lifetime, not a call's.
	cancel  context.CancelFunc
	cause   atomic.Pointer[error]
	workers sync.WaitGroup
	closing sync.Once
}

var (
	_ driver.Supervised = (*Client)(nil)
	_ driver.Process    = (*Client)(nil)
)

// Start runs the plugin and asks it to describe itself. ctx bounds that alone.
func Start(ctx context.Context, config Config) (*Client, error) {
	config.Heartbeat = cmp.Or(config.Heartbeat, 5*time.Second)
	config.Stall = cmp.Or(config.Stall, driver.DefaultStall)
	c := &Client{config: config, process: &process{output: newOutput(config.Logger), exited: make(chan struct{})}}
	c.ctx, c.cancel = context.WithCancel(context.Background())
	parent, err := scratch.SocketParent()
	if err != nil {
		return nil, c.failStart(ctx, err)
	}
	var socketDir string
	c.plugin = plugin.NewClient(&plugin.ClientConfig{
		HandshakeConfig:  wire.Handshake,
		Plugins:          wire.Plugins(nil, nil),
		AllowedProtocols: []plugin.Protocol{plugin.ProtocolGRPC},
		StartTimeout:     24 * time.Hour, // ctx is the limit.
		Logger:           hclog.NewNullLogger(),
		SyncStdout:       c.process.output,
		SyncStderr:       c.process.output,
		UnixSocketConfig: &plugin.UnixSocketConfig{TempDir: parent},
		SkipHostEnv:      true,
		GRPCDialOptions: []grpc.DialOption{
			grpc.WithUnaryInterceptor(c.intercept), grpc.WithStaticStreamWindowSize(wire.FlowWindow), grpc.WithStaticConnWindowSize(wire.FlowWindow),
		},
		RunnerFunc: func(_ hclog.Logger, template *exec.Cmd, dir string) (runner.Runner, error) {
			socketDir = dir
			c.process.cmd = &exec.Cmd{
				Path: cmp.Or(config.Program, config.Path), Args: []string{config.Path},
				Env: slices.Concat(inheritedEnvironment(), template.Env, config.Env),
			}
			return c.process, nil
		},
	})
	stop := context.AfterFunc(ctx, c.process.kill)
	err = c.connect(ctx)
	if !stop() {
		err = ctx.Err()
	}
	// The connection is made, so nothing is left on disk whatever happens later.
	if err = cmp.Or(err, os.RemoveAll(socketDir)); err != nil {
		return nil, c.failStart(ctx, err)
	}
	c.workers.Go(c.supervise)
	return c, nil
}

func (c *Client) connect(ctx context.Context) error {
	protocol, err := c.plugin.Client()
	if err != nil {
		return err
	}
	conn, ok := protocol.(*plugin.GRPCClient)
	if !ok {
		return errors.New("it does not speak gRPC")
	}
	c.rpc, c.extensions = proto.NewPluginClient(conn.Conn), proto.NewExtensionsClient(conn.Conn)
	if err := c.configure(ctx); err != nil {
		return err
	}
	info, err := c.rpc.Describe(ctx, &proto.Empty{})
	if err != nil {
		return err
	}
	c.info, c.passesFiles, c.interrupts = wire.InfoOf(info), info.GetFiles(), info.GetInterrupts()
	if c.pipeline, err = newPipeline(c); err != nil {
		return err
	}
	c.lane = c.pipeline
	if c.passesFiles && !c.config.NoRing {
		switch fast, err := newRingLane(ctx, c); {
		case err == nil:
			c.lane = fast
		case !errors.Is(err, sdk.ErrUnsupported):
			return err
		}
	}
	return nil
}

// failStart stops the plugin and explains err in terms of what the plugin did.
func (c *Client) failStart(ctx context.Context, err error) error {
	own, answered := errors.AsType[*sdk.Error](err)
	what := err.Error()
	switch {
	case !c.process.started():
	case ctx.Err() != nil:
		what = fmt.Sprintf("it did not finish starting: %v", context.Cause(ctx))
	case answered && own.Code != sdk.ErrDeviceLost:
		what = ""
	case c.exitsWithin(exitPatience) && !c.process.wasKilledByHost():
		what = "it exited while starting: " + c.process.status
	}
	c.process.kill()
	_ = c.Close() // It cannot add to why the start failed.
	if what == "" {
		return own
	}
	if flaw := filecheck.Program(cmp.Or(c.config.Program, c.config.Path)); flaw != nil {
		what = fmt.Sprintf("%v (%s)", flaw, what)
	}
	return sdk.Errorf(sdk.ErrUnavailable, "plugin %s: %s%s", c.config.Path, what, c.process.output.quote())
}

// Describe implements sdk.Backend.
func (c *Client) Describe(context.Context) (sdk.Info, error) { return c.info, c.Err() }

// Open implements sdk.Backend.
func (c *Client) Open(ctx context.Context, ordinal int) (sdk.Device, error) {
	if ordinal < 0 || ordinal >= len(c.info.Devices) {
		return nil, sdk.Errorf(sdk.ErrNotFound, "no device %d among %d", ordinal, len(c.info.Devices))
	}
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	// Giving up halfway would leave the device open in the plugin, with no owner.
	d := &device{Client: c, ordinal: int32(ordinal)}
	if _, err := call(c, c.rpc.Open, d.request()); err != nil {
		return nil, err
	}
	full, _ := driver.Complete(d, c.info.Devices[ordinal].Capabilities)
	return full, nil
}

// PID implements driver.Process.
func (c *Client) PID() int { return c.process.cmd.Process.Pid }

// Close stops the plugin, by force if it lingers, and blocks until it is gone.
func (c *Client) Close() (err error) {
	c.closing.Do(func() {
		c.end(sdk.Errorf(sdk.ErrClosed, "the plugin was stopped"))
		if !c.process.started() {
			return
		}
		defer time.AfterFunc(2*time.Second, c.process.kill).Stop()
		if c.lane != nil {
			c.lane.close()
		}
		c.plugin.Kill()
		c.process.kill()
		<-c.process.exited
		c.workers.Wait()
		err = c.process.files.Close()
	})
	return err
}

package faulty

import (
	"context"
	"slices"

	"github.com/backplane/backplane/sdk"
)

// commandKind says which method made a command.
type commandKind int

const (
	cmdWrite commandKind = iota
	cmdCopy
	cmdPeerCopy
	cmdFill
	cmdLaunch
	cmdGraph
	cmdInvoke
	cmdRecord
	cmdWait
	cmdPeerWait
	cmdCallback
	cmdHold
)

// command is one call that adds to a stream.
type command struct {
	kind   commandKind
	stream sdk.Stream
	// regions are the memory that the call names. The destination of a copy is first.
	regions []sdk.Region
}

// watch passes every command to around, with the function that queues it on the correct device.
func watch(f *hooks, d device, around func(c command, queue func() error) error) {
	see := func(kind commandKind, s sdk.Stream, queue func() error, regions ...sdk.Region) error {
		return around(command{kind, s, regions}, queue)
	}
	f.write = func(ctx context.Context, s sdk.Stream, dst sdk.Region, src []byte) error {
		return see(cmdWrite, s, func() error { return d.Write(ctx, s, dst, src) }, dst)
	}
	f.copy = func(s sdk.Stream, dst, src sdk.Region) error {
		return see(cmdCopy, s, func() error { return d.Copy(s, dst, src) }, dst, src)
	}
	f.copyPeer = func(s sdk.Stream, dst sdk.Region, peer int, src sdk.Region) error {
		return see(cmdPeerCopy, s, func() error { return d.CopyPeer(s, dst, peer, src) }, dst, src)
	}
	f.fill = func(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
		return see(cmdFill, s, func() error { return d.Fill(s, dst, pattern, width) }, dst)
	}
	f.launch = func(s sdk.Stream, l *sdk.Launch) error {
		var regions []sdk.Region
		for _, a := range l.Args {
			regions = append(regions, a.Region)
		}
		return see(cmdLaunch, s, func() error { return d.Launch(s, l) }, regions...)
	}
	f.launchGraph = func(s sdk.Stream, g sdk.Graph) error {
		return see(cmdGraph, s, func() error { return d.LaunchGraph(s, g) })
	}
	f.invoke = func(ctx context.Context, call *sdk.Call) error {
		return see(cmdInvoke, call.Stream, func() error { return d.Invoke(ctx, call) }, call.Regions...)
	}
	f.recordEvent = func(e sdk.Event, s sdk.Stream) error {
		return see(cmdRecord, s, func() error { return d.RecordEvent(e, s) })
	}
	f.waitEvent = func(s sdk.Stream, e sdk.Event) error {
		return see(cmdWait, s, func() error { return d.WaitEvent(s, e) })
	}
	f.waitPeerEvent = func(s sdk.Stream, peer int, e sdk.Event) error {
		return see(cmdPeerWait, s, func() error { return d.WaitPeerEvent(s, peer, e) })
	}
	f.callback = func(s sdk.Stream, fn func()) error {
		return see(cmdCallback, s, func() error { return d.Callback(s, fn) })
	}
	f.hold = func(s sdk.Stream) (g sdk.Gate, err error) {
		err = see(cmdHold, s, func() (err error) {
			g, err = d.Hold(s)
			return err
		})
		return g, err
	}
}

// countWork returns a table that counts each stream's commands, other than those of the kinds in uncounted.
// The start and the end of a capture count too.
func countWork(f *hooks, d device, uncounted ...commandKind) *table[sdk.Stream, int] {
	counts := tableUntil[int](&f.destroyStream)
	watch(f, d, func(c command, queue func() error) error {
		if !slices.Contains(uncounted, c.kind) {
			defer counts.update(c.stream, increment)
		}
		return queue()
	})
	f.beginCapture = func(s sdk.Stream) error {
		defer counts.update(s, increment)
		return d.BeginCapture(s)
	}
	f.endCapture = func(s sdk.Stream) (sdk.Graph, error) {
		defer counts.update(s, increment)
		return d.EndCapture(s)
	}
	return counts
}

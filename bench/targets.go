package main

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/backplane/backplane/internal/bench"
)

// target bounds the time of an operation by that of a peer's.
type target struct {
	name, mode         string
	peerName, peerMode string
	noAllocs           bool
	// The bound is a share of the peer's time, plus some nanoseconds.
	share, plus float64
}

func against(name, mode string, noAllocs bool, peer string, share float64) target {
	return target{name, mode, name, peer, noAllocs, share, 0}
}

var gpuTargets = []target{
	against("device-guard", "linked", true, "c10", 0.15),
	against("stream-guard", "linked", true, "c10", 0.15),
	against("event-record", "linked", true, "c10", 0.8),
	against("event-record", "linked", true, "gorgonia", 1),
	against("event-query", "linked", true, "c10", 1.1),
	against("stream-sync", "linked", true, "c10", 0.1),
	against("launch", "linked", true, "driver", 1.08),
	against("launch", "linked", false, "gorgonia", 1),
	against("launch-100k", "linked", false, "driver", 1.1),
	against("alloc-free", "linked", false, "c10", 0.3),
	against("dlpack", "linked", false, "c10", 1),
	against("strided-copy", "linked", false, "c10", 1.5),
	{name: "enqueue", mode: "process", peerName: "launch", peerMode: "driver", share: 0.1},
	{name: "replay-download", mode: "process", peerName: "replay-download", peerMode: "linked", share: 1, plus: 20_000},
	against("launch-100k", "process", false, "driver", 1.1),
	against("launch-wait", "process", false, "driver", 1.25),
	against("pinned-copy", "linked", false, "driver", 1/0.97),
	against("pinned-copy", "process", false, "driver", 1/0.97),
	against("upload", "linked", false, "c10", 0.2),
	against("upload", "process", false, "c10", 0.2),
	against("gemm", "process", false, "c10", 1.03),
}

// result is a target as it was measured, with its bound as a share of the peer's time.
type result struct {
	ours, peer bench.Row
	share      float64
	met        bool
}

func (r result) ratio() float64 { return r.ours.NS / r.peer.NS }

func judge(targets []target, rows []bench.Row) (results []result, err error) {
	find := func(name, mode string) bench.Row {
		i := slices.IndexFunc(rows, func(r bench.Row) bool { return r.Name == name && r.Mode == mode })
		if i < 0 {
			err = fmt.Errorf("%s was not measured for %s", name, mode)
			return bench.Row{}
		}
		return rows[i]
	}
	for _, t := range targets {
		r := result{ours: find(t.name, t.mode), peer: find(t.peerName, t.peerMode)}
		r.share = t.share + t.plus/r.peer.NS
		r.met = r.ratio() <= r.share && (!t.noAllocs || r.ours.Allocs == 0)
		results = append(results, r)
	}
	return results, err
}

func printTables(results []result, rows []bench.Row) {
	fmt.Println("| operation | mode | Backplane | allocations | peer | peer's time | ratio | target | |")
	fmt.Println("|---|---|---|---|---|---|---|---|---|")
	for _, r := range results {
		verdict := map[bool]string{true: "met", false: "**missed**"}[r.met]
		fmt.Printf("| %s | %s | %s | %.0f | %s | %s | %.3f | %.2f | %s |\n",
			r.ours.Name, r.ours.Mode, bench.Format(r.ours.NS), r.ours.Allocs, r.peer.Mode, bench.Format(r.peer.NS), r.ratio(), r.share, verdict)
	}
	var names, modes []string
	for _, row := range rows {
		if !slices.Contains(names, row.Name) {
			names = append(names, row.Name)
		}
		if !slices.Contains(modes, row.Mode) {
			modes = append(modes, row.Mode)
		}
	}
	head, rule := "\n| operation |", "|---|"
	for _, mode := range modes {
		head, rule = head+" "+mode+" |", rule+"---|"
	}
	fmt.Println(head + "\n" + rule)
	for _, name := range names {
		fmt.Printf("| %s |", name)
		for _, mode := range modes {
			if i := slices.IndexFunc(rows, func(r bench.Row) bool { return r.Name == name && r.Mode == mode }); i >= 0 {
				fmt.Print(" ", bench.Format(rows[i].NS))
			}
			fmt.Print(" |")
		}
		fmt.Println()
	}
}

// chart draws each ratio as a bar, with a tick at its target.
func chart(results []result) []byte {
	const left, unit, pitch, top = 290, 300, 24, 40
	var svg bytes.Buffer
	height := top + pitch*len(results) + 10
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 820 %d" font-family="sans-serif" font-size="13">
<rect width="820" height="%[1]d" fill="#fff"/>
<text x="10" y="20">Backplane's time over the peer's. Shorter is better; the tick is the target, and the dashed line is a tie.</text>
<path d="M%d %dV%[1]d" stroke="#888" stroke-dasharray="3"/>
`, height, left+unit, top-6)
	for i, r := range results {
		y, width := top+pitch*i, min(r.ratio(), 1.6)*unit
		fmt.Fprintf(&svg, `<text x="%d" y="%d" text-anchor="end">%s, %s, against %s</text>`+
			`<rect x="%d" y="%d" width="%.0f" height="16" fill="%s"/>`+
			`<path d="M%.0f %dv20" stroke="#000" stroke-width="2"/><text x="%.0f" y="%[2]d">%.2[13]f</text>`+"\n",
			left-8, y+13, r.ours.Name, r.ours.Mode, r.peer.Mode, left, y, width, map[bool]string{true: "#3b82c4", false: "#d9622b"}[r.met],
			left+r.share*unit, y-2, left+max(width, r.share*unit)+6, r.ratio())
	}
	return append(svg.Bytes(), "</svg>\n"...)
}

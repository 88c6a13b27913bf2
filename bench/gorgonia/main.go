//go:build gorgonia

// Command gorgonia is bench's peer for gorgonia.org/cu. Its argument is a PTX file
// with bp_empty in it.
package main

import (
	"fmt"
	"log"
	"os"
	"runtime"
	"time"

	"gorgonia.org/cu"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func get[T any](v T, err error) T {
	check(err)
	return v
}

func main() {
	runtime.LockOSThread()
	check(cu.SetCurrentContext(get(cu.Device(0).RetainPrimaryCtx())))
	stream, event := get(cu.MakeStream(cu.NonBlocking)), get(cu.MakeEvent(cu.DisableTiming))
	empty := get(get(cu.Load(os.Args[1])).Function("bp_empty"))
	ops := map[string]func() error{
		"event-record": func() error { return event.Record(stream) },
		"stream-sync":  stream.Synchronize,
		"launch":       func() error { return empty.Launch(1, 1, 1, 1, 1, 1, 0, stream, nil) },
	}
	fmt.Println("event-record stream-sync launch")
	for {
		var name string
		var n int
		if _, err := fmt.Scanln(&name, &n); err != nil {
			return
		}
		op, start := ops[name], time.Now()
		for range n {
			check(op())
		}
		elapsed := time.Since(start)
		check(stream.Synchronize())
		fmt.Println(elapsed.Nanoseconds())
	}
}

// Command goxla is bench's peer for github.com/gomlx/go-xla. Its arguments are a
// PJRT library and a program of one array of 1,024 floats. It is a module of its
// own, to keep go-xla out of Backplane's dependencies.
package main

import (
	"fmt"
	"log"
	"os"
	"time"

	"github.com/gomlx/go-xla/pkg/pjrt"
)

func get[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

func main() {
	client := get(get(pjrt.GetPlugin(os.Args[1])).NewClient(nil))
	program := get(client.Compile().WithStableHLO([]byte(os.Args[2])).Done())
	x := get(pjrt.ArrayToBuffer(client, make([]float32, 1024), 1024))
	fmt.Println("xla-execute")
	for {
		var name string
		var n int
		if _, err := fmt.Scanln(&name, &n); err != nil {
			return
		}
		start := time.Now()
		for range n {
			// Done waits for the execution's event.
			get(0, get(program.Execute(x).DonateNone().Done())[0].Destroy())
		}
		fmt.Println(time.Since(start).Nanoseconds())
	}
}

package cpu_test

import (
	"context"
	"fmt"
	"log"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/plugins/cpu"
)

func ExampleProvider() {
	runtime, err := host.New(host.WithLinked(cpu.Provider(cpu.WithDevices(2))))
	if err != nil {
		log.Fatal(err)
	}
	defer runtime.Close()
	device, err := runtime.Device(context.Background(), "cpu:1")
	fmt.Println(device, err)
	// Output: cpu:1 <nil>
}

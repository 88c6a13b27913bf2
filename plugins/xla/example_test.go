package xla_test

import (
	"context"
	"fmt"
	"log"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/plugins/xla"
)

func ExampleProvider() {
	runtime, err := host.New(host.WithLinked(xla.Provider(xla.WithClientOption("memory_fraction", float32(0.5)))))
	if err != nil {
		log.Fatal(err)
	}
	defer runtime.Close()
	devices, unavailable := runtime.Devices(context.Background())
	for _, device := range devices {
		fmt.Println(device.Name, device.Model)
	}
	for _, backend := range unavailable {
		fmt.Println(backend.Err) // It says what to install.
	}
}

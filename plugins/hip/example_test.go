package hip_test

import (
	"context"
	"fmt"
	"log"

	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/plugins/hip"
)

func ExampleProvider() {
	runtime, err := host.New(host.WithLinked(hip.Provider()))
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

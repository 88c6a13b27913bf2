//go:build gorgonia

// Command gorgonia passes device pointers between gorgonia.org/cu and Backplane.
// Both use the primary context, so the same pointers are valid in each.
package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/backplane/backplane/dlpack"
	"github.com/backplane/backplane/host"
	"github.com/backplane/backplane/plugins/cuda"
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

// returned is closed when Backplane has finished with cu's memory.
type returned chan struct{}

func (r returned) Release() { close(r) }

func main() {
	ctx, message := context.Background(), []byte("from cu to Backplane and back")
	size := int64(len(message))
	runtime := get(host.New(host.WithLinked(cuda.Provider())))
	device := get(runtime.Device(ctx, "cuda:0"))
	stream := device.DefaultStream()
	guard := get(device.NewScope().UseNative(device)) // cu needs a current context.

	// From cu: describe its pointer, and import it without a copy.
	theirs, done := get(cu.MemAlloc(size)), make(returned)
	check(cu.MemcpyHtoD(theirs, unsafe.Pointer(&message[0]), size))
	check(cu.Synchronize())
	view := dlpack.View{Data: theirs.Uintptr(), Device: device.Info().DLPack, Layout: dlpack.Layout{DType: dlpack.Uint8, Shape: []int64{size}}}
	imported := get(stream.Import(ctx, get(dlpack.Export(&view, false, done)), &host.ImportOptions{Copy: dlpack.CopyNever}))
	ours := get(stream.Alloc(size))
	check(stream.Copy(ours, imported))
	check(imported.Close())
	<-done
	check(cu.MemFree(theirs))

	// To cu: finish the work, and hand over the address.
	check(stream.Synchronize(ctx))
	got := make([]byte, size)
	check(cu.MemcpyDtoH(unsafe.Pointer(&got[0]), cu.DevicePtr(get(ours.Address(ctx))), size))
	if !bytes.Equal(got, message) {
		log.Fatalf("got %q", got)
	}
	fmt.Println(string(got))
	guard.Restore()
	check(ours.Close())
	check(runtime.Close())
}

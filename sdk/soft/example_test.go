package soft_test

import (
	"context"
	"errors"
	"fmt"

	"github.com/backplane/backplane/sdk"
	"github.com/backplane/backplane/sdk/soft"
)

func ExampleQueues_Enqueue() {
	var queues soft.Queues
	defer queues.Close()
	stream, _ := queues.NewStream(sdk.StreamOptions{})
	_ = queues.Enqueue(stream, func() error { return errors.New("the first task") })
	_ = queues.Enqueue(stream, func() error { fmt.Println("later work still runs"); return nil })
	fmt.Println(queues.SyncStream(context.Background(), stream))
	fmt.Println(queues.SyncStream(context.Background(), stream))
	// Output:
	// later work still runs
	// queued work failed: the first task
	// <nil>
}

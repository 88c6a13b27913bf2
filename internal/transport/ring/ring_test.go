package ring

import (
	"context"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/backplane/backplane/internal/sys/shm"
	. "github.com/backplane/backplane/internal/testenv"
)

func pair() (*Producer, *Consumer) {
	p := Must(NewProducer())
	return p, Must(NewConsumer(Must(shm.Dup(p.File()))))
}

func TestManyProducersThroughAFullRing(t *testing.T) {
	const producers, each = 8, 5000 // Over twenty times the ring.
	p, c := pair()
	var wg sync.WaitGroup
	for id := range uint64(producers) {
		wg.Go(func() {
			for n := range uint64(each) {
				record := make([]uint64, 2+n%150)
				record[0], record[len(record)-1] = id, n
				Must(0, p.Put(record))
			}
			Must(0, p.Flush(t.Context()))
		})
	}
	var next [producers]uint64
	for taken := 0; taken < producers*each; {
		record := Must(c.Take())
		if record == nil {
			c.Wait()
			continue
		}
		if id, n := record[0], record[len(record)-1]; n != next[id] || uint64(len(record)) != 2+n%150 {
			t.Fatalf("producer %d's record %d came in place of %d", id, n, next[id])
		}
		next[record[0]]++
		taken++
		c.Done()
	}
	wg.Wait()
	OK(t, p.Close())
}

func TestAbandonedSlotsComeBackAndCloseWakesAll(t *testing.T) {
	p, c := pair()
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	for range slotCount {
		Fails(t, ErrOf(p.Call(gone, Must(p.Begin()), []uint64{1}, []uint64{2}, spinTime)), context.Canceled)
	}
	Fails(t, ErrOf(p.Begin()), ErrNoSlot)
	if c.Answer(7, Answer{}) {
		t.Error("an abandoned call counts as heard")
	}
	slot, results := Must(p.Begin()), make(chan error)
	go func() { results <- ErrOf(p.Call(t.Context(), slot, []uint64{1}, nil, spinTime)) }()
	go func() {
		for {
			if err := p.Put(make([]uint64, maxRecord)); err != nil {
				results <- err
				return
			}
		}
	}()
	time.Sleep(20 * time.Millisecond)
	OK(t, p.Close())
	if a, b := <-results, <-results; !errors.Is(a, ErrClosed) || !errors.Is(b, ErrClosed) {
		t.Errorf("the waiters got %v and %v", a, b)
	}
}

func TestSettleWaitsForTheCallsThatWereGivenUp(t *testing.T) {
	p, c := pair()
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	const again = 3
	settled := make(chan error, 1)
	settle := func() (slot uint16) {
		slot = Must(p.Begin())
		Fails(t, ErrOf(p.Call(gone, slot, []uint64{1}, []uint64{2}, 0)), context.Canceled)
		go func() { settled <- p.Settle(func(slot uint16) []uint64 { return []uint64{again, uint64(slot)} }) }()
		Eventually(t, time.Minute, "the second record that cancels", func() bool {
			record := Must(c.Take())
			return len(record) == 2 && record[0] == again && record[1] == uint64(slot)
		})
		select {
		case err := <-settled:
			t.Fatalf("it gave %v before the answer", err)
		case <-time.After(20 * time.Millisecond):
		}
		return slot
	}
	if c.Answer(settle(), Answer{}) {
		t.Error("an abandoned call counts as heard")
	}
	OK(t, <-settled)
	if len(p.free) != slotCount {
		t.Errorf("%d slots are free", len(p.free))
	}
	settle()
	OK(t, p.Close())
	Fails(t, <-settled, ErrClosed)
}

func FuzzTake(f *testing.F) {
	f.Add(uint64(3), uint64(0), uint64(2))
	f.Add(uint64(1<<63), uint64(ringWords-1), uint64(1<<40))
	_, c := pair()
	f.Fuzz(func(t *testing.T, head, tail, length uint64) {
		c.tail, c.ahead, c.mem.words[tail%ringWords] = tail, nil, length
		c.mem.head.Store(head)
		if record, err := c.Take(); err == nil && record != nil && uint64(len(record)) >= head-tail {
			t.Fatalf("%d words were taken of %d", len(record), head-tail)
		}
	})
}

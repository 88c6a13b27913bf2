package alloc

import "testing"

func TestAddressesGoRoundAndNeverOverlap(t *testing.T) {
	a := Addresses{Start: 100, End: 200, Next: 150}
	if !a.TakeAt(160, 10) || a.TakeAt(169, 5) || a.TakeAt(155, 6) || !a.TakeAt(300, 5) {
		t.Fatal("a wanted range was judged wrongly")
	}
	for i, step := range [][3]uint64{{0, 10, 150}, {0, 20, 170}, {150, 20, 100}, {0, 41, 0}, {0, 40, 120}, {0, 10, 190}, {0, 1, 0},
		{170, 1 << 63, 0}, {0, 20, 170}} {
		putBack, size, want := step[0], step[1], step[2]
		a.Put(putBack)
		if got := a.Take(size); got != want {
			t.Fatalf("step %d gave %d, want %d", i, got, want)
		}
	}
}

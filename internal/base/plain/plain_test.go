package plain

import "testing"

func sizeOf[T any]() int {
	size, err := Size[T]()
	if err != nil {
		return -2
	}
	return size
}

func TestOnlyWhatCWouldSeeAlikeIsTaken(t *testing.T) {
	type padded struct {
		A uint8
		B uint32
	}
	type filled struct {
		A uint8
		_ [3]uint8
		B [2]float32
	}
	got := [...]int{
		sizeOf[filled](), sizeOf[struct{}](), sizeOf[string](), sizeOf[padded](), sizeOf[int](), sizeOf[bool](),
		sizeOf[*int8](), sizeOf[[]int8](), sizeOf[uintptr](),
	}
	if got != [...]int{12, 0, Variable, -2, -2, -2, -2, -2, -2} {
		t.Errorf("got %v", got)
	}
	want := filled{A: 1, B: [2]float32{2, 3}}
	if back, ok := Decode[filled](Bytes(&want)); !ok || back != want {
		t.Errorf("got %v", back)
	}
	if _, ok := Decode[filled](make([]byte, 11)); ok {
		t.Error("too few bytes were taken")
	}
}

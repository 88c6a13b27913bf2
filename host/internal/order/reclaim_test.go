package order

import (
	"testing"
	"testing/synctest"

	"github.com/backplane/backplane/host/internal/supervise"
)

func TestTheReclaimerEndsWithItsDevice(t *testing.T) {
	synctest.Test(t, func(t *testing.T) { // The clock stands still, so no pause ends by itself.
		d := &Device{Config: Config{Instance: new(supervise.Instance)}}
		d.captures.Store(1) // A sweep then leaves the backend alone, and the deferred task too.
		r, ran := &d.reclaimer, false
		r.init(d)
		r.add(&r.deferred, func() { ran = true })
		synctest.Wait()
		r.flush()
		if synctest.Wait(); r.running || !ran {
			t.Errorf("running is %t, and the task ran: %t", r.running, ran)
		}
	})
}

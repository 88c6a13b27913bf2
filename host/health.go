package host

import (
	"cmp"
	"time"

	"github.com/backplane/backplane/internal/driver"
	"github.com/backplane/backplane/sdk"
)

// Cause is the kind of event that lost a device.
type Cause string

// The causes of a loss.
const (
	CauseFault        = Cause(driver.Fault)        // The driver reported an error that it cannot go on from.
	CauseCrash        = Cause(driver.Crash)        // The plugin exited, was killed, or broke its connection.
	CauseUnresponsive = Cause(driver.Unresponsive) // It outlasted [Timeouts.Heartbeat], [Timeouts.Stall] or [Timeouts.Prepare].
	CauseHang         = Cause(driver.Hang)         // Queued work outlasted [Timeouts.Progress].
	CauseReset        = Cause(driver.Reset)        // The program called [Device.Reset].
)

// Health is the record of one backend in a runtime. All its devices are lost and restarted together.
type Health struct {
	// Losses counts them by cause, and LastLoss is the error of the latest. A spare's do not count.
	Losses   map[Cause]int
	LastLoss error
	// Restarts counts the times that the backend came back, and WarmStarts those at which a spare took over.
	Restarts, WarmStarts int
	// LastRecovery is the time from noticing the latest loss to having a device again, prepared if it has a
	// [Failover]. Without one, that includes any time for which the program did not ask for a device.
	LastRecovery time.Duration
	// LastFallback says why the latest restart was cold although a spare was asked for. Otherwise it is nil.
	LastFallback error
	// SpareReady is set while a spare could take over.
	SpareReady bool
	// SpareFailures counts the spares that did not start, were not prepared, died, or did not take over.
	SpareFailures int
}

// Health returns the record of the device's backend, which the caller owns. It calls no driver, and a
// lost device gives the same answer as its successor.
func (d *Device) Health() Health {
	h := d.core.Instance.Backend.Health()
	losses := map[Cause]int{}
	for cause, count := range h.Losses {
		losses[Cause(cause)] = count
	}
	return Health{
		Losses: losses, LastLoss: h.LastLoss, Restarts: h.Restarts, WarmStarts: h.WarmStarts, LastRecovery: h.LastRecovery,
		LastFallback: h.LastFallback, SpareReady: h.SpareReady, SpareFailures: h.SpareFailures,
	}
}

// Reset kills the plugin of an isolated device, whatever it is doing, so that all its devices are lost
// with [CauseReset]. It does not block. A device in this process gives [sdk.ErrUnsupported].
func (d *Device) Reset() error {
	return d.with("reset", 0, func() error {
		if err := d.needIsolation("be reset"); err != nil {
			return err
		}
		d.core.Instance.Kill(driver.Reset, "the program reset it")
		return nil
	})
}

// WaitLimit returns how long queued work may wait for something outside the device, such as another machine,
// before the plugin is taken to be stuck: the lesser of [Timeouts.Stall] and any [Timeouts.Progress]. It is
// zero for a device in this process, which has no limit.
func (d *Device) WaitLimit() time.Duration {
	if !d.core.Instance.Isolated() {
		return 0
	}
	stall := cmp.Or(d.runtime.timeouts.Stall, driver.DefaultStall)
	return min(stall, cmp.Or(d.runtime.timeouts.Progress, stall))
}

func (d *Device) needIsolation(what string) error {
	if !d.core.Instance.Isolated() {
		return sdk.Errorf(sdk.ErrUnsupported, "a device in %s mode cannot %s; only one in a plugin process can", d.info.Mode, what)
	}
	return nil
}

package host

// DuringLoss has f called when d is being lost: after its memory has been torn, and before d gives the loss as its error.
func DuringLoss(d *Device, f func()) { d.core.Instance.BeforeLoss(f) }

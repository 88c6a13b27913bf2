// Package faulty has backends with one bug each. They show that the conformance suite can fail, and measure how much it catches.
//
// Most backends here are the CPU backend with a few methods replaced. A bug in an extension that the CPU lacks names another
// base with .on, and inC makes a bug by editing the C plugin in testdata. [Bugs] lists them, and each file holds the bugs of
// one subject. All the bugs are model-written, and they are of two kinds. A blind bug was written from the contract in
// package sdk, without sight of the cases' code. Some writers did have the list of the cases in docs/rules.md, which a fair
// measure of the suite must withhold too. An aimed bug was written to break the rule of one case, which proves that this case
// checks its rule.
//
// # Adding a bug
//
// Add an entry to the list in the file of its subject. The entry has a unique name, one sentence that says what goes wrong,
// the id of a case that catches the bug, and a function that plants the bug:
//
//	blind("fill-skips-large-regions", "A Fill of more than 1 MiB does nothing.",
//		missed, func(f *hooks, d device) {
//			f.fill = func(s sdk.Stream, dst sdk.Region, pattern uint32, width int) error {
//				if dst.Size > 1<<20 {
//					return nil
//				}
//				return d.Fill(s, dst, pattern, width)
//			}
//		}),
//
// The function runs each time a device is opened, so its local variables are the state of that device. In it, d is the
// correct device and f is the faulty one, whose fields start as the methods of d. The suite calls a device from several
// goroutines at once, so keep state in a table or an atomic value. What bugs of several subjects need is in
// helpers.go and calls.go, and commands.go has the means to see, drop or move everything that a stream is given.
//
// Then run the whole suite against the new bug:
//
//	go run ./testbed/faulty/measure -bugs fill-skips-large-regions
//
// The command prints the first case that fails. Write that id in place of missed, and the tests will require that case
// to catch the bug from then on:
//
//	go test ./testbed/faulty -run Caught/fill-skips-large-regions
//
// The test runs that case alone. If the bug shows only in the state that an earlier case leaves, name that case with
// .needsFirst(id). If the case fails by running out of time, add .hangs(), so that the test does not wait for the full timeout.
// If no case fails, the suite has a gap. Add a case to package conformance, or leave the bug marked as missed.
package faulty

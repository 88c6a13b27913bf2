// Package variants runs other packages' cases again with other options, such as typed memory, timing events and stream
// priorities. A backend often has separate code for a handle that was made with an option, and that code must keep the
// same rules. See harness.Variant.
//
// Package harness explains how a case is written, and package cases how to add one.
package variants

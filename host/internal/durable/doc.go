// Package durable has device memory that outlives the plugin process which allocated it.
//
// A GPU fault ends a plugin, and with it all the plugin's ordinary memory. Durable memory is made of pieces that the
// backend can export as file descriptors. This process holds those descriptors, so the driver keeps the pieces, and a
// later plugin maps them again at the same addresses.
//
// One device owns a [Memory] at a time, and only that device may write it. A spare, which is a plugin that stands by
// for a loss, maps the memory read-only ahead of time. When the serving plugin is lost, package supervise calls
// [Device.TakeOver] on the spare, which makes the spare the owner. Without a spare, [Memory.Attach] does the same
// for the restarted plugin. Either way, bytes that the lost device was still writing count as torn.
//
// A method whose name ends in Locked needs its receiver's mutex.
package durable

// Package gpu is one backend for both CUDA and HIP, whose driver APIs differ in little but names. Packages cuda and hip
// each supply a [Vendor], which has the names and the differences.
//
// This package implements the SDK's interfaces: devices, memory, streams, events, modules, launches and captures. The
// handles that it gives out are mostly the driver's own pointers, so the frequent calls look nothing up. The packages
// below it never import it:
//
//   - driverapi loads the driver and calls it with the right driver context. All the others use it. Read its rule on
//     passing Go memory before you add a call to the driver.
//   - compiler compiles CUDA C at run time.
//   - vendorblas computes matrix products with the vendor's library.
//   - pinned has host memory that the device can reach, for gates and collectives.
//   - collectives has the operations of groups. It reaches its device through the interface [collectives.GPU].
//
// To read this package, start at backend.go and device.go, and then follow a launch in launch.go. The table of the
// other operations is in extension.go.
package gpu

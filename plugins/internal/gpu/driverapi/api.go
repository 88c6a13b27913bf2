package driverapi

// API has the driver's functions. Each is named after CUDA's function, and takes that function's arguments unless its
// comment says otherwise. A vendor's package binds the ones that its driver has, and the rest stay unbound.
type API struct {
	Init, Version, ErrorName, ErrorString Fn
	// ClearError resets the calling thread's last error. Only HIP keeps such an error.
	ClearError Fn

	DeviceCount, DeviceGet, DeviceName, DeviceUUID, DeviceMemory, DeviceAttribute Fn
	DeviceBusID, CanAccessPeer, EnablePeerAccess                                  Fn
	// Only HIP has these two. DeviceProperties fills in the struct of ROCm 6, and OldDeviceProperties that of earlier
	// versions.
	DeviceProperties, OldDeviceProperties Fn
	// A driver without RetainContext, as HIP is, selects a device by its number. That number then stands for the
	// device's driver context.
	RetainContext, ReleaseContext, GetContext, SetContext Fn

	MemAlloc, MemFree, MemInfo, HostRegister, HostUnregister, HostDevicePointer, HostAlloc, HostFree Fn
	// HIP's Memcpy takes a direction before the stream.
	Memcpy, MemcpyPeer, Memset8, Memset16, Memset32 Fn

	StreamCreate, StreamCreatePriority, PriorityRange, StreamDestroy  Fn
	StreamQuery, StreamSync, StreamWaitEvent, StreamContext, HostFunc Fn
	// HIP's WaitValue takes a mask as its last argument. If the driver has SignalAlloc, WaitValue can wait only on
	// memory that SignalAlloc returned.
	WaitValue, WriteValue, SignalAlloc Fn

	EventCreate, EventDestroy, EventRecord, EventQuery, EventSync, EventElapsed Fn

	// HIP's ModuleLoad lacks the last three arguments, which are for options.
	ModuleLoad, ModuleUnload, ModuleFunction, ParamInfo, FuncAttribute, FuncSetAttribute, Launch Fn
	LaunchCooperative, LaunchEx, Occupancy, ModuleGlobal                                         Fn

	BeginCapture, EndCapture, CaptureInfo, ExchangeCaptureMode    Fn
	GraphInstantiate, GraphLaunch, GraphDestroy, GraphExecDestroy Fn
	UserObjectCreate, UserObjectRelease, GraphRetainUserObject    Fn

	IPCGetMemory, IPCOpenMemory, IPCCloseMemory, IPCGetEvent, IPCOpenEvent Fn

	MemGranularity, MemCreate, MemRelease, AddressReserve, AddressFree Fn
	MemMap, MemUnmap, MemSetAccess, MemExport, MemImport               Fn
}

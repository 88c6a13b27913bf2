package driverapi

// API holds the driver's calls. They are named after CUDA's, and take its
// arguments unless a comment says otherwise.
type API struct {
	Init, Version, ErrorName, ErrorString Fn
	// ClearError resets the thread's last error, where there is one.
	ClearError Fn

	DeviceCount, DeviceGet, DeviceName, DeviceUUID, DeviceMemory, DeviceAttribute Fn
	DeviceBusID, CanAccessPeer, EnablePeerAccess                                  Fn
	// Only HIP has these, which fill in the struct of ROCm 6 and that of earlier versions.
	DeviceProperties, OldDeviceProperties Fn
	// Without RetainContext, a device's number stands for its context.
	RetainContext, ReleaseContext, GetContext, SetContext Fn

	MemAlloc, MemFree, MemInfo, HostRegister, HostUnregister, HostDevicePointer, HostAlloc, HostFree Fn
	// Memcpy may take a direction before the stream.
	Memcpy, MemcpyPeer, Memset8, Memset16, Memset32 Fn

	StreamCreate, StreamCreatePriority, PriorityRange, StreamDestroy  Fn
	StreamQuery, StreamSync, StreamWaitEvent, StreamContext, HostFunc Fn
	// WaitValue may take a mask at the end. If there is a SignalAlloc, it can wait
	// only on memory from that.
	WaitValue, WriteValue, SignalAlloc Fn

	EventCreate, EventDestroy, EventRecord, EventQuery, EventSync, EventElapsed Fn

	// ModuleLoad may lack the three arguments for options.
	ModuleLoad, ModuleUnload, ModuleFunction, ParamInfo, FuncAttribute, FuncSetAttribute, Launch Fn
	LaunchCooperative, LaunchEx, Occupancy, ModuleGlobal                                         Fn

	BeginCapture, EndCapture, CaptureInfo, ExchangeCaptureMode    Fn
	GraphInstantiate, GraphLaunch, GraphDestroy, GraphExecDestroy Fn
	UserObjectCreate, UserObjectRelease, GraphRetainUserObject    Fn

	IPCGetMemory, IPCOpenMemory, IPCCloseMemory, IPCGetEvent, IPCOpenEvent Fn

	MemGranularity, MemCreate, MemRelease, AddressReserve, AddressFree Fn
	MemMap, MemUnmap, MemSetAccess, MemExport, MemImport               Fn
}

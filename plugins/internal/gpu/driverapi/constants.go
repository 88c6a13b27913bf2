package driverapi

import "github.com/backplane/backplane/sdk"

// These numbers come from the drivers' headers. Up to the last group, each has one value in both CUDA and HIP. Tests
// check them against the headers through [Constants].
const (
	CodeInvalidValue        = 1
	codeOutOfMemory         = 2
	codeNoDevice            = 100
	codeInvalidContext      = 201
	codeInvalidHandle       = 400
	codeNotFound            = 500
	CodeNotReady            = 600
	CodePeerEnabled         = 704
	CodeLaunchFailed        = 719
	CodeTooLargeToCooperate = 720
	CodeNotSupported        = 801
	codeCaptureFirst        = 900
	CodeCaptureImplicit     = 906
	codeCaptureLast         = 908

	StreamNonBlocking  = 1
	StreamPerThread    = 2
	EventNoTiming      = 2
	EventInterprocess  = 4
	hostPortable       = 1
	hostMapped         = 2
	WaitAtLeast        = 0
	CaptureRelaxed     = 2
	CaptureNone        = 0
	UserObjectNoSync   = 1
	UserObjectMove     = 1
	IPCLazyPeerAccess  = 1
	IPCHandleSize      = 64
	UUIDSize           = 16
	AllocationPinned   = 1
	HandleIsFile       = 1
	locationDevice     = 1
	AccessRead         = 1
	AccessReadWrite    = 3
	GranularityMinimum = 0
	FuncMaxThreads     = 0
	FuncStaticShared   = 1
	FuncLocalBytes     = 3
	FuncRegisters      = 4

	// Only one of the two vendors has each of these.
	codeStubLibrary       = 34
	codeDriverMismatch    = 803
	codeCompatUnsupported = 804
	CopyAnyDirection      = 4
	SignalMemory          = 2
	JITErrorLog           = 5
	JITErrorLogSize       = 6
	FuncMaxShared         = 8
	FuncLargeClusters     = 14
	LaunchCooperative     = 2
	LaunchCluster         = 4
	LaunchDependent       = 6
)

// PinFlags asks for pinned host memory that every driver context can use, and that kernels can address.
const PinFlags = hostPortable | hostMapped

// Constant is one number of the drivers, with its name in CUDA's header and in HIP's. A name is empty if the number is
// not taken from that header.
type Constant struct {
	Value     int32
	CUDA, HIP string
	// Code is the SDK's code for a number that is one of the driver's errors, and zero for any other number.
	Code sdk.Code
}

// Constants lists every number that the backend takes from the drivers' headers. It is also the table by which a
// driver's error gets its SDK code.
var Constants = []Constant{
	{CodeInvalidValue, "CUDA_ERROR_INVALID_VALUE", "hipErrorInvalidValue", sdk.ErrInvalidArgument},
	{codeOutOfMemory, "CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory", sdk.ErrOutOfMemory},
	{4, "CUDA_ERROR_DEINITIALIZED", "hipErrorDeinitialized", sdk.ErrDeviceLost},
	{9, "", "hipErrorInvalidConfiguration", sdk.ErrInvalidArgument},
	{codeStubLibrary, "CUDA_ERROR_STUB_LIBRARY", "", sdk.ErrUnavailable},
	{46, "CUDA_ERROR_DEVICE_UNAVAILABLE", "", sdk.ErrUnavailable},
	{codeNoDevice, "CUDA_ERROR_NO_DEVICE", "hipErrorNoDevice", sdk.ErrUnavailable},
	{101, "CUDA_ERROR_INVALID_DEVICE", "hipErrorInvalidDevice", sdk.ErrNotFound},
	{codeInvalidContext, "CUDA_ERROR_INVALID_CONTEXT", "hipErrorInvalidContext", sdk.ErrInternal},
	{214, "CUDA_ERROR_ECC_UNCORRECTABLE", "hipErrorECCNotCorrectable", sdk.ErrDeviceLost},
	{220, "CUDA_ERROR_NVLINK_UNCORRECTABLE", "", sdk.ErrDeviceLost},
	{226, "CUDA_ERROR_CONTAINED", "", sdk.ErrDeviceLost},
	{codeInvalidHandle, "CUDA_ERROR_INVALID_HANDLE", "hipErrorInvalidHandle", sdk.ErrInvalidArgument},
	{401, "CUDA_ERROR_ILLEGAL_STATE", "hipErrorIllegalState", sdk.ErrCapture},
	{codeNotFound, "CUDA_ERROR_NOT_FOUND", "hipErrorNotFound", sdk.ErrNotFound},
	{CodeNotReady, "CUDA_ERROR_NOT_READY", "hipErrorNotReady", sdk.ErrNotReady},
	{700, "CUDA_ERROR_ILLEGAL_ADDRESS", "hipErrorIllegalAddress", sdk.ErrDeviceLost},
	{701, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "hipErrorLaunchOutOfResources", sdk.ErrInvalidArgument},
	{702, "CUDA_ERROR_LAUNCH_TIMEOUT", "hipErrorLaunchTimeOut", sdk.ErrDeviceLost},
	{CodePeerEnabled, "CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED", "hipErrorPeerAccessAlreadyEnabled", sdk.ErrInternal},
	{709, "CUDA_ERROR_CONTEXT_IS_DESTROYED", "hipErrorContextIsDestroyed", sdk.ErrDeviceLost},
	{710, "CUDA_ERROR_ASSERT", "hipErrorAssert", sdk.ErrDeviceLost},
	{714, "CUDA_ERROR_HARDWARE_STACK_ERROR", "", sdk.ErrDeviceLost},
	{715, "CUDA_ERROR_ILLEGAL_INSTRUCTION", "", sdk.ErrDeviceLost},
	{716, "CUDA_ERROR_MISALIGNED_ADDRESS", "", sdk.ErrDeviceLost},
	{717, "CUDA_ERROR_INVALID_ADDRESS_SPACE", "", sdk.ErrDeviceLost},
	{718, "CUDA_ERROR_INVALID_PC", "", sdk.ErrDeviceLost},
	{CodeLaunchFailed, "CUDA_ERROR_LAUNCH_FAILED", "hipErrorLaunchFailure", sdk.ErrDeviceLost},
	{CodeTooLargeToCooperate, "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE", "hipErrorCooperativeLaunchTooLarge", sdk.ErrInvalidArgument},
	{721, "CUDA_ERROR_TENSOR_MEMORY_LEAK", "", sdk.ErrDeviceLost},
	{CodeNotSupported, "CUDA_ERROR_NOT_SUPPORTED", "hipErrorNotSupported", sdk.ErrUnsupported},
	{codeDriverMismatch, "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH", "", sdk.ErrUnavailable},
	{codeCompatUnsupported, "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE", "", sdk.ErrUnavailable},
	{810, "CUDA_ERROR_MPS_CLIENT_TERMINATED", "", sdk.ErrDeviceLost},
	{codeCaptureFirst, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", "hipErrorStreamCaptureUnsupported", sdk.ErrCapture},
	{CodeCaptureImplicit, "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT", "hipErrorStreamCaptureImplicit", sdk.ErrCapture},
	{codeCaptureLast, "CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD", "hipErrorStreamCaptureWrongThread", sdk.ErrCapture},
	{911, "CUDA_ERROR_EXTERNAL_DEVICE", "", sdk.ErrDeviceLost},
	{912, "CUDA_ERROR_INVALID_CLUSTER_SIZE", "", sdk.ErrInvalidArgument},

	{StreamNonBlocking, "CU_STREAM_NON_BLOCKING", "hipStreamNonBlocking", 0},
	{StreamPerThread, "CU_STREAM_PER_THREAD", "hipStreamPerThread", 0},
	{EventNoTiming, "CU_EVENT_DISABLE_TIMING", "hipEventDisableTiming", 0},
	{EventInterprocess, "CU_EVENT_INTERPROCESS", "hipEventInterprocess", 0},
	{hostPortable, "CU_MEMHOSTREGISTER_PORTABLE", "hipHostRegisterPortable", 0},
	{hostMapped, "CU_MEMHOSTREGISTER_DEVICEMAP", "hipHostRegisterMapped", 0},
	{hostPortable, "CU_MEMHOSTALLOC_PORTABLE", "", 0},
	{hostMapped, "CU_MEMHOSTALLOC_DEVICEMAP", "", 0},
	{WaitAtLeast, "CU_STREAM_WAIT_VALUE_GEQ", "hipStreamWaitValueGte", 0},
	{CaptureRelaxed, "CU_STREAM_CAPTURE_MODE_RELAXED", "hipStreamCaptureModeRelaxed", 0},
	{CaptureNone, "CU_STREAM_CAPTURE_STATUS_NONE", "hipStreamCaptureStatusNone", 0},
	{UserObjectNoSync, "CU_USER_OBJECT_NO_DESTRUCTOR_SYNC", "hipUserObjectNoDestructorSync", 0},
	{UserObjectMove, "CU_GRAPH_USER_OBJECT_MOVE", "hipGraphUserObjectMove", 0},
	{IPCLazyPeerAccess, "CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS", "", 0},
	{IPCHandleSize, "sizeof(CUipcMemHandle)", "sizeof(hipIpcMemHandle_t)", 0},
	{IPCHandleSize, "sizeof(CUipcEventHandle)", "sizeof(hipIpcEventHandle_t)", 0},
	{UUIDSize, "sizeof(CUuuid)", "sizeof(hipUUID)", 0},
	{AllocationPinned, "CU_MEM_ALLOCATION_TYPE_PINNED", "hipMemAllocationTypePinned", 0},
	{HandleIsFile, "CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR", "hipMemHandleTypePosixFileDescriptor", 0},
	{locationDevice, "CU_MEM_LOCATION_TYPE_DEVICE", "hipMemLocationTypeDevice", 0},
	{AccessRead, "CU_MEM_ACCESS_FLAGS_PROT_READ", "hipMemAccessFlagsProtRead", 0},
	{AccessReadWrite, "CU_MEM_ACCESS_FLAGS_PROT_READWRITE", "hipMemAccessFlagsProtReadWrite", 0},
	{GranularityMinimum, "CU_MEM_ALLOC_GRANULARITY_MINIMUM", "hipMemAllocationGranularityMinimum", 0},
	{FuncMaxThreads, "CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK", "HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK", 0},
	{FuncStaticShared, "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES", "HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES", 0},
	{FuncLocalBytes, "CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES", "HIP_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES", 0},
	{FuncRegisters, "CU_FUNC_ATTRIBUTE_NUM_REGS", "HIP_FUNC_ATTRIBUTE_NUM_REGS", 0},
	{FuncLargeClusters, "CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED", "", 0},
	{LaunchCooperative, "CU_LAUNCH_ATTRIBUTE_COOPERATIVE", "", 0},
	{LaunchCluster, "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION", "", 0},
	{LaunchDependent, "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", "", 0},
	{CopyAnyDirection, "", "hipMemcpyDefault", 0},
	{SignalMemory, "", "hipMallocSignalMemory", 0},
	{JITErrorLog, "CU_JIT_ERROR_LOG_BUFFER", "", 0},
	{JITErrorLogSize, "CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES", "", 0},
	{FuncMaxShared, "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", "", 0},
}

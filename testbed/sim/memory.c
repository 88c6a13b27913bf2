/* Device memory, which is host memory that the simulator keeps track of. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "sim.h"

#define GRANULARITY (2u << 20)

typedef enum { PLAIN, PINNED, MAPPED, OPENED } range_kind;

typedef struct range {
  struct range *next;
  range_kind kind;
  char *start;
  size_t size;
  CUcontext context;
  int fd;
  /* A bit for each device that cuMemSetAccess has let read a MAPPED range, and write it. */
  unsigned granted, writers;
} range;

/* What a CUmemGenericAllocationHandle points to. */
typedef struct {
  int fd;
  size_t charged;
  CUcontext context;
} physical;

static range *ranges;

static range *find(CUdeviceptr address) {
  range *r = ranges;
  while (r && address - (CUdeviceptr)r->start >= r->size) r = r->next;
  return r;
}

static CUresult add(range_kind kind, void *start, size_t size, int fd) {
  REQUIRE(start != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
  range *r = malloc(sizeof *r);
  *r = (range){ranges, kind, start, size, sim_current, fd, 0, 0};
  ranges = r;
  sim.handles++;
  return CUDA_SUCCESS;
}

static CUresult drop(range_kind kind, CUdeviceptr address) {
  TRY(sim_unsafe_call(true));
  range *r = find(address), **link = &ranges;
  REQUIRE(r && r->kind == kind && (CUdeviceptr)r->start == address, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(r->context == sim_current, CUDA_ERROR_INVALID_CONTEXT);
  if (sim_queued_use(r->start, r->size)) return sim_fail(CUDA_ERROR_ILLEGAL_ADDRESS);
  while (*link != r) link = &(*link)->next;
  *link = r->next;
  if (kind == MAPPED) mmap(r->start, r->size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
  if (kind == PLAIN || kind == OPENED) munmap(r->start, r->size);
  if (kind == PLAIN) close(r->fd), r->context->used -= r->size;
  free(r);
  sim.handles--;
  return CUDA_SUCCESS;
}

static CUresult new_file(int *fd, size_t size) {
  TRY(sim_unsafe_call(false));
  REQUIRE(size > 0, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(size <= DEVICE_MEMORY - sim_current->used, CUDA_ERROR_OUT_OF_MEMORY);
  *fd = memfd_create("sim-memory", MFD_CLOEXEC);
  REQUIRE(*fd >= 0 && ftruncate(*fd, (off_t)size) == 0, CUDA_ERROR_OUT_OF_MEMORY);
  sim_current->used += size;
  sim.allocations++;
  return CUDA_SUCCESS;
}

static CUresult map_file(range_kind kind, CUdeviceptr *address, size_t size, int fd) {
  void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  *address = (CUdeviceptr)start;
  return add(kind, start, size, fd);
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
  ENTER_CONTEXT();
  int fd;
  TRY(new_file(&fd, size));
  return map_file(PLAIN, address, size, fd);
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER_CONTEXT();
  return drop(PLAIN, address);
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total) {
  ENTER_CONTEXT();
  *free_bytes = DEVICE_MEMORY - sim_current->used;
  *total = DEVICE_MEMORY;
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void *start, size_t size, unsigned flags) {
  ENTER_CONTEXT();
  TRY(sim_unsafe_call(false));
  REQUIRE(!sim.tegra, CUDA_ERROR_NOT_SUPPORTED);
  REQUIRE(!find((CUdeviceptr)start), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  REQUIRE(!(flags & ~(CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP)), CUDA_ERROR_INVALID_VALUE);
  return add(PINNED, start, size, -1);
}

CUresult cuMemHostUnregister(void *start) {
  ENTER_CONTEXT();
  return drop(PINNED, (CUdeviceptr)start);
}

CUresult cuMemHostAlloc(void **start, size_t size, unsigned flags) {
  ENTER_CONTEXT();
  REQUIRE(!(flags & ~(CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP)), CUDA_ERROR_INVALID_VALUE);
  *start = memset(malloc(size), 0xAB, size);
  return add(PINNED, *start, size, -1);
}

CUresult cuMemFreeHost(void *start) {
  TRY(cuMemHostUnregister(start));
  free(start);
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *host, unsigned flags) {
  ENTER_CONTEXT();
  REQUIRE(flags == 0 && find((CUdeviceptr)host), CUDA_ERROR_INVALID_VALUE);
  *address = (CUdeviceptr)host;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER();
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL && find(address), CUDA_ERROR_INVALID_VALUE);
  *(int *)value = find(address)->context->device;
  return CUDA_SUCCESS;
}

/* Mappings that lie side by side are one run of memory. */
static bool fits(const range *r, CUdeviceptr address, size_t size) {
  size_t room = r->size - (address - (CUdeviceptr)r->start);
  const range *next = find(address + room);
  return size <= room || (r->kind == MAPPED && next && next->kind == MAPPED && fits(next, address + room, size - room));
}

/* NVIDIA's driver finds the next mapping only through the current context. */
static bool spans(const range *r, CUdeviceptr address, size_t size) { return r && address + size > (CUdeviceptr)r->start + r->size; }

/* It also refuses a copy or a fill into read-only memory, even for a graph that will run later. */
static bool read_only(const range *r) { return r && r->kind == MAPPED && !r->writers; }

static CUresult copy(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream s) {
  range *to = find(dst), *from = find(src);
  REQUIRE(!read_only(to) && (sim_current || !(spans(to, dst, size) || spans(from, src, size))), CUDA_ERROR_INVALID_VALUE);
  REQUIRE((to || from) && (!to || fits(to, dst, size)) && (!from || fits(from, src, size)), CUDA_ERROR_INVALID_VALUE);
  bool on_device = (to || sim_is_global(dst)) && (from || sim_is_global(src));
  TRY(sim_enqueue(s, (op){.kind = OP_COPY, .dst = (char *)dst, .src = (char *)src, .size = size}));
  return on_device ? CUDA_SUCCESS : sim_drain(s); /* Pageable memory makes it wait. */
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t size, CUstream s) {
  ENTER_STREAM(s);
  return copy(dst, src, size, s);
}

static bool reaches(CUcontext context, const range *r) {
  return r->kind == MAPPED ? r->granted >> context->device & 1 : context->peers >> r->context->device & 1;
}

/* Without access, a real driver would quietly go through the host. This one does so only
 * where there is no other way. */
CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext to, CUdeviceptr src, CUcontext from, size_t size, CUstream s) {
  ENTER_STREAM(s);
  REQUIRE(find(dst) && find(dst)->context == to && find(src) && find(src)->context == from, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(!sim.peers || (reaches(to, find(src)) && reaches(from, find(dst))), CUDA_ERROR_PEER_ACCESS_NOT_ENABLED);
  sim.staged_copies += !sim.peers;
  return copy(dst, src, size, s);
}

static CUresult fill(CUdeviceptr dst, uint32_t value, uint32_t width, size_t count, CUstream s) {
  ENTER_STREAM(s);
  range *to = find(dst);
  REQUIRE(to && !read_only(to) && to->context == s->context && fits(to, dst, count * width) && dst % width == 0, CUDA_ERROR_INVALID_VALUE);
  return sim_enqueue(s, (op){.kind = OP_FILL, .dst = (char *)dst, .size = count * width, .value = value, .width = width});
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t n, CUstream s) { return fill(dst, value, 1, n, s); }
CUresult cuMemsetD16Async(CUdeviceptr dst, unsigned short value, size_t n, CUstream s) { return fill(dst, value, 2, n, s); }
CUresult cuMemsetD32Async(CUdeviceptr dst, unsigned value, size_t n, CUstream s) { return fill(dst, value, 4, n, s); }

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr address) {
  ENTER_CONTEXT();
  range *r = find(address);
  REQUIRE(!sim.tegra, CUDA_ERROR_NOT_SUPPORTED);
  REQUIRE(r && r->kind == PLAIN, CUDA_ERROR_INVALID_VALUE);
  snprintf(handle->reserved, sizeof handle->reserved, "/proc/%d/fd/%d", getpid(), r->fd);
  return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *address, CUipcMemHandle handle, unsigned flags) {
  ENTER_CONTEXT();
  int owner = 0;
  REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS && sscanf(handle.reserved, "/proc/%d/", &owner) == 1, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(owner != getpid(), CUDA_ERROR_INVALID_CONTEXT);
  struct stat info;
  int fd = open(handle.reserved, O_RDWR | O_CLOEXEC);
  REQUIRE(fd >= 0 && fstat(fd, &info) == 0, CUDA_ERROR_INVALID_HANDLE);
  CUresult result = map_file(OPENED, address, (size_t)info.st_size, fd);
  close(fd);
  return result;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  ENTER_CONTEXT();
  return drop(OPENED, address);
}

static bool on_current(CUmemLocation where) {
  return where.type == CU_MEM_LOCATION_TYPE_DEVICE && where.id == sim_current->device;
}

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *prop, CUmemAllocationGranularity_flags option) {
  ENTER_CONTEXT();
  REQUIRE(on_current(prop->location) && option == CU_MEM_ALLOC_GRANULARITY_MINIMUM, CUDA_ERROR_INVALID_VALUE);
  *size = GRANULARITY;
  return CUDA_SUCCESS;
}

static CUresult new_physical(CUmemGenericAllocationHandle *handle, int fd, size_t charged) {
  physical *p = malloc(sizeof *p);
  *p = (physical){fd, charged, sim_current};
  *handle = (CUmemGenericAllocationHandle)p;
  sim.handles++;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *prop, unsigned long long flags) {
  ENTER_CONTEXT();
  REQUIRE(prop->type == CU_MEM_ALLOCATION_TYPE_PINNED && on_current(prop->location) && size % GRANULARITY == 0 && flags == 0 &&
              (prop->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) == 0,
          CUDA_ERROR_INVALID_VALUE);
  int fd;
  TRY(new_file(&fd, size));
  return new_physical(handle, fd, size);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  ENTER_CONTEXT();
  physical *p = (physical *)handle;
  p->context->used -= p->charged;
  close(p->fd);
  free(p);
  sim.handles--;
  return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *out, CUmemGenericAllocationHandle handle, CUmemAllocationHandleType type, unsigned long long flags) {
  ENTER_CONTEXT();
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && flags == 0, CUDA_ERROR_INVALID_VALUE);
  *(int *)out = dup(((physical *)handle)->fd);
  return CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *file, CUmemAllocationHandleType type) {
  ENTER_CONTEXT();
  REQUIRE(type == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR && (uintptr_t)file < 1 << 20, CUDA_ERROR_INVALID_VALUE);
  int fd = fcntl((int)(uintptr_t)file, F_DUPFD_CLOEXEC, 0);
  REQUIRE(fd >= 0, CUDA_ERROR_INVALID_VALUE);
  return new_physical(handle, fd, 0);
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t alignment, CUdeviceptr hint, unsigned long long flags) {
  ENTER_CONTEXT();
  REQUIRE(size % GRANULARITY == 0 && alignment == 0 && hint % GRANULARITY == 0 && flags == 0, CUDA_ERROR_INVALID_VALUE);
  /* NVIDIA's driver takes addresses in large units, and packs smaller ranges into units of its own choice. */
  const size_t unit = 32 << 20;
  hint = size < unit ? 0 : (hint + unit - 1) / unit * unit;
  *address = (CUdeviceptr)mmap((void *)hint, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return (void *)*address == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
  ENTER_CONTEXT();
  REQUIRE(!find(address) && munmap((void *)address, size) == 0, CUDA_ERROR_INVALID_VALUE);
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset, CUmemGenericAllocationHandle handle, unsigned long long flags) {
  ENTER_CONTEXT();
  REQUIRE(offset == 0 && flags == 0, CUDA_ERROR_INVALID_VALUE);
  return add(MAPPED, mmap((void *)address, size, PROT_NONE, MAP_SHARED | MAP_FIXED, ((physical *)handle)->fd, 0), size, -1);
}

static CUresult set_access(range *r, const CUmemAccessDesc *access, size_t count) {
  bool writable = access->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  REQUIRE(count == 1 && (writable || access->flags == CU_MEM_ACCESS_FLAGS_PROT_READ), CUDA_ERROR_INVALID_VALUE);
  REQUIRE(access->location.type == CU_MEM_LOCATION_TYPE_DEVICE, CUDA_ERROR_INVALID_VALUE);
  REQUIRE(access->location.id == r->context->device || sim.peers, CUDA_ERROR_INVALID_DEVICE);
  /* NVIDIA's driver takes the pages away while it changes a device's protection, so work that uses them faults. */
  bool changes = (r->granted >> access->location.id & 1) && (r->writers >> access->location.id & 1) != writable;
  if (changes && sim_queued_use(r->start, r->size)) return sim_fail(CUDA_ERROR_ILLEGAL_ADDRESS);
  r->granted |= 1u << access->location.id;
  r->writers = (r->writers & ~(1u << access->location.id)) | (unsigned)writable << access->location.id;
  /* All devices share these pages. A write that none of them may make kills the process. */
  return mprotect((void *)r->start, r->size, r->writers ? PROT_READ | PROT_WRITE : PROT_READ) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* The addresses are those of one whole mapping, or of several that lie side by side. */
CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *access, size_t count) {
  ENTER_CONTEXT();
  CUresult result = CUDA_ERROR_INVALID_VALUE;
  for (CUdeviceptr end = address + size; address < end; address += find(address)->size) {
    range *r = find(address);
    REQUIRE(r && r->kind == MAPPED && (CUdeviceptr)r->start == address && r->size <= end - address, CUDA_ERROR_INVALID_VALUE);
    if ((result = set_access(r, access, count)) != CUDA_SUCCESS) break;
  }
  return result;
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
  ENTER_CONTEXT();
  REQUIRE(find(address) && find(address)->size == size, CUDA_ERROR_INVALID_VALUE);
  return drop(MAPPED, address);
}

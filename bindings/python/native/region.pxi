# Another library's memory on a device that cannot simply address it, such as an isolated one.

cdef enum:
    # A copy keeps an address's alignment up to this, since a kernel may have been compiled for that alignment.
    KEPT_ALIGNMENT = 256


@cython.final
@cython.internal
cdef class Region:
    """Guests whose bytes overlap. They travel to another device as one, so that they still overlap there."""

    cdef list guests
    cdef uintptr_t start, end
    cdef bint written
    # The bytes on the kernel's device, and whether they are a copy.
    cdef Tensor memory
    cdef bint copied
    # If the copy has other tensors' bytes too, these are the region at its home, and what it held when it was copied.
    cdef Tensor whole, before

    cdef int bring(self, Stream on, bint private) except -1:
        cdef DeviceState state = on.state()
        self.memory = new_tensor(state)
        if not private:
            lib.shared_view(state.handle, self.start, self.end - self.start, &self.memory._handle)
        if self.memory._handle == 0:
            self.import_bytes(on, private)
        for guest in self.guests:
            (<Guest>guest).give(self.memory, (<Guest>guest).address - self.start)
        return 0

    cdef int import_bytes(self, Stream on, bint private) except -1:
        cdef bint must_copy = private or (self.written and "stable-addresses" not in on.state().capabilities)
        cdef int64_t size = self.end - self.start
        cdef DLTensor flat = DLTensor(<void *>self.start, on.state().place, 1, DLDataType(1, 8, 1), &size, NULL, 0)
        cdef Guest first = self.guests[0]
        cdef list originals = [(<Guest>guest).original for guest in self.guests]
        whole = adopt(first.home_stream(), new_loan(&flat, 0, NULL, originals), False)
        if not private and any([(<Guest>guest).may_write_others() for guest in self.guests]):
            self.whole = whole
            whole = self.before = whole.copy_on(first.home_stream())
        self.memory = import_to(on, whole, True if must_copy else None)
        self.copied = self.memory.copied
        cdef int64_t lead = self.start % KEPT_ALIGNMENT
        if self.copied and lead != 0 and any([(<Guest>guest).address != self.start for guest in self.guests]):
            shifted = allocate(on, lead + size, dtype_of("uint8")).view(size, "uint8", offset=lead)
            shifted.copy_from(self.memory, on)
            self.memory = shifted
        return 0

    cdef int copy_back(self) except -1:
        cdef Guest guest = self.guests[0]
        if self.before is not None:
            return write_changes(self.whole, self.before, self.memory.copy_on(guest.home_stream()), guest.home_stream())
        for guest in self.guests:
            if self.copied and guest.written:
                guest.copy_back(self.memory, guest.address - self.start)
        return 0

    cdef int leave_early(self, Stream on, bint failed) except -1:
        """Makes shared bytes safe for their library, when the wait for the kernel has failed or has been interrupted."""
        cdef Guest guest
        cdef Owned view = Owned()
        if failed:  # The call waits until a lost plugin can write no more.
            return lib.shared_view(on.state().handle, self.start, self.end - self.start, &view._handle)
        for guest in self.guests:  # The kernel is still running, so the library must neither use nor free the memory yet.
            guest.home_stream().wait(on)
            guest.original.mark_used(guest.home_stream())
        return 0

    cdef tuple span(self):
        return self.start, self.end, (<Guest>self.guests[0]).index, self.written


cdef str CHANGES = """extern "C" __global__ void changes(char *target, const char *before, const char *after, long long size) {
  for (long long i = blockIdx.x * blockDim.x + threadIdx.x; i < size; i += gridDim.x * blockDim.x)
    if (after[i] != before[i]) target[i] = after[i];
}"""


cdef int write_changes(Tensor target, Tensor before, Tensor after, Stream on) except -1:
    """Queues writing only the bytes that a kernel has changed, since other threads and streams may have written the rest."""
    cdef DeviceState state = on.state()
    if state.changes is None:
        module = Module(CHANGES, "cuda", state.public())
        state.changes = module.kernel("changes", InOut("uint8"), In("uint8"), In("uint8"), Value("int64"))
    size = target.layout().size
    state.changes.launch(target, before, after, size, grid=min(size // 256 + 1, 4096), block=256, stream=on)
    return 0


cdef list regions_of(list guests):
    """Groups the guests that lie in this process."""
    cdef Guest guest
    cdef Region region = None
    cdef list regions = []
    for _, _, guest in sorted([(guest.address + guest.extent.low, i, guest) for i, guest in enumerate(guests)]):
        if region is None or guest.address + guest.extent.low >= region.end:
            region = Region()
            region.guests, region.start = [], guest.address + guest.extent.low
            regions.append(region)
        region.guests.append(guest)
        region.end, region.written = max(region.end, guest.address + guest.extent.high), region.written or guest.written
    return regions

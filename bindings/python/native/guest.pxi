# One argument of a launch that the kernel cannot be given as it is: another library's tensor, or a strided one.

cdef enum:
    NAME_BITS = 10

# How a kernel takes a tensor. The first three are the layouts of a Param. BYTES is STRIDED for elements of any type.
cdef enum Taking:
    CONTIGUOUS
    PACKED
    STRIDED
    BYTES


@cython.final
@cython.internal
cdef class Name(Tensor):
    """A tensor over a range of addresses, which keeps nothing alive.

    A kernel that runs in a library's own stream is like one of the library's operators, so the library's allocator keeps
    the memory for it. Backplane then needs only a name for the range. Ranges recur, so each device caches the names.
    """

    cdef int64_t length
    cdef DLDataType element


cdef bint may_overlap_itself(Layout layout) except -1:
    """Reports false only if each dimension steps over all those with smaller strides, so that no two elements coincide."""
    covered = 0
    for step, size in sorted([(abs(step), size) for size, step in zip(layout.shape, layout.strides) if size > 1]):
        if step <= covered:
            return True
        covered += step * (size - 1)
    return False


@cython.final
cdef class Guest:
    """A tensor for the time of one launch."""

    # index counts the launch's arguments.
    cdef Py_ssize_t index
    cdef bint written
    cdef Taking taking
    cdef object source
    cdef Library library
    cdef bint is_torch
    # home is a device that can address the source, and stream is the library's own stream there, if the library tells.
    cdef DeviceState home
    cdef Stream stream
    # The address is that of the first element, as the source's library has it. It is zero for a tensor of Backplane's own.
    cdef uintptr_t address
    # It is set if the source is on a Backplane device already, so that the address need not be one of this process.
    cdef bint is_own
    cdef Extent extent
    # It has no bits unless a Name can stand for the source.
    cdef DLDataType element
    # original is the source as a tensor of its home, and tensor is what the kernel gets, in the stream on.
    cdef Stream on
    cdef Tensor original
    cdef readonly Tensor tensor
    # It is set if the kernel gets a row-major copy of this guest alone, and not the source's bytes or a copy of those.
    cdef bint is_repacked
    # It is set if the source is no argument, but the storage in which one lies.
    cdef bint is_surroundings

    cdef object refusal(self, str why):
        return BadValueError(f"argument {self.index}{why}")

    cdef int locate(self, DeviceState state) except -1:
        """Finds where the source lies, which must be on the kernel's device, and which stream its library is using."""
        self.library = library_of(self.source)
        self.is_torch = self.library.is_torch
        adapted = (self.source, None) if isinstance(self.source, Tensor) else adapt(self.source)
        if adapted is not None:
            self.original, self.stream = adapted
            self.home, self.is_own = self.original.state(), True
            self.address = self.source.data_ptr() if self.is_torch else 0
            if self.home is not state:
                where = f"{self.home.public()} in {self.home.info()['mode']} mode"
                raise self.refusal(f" lies on {where}, which is not the kernel's {state.public()}")
            return 0
        cdef Place place
        cdef bint may_be_complex = True
        if not self.look_through_table(&place, &may_be_complex):
            producer = as_producer(self.source)
            if not hasattr(producer, "__dlpack_device__"):
                raise self.refusal(f": {self.source!r} is not a tensor")
            place = read_place(producer.__dlpack_device__())
        flaw = pytorch.hidden_sign(self.source, may_be_complex) if self.is_torch else None
        if flaw is not None:
            raise self.refusal(" " + flaw)
        if not state.addresses(place):
            where = "in host memory" if is_host(place) else f"on the DLPack device {(place.type, place.id)}"
            raise self.refusal(f" lies {where}, and the kernel is on {state.public()}; from_dlpack can copy it there")
        self.home = state if state.shares else linked_device(place)
        self.stream = library_stream(self.library, self.source, self.home)
        return 0

    cdef bint look_through_table(self, Place *place, bint *is_complex) except -1:
        """Describes the source with no call into its library's Python, and reports whether the library allows that."""
        cdef DLTensor view
        cdef DLManaged *managed = NULL
        cdef DLTable *table = self.library.table
        # A bare view is quicker than a struct, but does not say whether it may be written. PyTorch's always may.
        if table != NULL and table.view_object != NULL and (self.is_torch or not self.written):
            try:
                table.view_object(<void *>self.source, &view)
            except Exception:
                return False
            if self.is_torch:
                pytorch.refuse_if_bare(self.source, address_in(&view))
        else:
            managed = take_through_table(self.library, self.source)
            if managed == NULL:
                return False
            view = managed.tensor
        cdef int bits = view.dtype.bits * view.dtype.lanes
        place[0], is_complex[0] = view.device, view.dtype.code == DL_COMPLEX
        self.address, self.extent = address_in(&view), extent_of(view.ndim, view.shape, view.strides, bits)
        # Some libraries garble a negative stride into a huge one, which only an import repairs.
        cdef bint runs_forward = self.extent.low == 0 and self.extent.high < (1LL << 48)
        cdef bint fits = self.extent.contiguous or (self.taking >= STRIDED and runs_forward)
        cdef bint forbidden = managed != NULL and self.written and managed.flags & DL_READ_ONLY
        if fits and not forbidden and self.extent.high > 0 and bits > 0 and bits % 8 == 0 and is_aligned(&view):
            self.element = DLDataType(1, 8, 1) if self.taking == BYTES else view.dtype
        if managed != NULL:
            release(Exported(managed, False))
        return True

    cdef int take_name(self) except -1:
        """Gives the kernel a Name for the source."""
        cdef int64_t length = self.extent.high // (self.element.bits * self.element.lanes // 8)
        cdef Py_ssize_t slot = ((self.address + <uint64_t>length) * 0x9E3779B97F4A7C15ULL) >> (64 - NAME_BITS)
        if self.home.names is None:
            self.home.names = [None] * (1 << NAME_BITS)
        cdef Name name = self.home.names[slot]
        cdef DLTensor flat
        if name is None or name.origin != self.address or name.length != length or memcmp(&name.element, &self.element, 4) != 0:
            name = Name.__new__(Name)
            name.origin, name.length, name.element = self.address, length, self.element
            flat = DLTensor(<void *>self.address, self.home.place, 1, self.element, &length, NULL, 0)
            lib.tensor_adopt(0, 0, self.stream._handle, new_loan(&flat, 0, NULL, None).managed, False, lib.BACKPLANE_COPY_NEVER,
                             &name._handle)
            self.home.names[slot] = name
        self.tensor = name
        return 0

    cdef int borrow(self, Stream on, bint ordered) except -1:
        """Imports the source on its home, which keeps it until the work on it has finished. It then checks its layout."""
        cdef DLManaged *managed = NULL
        if self.original is None:
            if self.stream is not None or self.home.place.type == DL_CPU:  # Or else only __dlpack__ can order its work.
                managed = take_through_table(self.library, self.source)
            if managed != NULL:
                self.original = adopt_loan(on, managed, None)
            else:
                self.original = import_to(on, self.source.detach() if self.is_torch else as_producer(self.source), None, ordered)
            self.address = self.original.origin
        cdef Layout layout = self.original.layout()
        self.extent = layout.extent
        if self.written and layout.copied:
            raise self.refusal(" is written, and cannot be used in place: it is not aligned, or its library gave a copy")
        if self.written and self.original.readonly:
            raise self.refusal(" is written, and is read-only")
        if self.taking >= STRIDED:
            if layout.copied:
                raise self.refusal(" is strided, and cannot be used in place: it is not aligned, or its library gave a copy")
            return 0
        if self.written and not self.extent.contiguous and may_overlap_itself(layout):
            raise self.refusal(" is written, and its elements may share memory")
        if not self.extent.contiguous and self.taking != PACKED:
            raise self.refusal(f" is not contiguous: it has the shape {layout.shape} and the strides {layout.strides}. "
                               'Declare the parameter with layout="strided" if the kernel knows the strides, or else with '
                               'layout="packed"')
        self.is_repacked = layout.copied or not self.extent.contiguous
        return 0

    cdef int give(self, Memory memory, int64_t offset) except -1:
        """Gives the kernel the elements in memory, where the first lies at that offset."""
        cdef Layout layout = self.original.layout()
        if self.taking == BYTES:
            self.tensor = memory.view(self.extent.high, "uint8", offset=offset)
        elif not self.extent.contiguous:
            self.tensor = memory.view(self.extent.high * 8 // layout.dtype.bits, layout.dtype.name, offset=offset)
        elif memory is self.original:
            self.tensor = self.original
        else:
            self.tensor = memory.view(layout.shape, layout.dtype.name, offset=offset)
        if self.extent.low < 0:  # The kernel also reaches the bytes before its pointer.
            memory.mark_used(self.on)
        return 0

    cdef int copy_back(self, Memory memory, int64_t offset) except -1:
        """Queues a copy of the elements. The bytes between them may be another tensor's."""
        cdef Layout layout = self.original.layout()
        shape = [min(n, 1) if step == 0 else n for n, step in zip(layout.shape, layout.strides)]
        result = memory.view(shape, layout.dtype.name, strides=layout.strides, offset=offset)
        self.original.view(shape, layout.dtype.name, strides=layout.strides).copy_from(result, self.home_stream())
        return 0

    cdef tuple span(self):
        """The range of its addresses, its index, and whether it is written."""
        return self.address + self.extent.low, self.address + self.extent.high, self.index, self.written

    cdef Stream home_stream(self):
        return working_stream(self.home) if self.stream is None else self.stream

    cdef bint may_write_others(self):
        """Whether the kernel may write anywhere in a range that also has bytes of tensors which it was not given."""
        return self.written and self.taking == BYTES and (self.is_surroundings or not self.extent.contiguous)

    def reach(self, int64_t size):
        """Where the kernel sees size bytes from the first element on, if it gets only this address. It follows `Visit.begin`."""
        if self.original is None:
            return self.address
        if size > self.extent.high and self.tensor.state() is not self.home:
            raise self.refusal(f" describes {size} bytes, and its tensor has only {self.extent.high}")
        self.tensor.mark_used(self.on)
        return self.tensor.address

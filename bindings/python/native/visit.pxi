# The guests of one launch: which stream the kernel runs in, how that is ordered with theirs, and what has to be copied.


@cython.final
cdef class Visit:
    """Makes tensors of any library ready for one launch. Call `add` for each, `begin`, the launch, and then `end`."""

    cdef DeviceState state
    cdef readonly list guests
    # The launch's arguments that are Backplane's own and no guests, each with its index and whether it is written.
    cdef list residents
    # The kernel runs in the stream on, which has waited for the others. Those wait for it in turn if it leads.
    cdef Stream on
    cdef list others
    cdef bint leads
    # The regions have the guests that are away, which means that the kernel's device is not their home. The guests that
    # are repacked are kept by what they view instead, so that a tensor which is passed twice is one copy.
    cdef list regions
    cdef dict repacked
    cdef bint private

    def __init__(self, device):
        self.state, self.guests = select(device), []

    cdef Guest admit(self, Py_ssize_t index, source, bint written, Taking taking):
        cdef Guest guest = Guest.__new__(Guest)
        guest.index, guest.source, guest.written, guest.taking = index, source, written, taking
        guest.locate(self.state)
        self.guests.append(guest)
        return guest

    def add(self, Py_ssize_t index, source, bint written):
        """Adds a tensor of any type and strides. After `begin`, the result's `tensor` has its bytes from the first element on.

        Such a kernel may take a view of PyTorch's only as a place to count from, so the view's whole storage comes along.
        """
        cdef Guest guest = self.admit(index, source, written, BYTES)
        if guest.is_torch and guest.home is not self.state:
            storage = pytorch.storage_around(source)
            if storage is not None:
                self.admit(index, storage, written, BYTES).is_surroundings = True
        return guest

    cpdef Stream begin(self, stream=None, bint private=False):
        """Returns the stream to launch in. If private is set, guests that are away are copied, and are not copied back."""
        cdef Guest guest
        if stream is None and self.fits_names():
            for guest in self.guests:
                guest.take_name()
            return guest.stream
        self.private = private
        self.choose_streams(stream)
        cdef bint captured = self.on.is_capturing
        for other in self.others:
            self.on.wait(other)
        for guest in self.guests:
            if guest.home is self.state:
                guest.borrow(self.on, not captured)  # A graph is replayed later, so nothing is waited for in a capture.
            elif captured or guest.home_stream().is_capturing:
                raise guest.refusal(f" has to be brought to {self.state.public()}, which cannot be captured")
            else:
                guest.borrow(guest.home_stream(), True)
        self.bring()
        self.refuse_split_memory()
        self.leads = stream is None and not captured
        return self.on

    cdef bint fits_names(self) except -1:
        """Whether the kernel can simply run as one of a single library's operators."""
        cdef Guest guest
        if self.residents is not None or not self.state.joins or not self.guests:
            return False
        cdef Stream theirs = (<Guest>self.guests[0]).stream
        for guest in self.guests:
            if guest.element.bits == 0 or guest.stream is not theirs:
                return False
        return theirs is not None and theirs.is_kept and guarded_stream(self.state) is None

    cdef int choose_streams(self, asked) except -1:
        cdef Guest guest
        cdef Stream ours = stream_on(asked, self.state)
        streams = [guest.stream for guest in self.guests if guest.stream is not None and guest.home is self.state]
        self.on, self.others = ours, []
        if not streams or ours.is_capturing:
            return 0
        has_own = self.residents is not None or any([guest.address == 0 and guest.is_own for guest in self.guests])
        if asked is not None:
            streams.insert(0, ours)
        elif has_own or guarded_stream(self.state) is not None:
            streams.append(ours)
        self.on, *others = {each.id: each for each in streams}.values()
        if not self.on.is_capturing:
            self.others = others
        return 0

    cdef int bring(self) except -1:
        """Finds each guest's tensor on the kernel's device."""
        cdef Guest guest
        # The kernel's device cannot follow the streams of a guest that is away, so the host waits for those.
        for stream in {guest.home_stream() for guest in self.guests if guest.home is not self.state}:
            stream.synchronize()
        cdef list away = []
        self.repacked = {}
        for guest in self.guests:
            guest.on = self.on
            if guest.is_repacked:
                guest.tensor = self.repack(guest)
            elif guest.home is self.state:
                guest.give(guest.original, 0)
            elif guest.extent.high == 0:
                guest.give(guest.original.copy_on(self.on), 0)
            else:
                away.append(guest)
        self.regions = regions_of(away)
        for region in self.regions:
            (<Region>region).bring(self.on, self.private)
        return 0

    cdef Tensor repack(self, Guest guest):
        cdef Layout layout = guest.original.layout()
        cdef Guest first = self.repacked.setdefault((guest.address, layout.shape, layout.strides, layout.dtype.name), guest)
        if guest.written:
            first.written, first.original = True, guest.original
        return guest.original.copy_on(self.on) if first is guest else first.tensor

    cdef int refuse_split_memory(self) except -1:
        """Refuses a launch that has both a copy of some bytes and the bytes themselves, if it writes either."""
        cdef Guest guest
        cdef Region region
        cdef list repacked = [guest.span() for guest in self.repacked.values()]
        cdef list copies = repacked + [region.span() for region in self.regions if region.copied]
        if copies:
            refuse_overlap(repacked, repacked + [guest.span() for guest in self.guests if not guest.is_repacked])
            own = [(guest.original, guest.index, guest.written) for guest in self.guests if guest.is_own]
            refuse_overlap(copies, exposed_spans(own + (self.residents or [])))
        return 0

    cpdef end(self):
        """Orders the libraries' later work after the kernel. It blocks where no stream can do that."""
        cdef Guest guest
        cdef Region region
        if self.on is None:
            return
        for guest in self.repacked.values():
            if guest.written and guest.home is self.state:
                guest.original.copy_from(guest.tensor, self.on)
        if self.leads:
            for other in self.others:
                other.wait(self.on)
        if any([not region.copied for region in self.regions]) or any([self.must_finish_for(guest) for guest in self.guests]):
            self.finish()
        if self.private:
            return
        for guest in self.repacked.values():
            if guest.written and guest.home is not self.state:
                guest.original.copy_from(guest.tensor, guest.home_stream())
        for region in self.regions:
            region.copy_back()
        for stream in {guest.home_stream() for guest in self.guests if guest.written and guest.home is not self.state}:
            stream.synchronize()

    cdef int finish(self) except -1:
        cdef Region region
        try:
            self.on.synchronize()
        except BaseException as error:
            for region in self.regions:
                if not region.copied:
                    with contextlib.suppress(Error):
                        region.leave_early(self.on, isinstance(error, Error))
            raise
        return 0

    cdef bint must_finish_for(self, Guest guest) except -1:
        """Whether the guest's library could touch it during the run, and has no stream in which to wait for the run."""
        if guest.home is not self.state:
            return guest.written
        return self.leads and guest.stream is None and not guest.is_own and (guest.written or self.state.place.type == DL_CPU)


cdef list exposed_spans(list own):
    """Finds where this process sees those of Backplane's own arguments that another library may have a tensor over."""
    cdef Memory memory
    cdef Tensor tensor
    cdef list ranges = []
    for memory, index, written in own:
        if memory.known_sharing is not None and memory.known_sharing.exposed:
            tensor = memory if isinstance(memory, Tensor) else memory.view(memory.size, "uint8")
            capsule = tensor.__dlpack__(max_version=VERSION)
            first = <object>address_in(tensor_in(peek(capsule)))
            ranges.append((first + tensor.layout().extent.low, first + tensor.layout().extent.high, index, written))
    return ranges


cdef int refuse_overlap(list copies, list originals) except -1:
    for start, end, index, written in copies:
        for other_start, other_end, other, other_written in originals:
            if index != other and start < other_end and other_start < end and (written or other_written):
                raise BadValueError(f"argument {index} has to be copied, and may share memory with argument {other}. The "
                                    "kernel writes one of the two, so the copy would not act as the original")
    return 0

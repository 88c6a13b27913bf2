# Devices, and which of them and of their streams is current in each thread.


@cython.final
@cython.internal
cdef class DeviceState:
    """What all the Device objects of one device share. It lasts as long as the process."""

    cdef backplane_handle handle
    cdef object settings
    cdef Place place
    cdef frozenset capabilities
    cdef Stream default_stream
    # Whether the device takes any aligned tensor of its place without a copy, and can write it.
    cdef bint shares
    # Whether it can also run a kernel in another library's stream.
    cdef bint joins
    # Whether its code declares each parameter's shape, as XLA's does. No such kernel can be told a tensor's strides.
    cdef bint declares_shapes
    # The libraries' streams that are never destroyed, and so stay wrapped, by their native handles.
    cdef dict kept_streams
    # The Name objects of the device, or None before the first.
    cdef list names
    # The kernel of write_changes, or None before its first use.
    cdef object changes

    cdef bint is_alive(self) noexcept:
        return not forked and lib.library.device_check(self.handle) == 0

    cdef bint addresses(self, Place place) noexcept:
        place = memory_of(place)
        return place.type == self.place.type and place.id == self.place.id

    cdef dict info(self):
        cdef char *text
        lib.device_info(self.handle, &text)
        return take_json(text)

    cdef Device public(self):
        cdef Device device = Device.__new__(Device)
        device.state = self
        return device


cdef dict states = {}


cdef DeviceState state_of(backplane_handle handle, settings=None):
    """settings are those of the device's runtime. They are needed only when the program first gets the device."""
    cdef DeviceState state = states.get(handle)
    if state is not None:
        return state
    state = DeviceState()
    state.handle, state.kept_streams = handle, {}
    info = state.info()
    state.settings = settings or Settings(info["mode"] == "process")
    state.place, state.capabilities = read_place(info["dlpack"]), frozenset(info["capabilities"] or ())
    state.default_stream = new_stream(state)
    lib.stream_default(handle, &state.default_stream._handle)
    in_place = info["mode"] != "process" and info["import_alignment"] <= 1
    state.shares = in_place and {"dlpack", "stable-addresses"} <= state.capabilities
    state.joins = state.shares and "native" in state.capabilities and state.place.type in (DL_CUDA, DL_ROCM)
    state.declares_shapes = any([name.startswith("backplane.signature ") for name in info["extensions"] or ()])
    return states.setdefault(handle, state)


@cython.final
@cython.internal
cdef class Guard:
    """One `with` statement, which has made a device current."""

    cdef Guard outer
    cdef DeviceState state
    # The streams that this guard and the outer ones have made current, by their devices' states.
    cdef dict streams


class _Thread(threading.local):
    guard = None


cdef object thread = _Thread()


cdef int push_guard(DeviceState state, Stream stream) except -1:
    cdef Guard guard = Guard()
    guard.outer, guard.state = thread.guard, state
    guard.streams = {} if guard.outer is None else guard.outer.streams
    if stream is not None:
        guard.streams = guard.streams | {state: stream}
    thread.guard = guard
    return 0


cdef int pop_guard() except -1:
    thread.guard = (<Guard?>thread.guard).outer
    return 0


cdef Stream guarded_stream(DeviceState state):
    """The stream that a `with` has made current on the device, or None."""
    cdef Guard guard = thread.guard
    return None if guard is None else guard.streams.get(state)


cdef Stream working_stream(DeviceState state):
    """The current stream itself. It must not be handed to the program, which could close it."""
    cdef Stream guarded = guarded_stream(state)
    return state.default_stream if guarded is None else guarded


cdef dict selected = {}


cdef DeviceState select(device):
    """The device that an argument names. That is a Device, a selector, or None for the current one."""
    if isinstance(device, Device):
        return (<Device>device).state
    cdef Guard guard = thread.guard
    if device is None and guard is not None:
        return guard.state
    selector = "" if device is None else expect(device, str, "a device")
    cdef const char *default = NULL if selector else getenv("BACKPLANE_DEVICE")  # os.environ takes as long as an allocation.
    key = selector or (<bytes>default if default != NULL else b"")
    cdef DeviceState found = selected.get(key)
    if found is None or not found.is_alive():
        found = selected[key] = Device(selector).state
    return found


cdef DeviceState linked_device(Place place):
    """The device in this process that can address a place."""
    if is_host(place):
        return select("cpu")
    cdef backplane_handle handle
    key = (place.type, place.id)
    cdef DeviceState found = selected.get(key)
    if found is None or not found.is_alive():
        lib.runtime_device_of(runtime()._handle, place.type, place.id, &handle)
        found = selected[key] = state_of(handle)
    return found


def current_device():
    """The device of this thread's innermost `with`, or else the default one."""
    return select(None).public()


cdef class Device:
    """A device, chosen by a selector such as "cuda:0" or "gpu,cpu". `with` makes it current. Making one may block.

    An isolated one runs in a plugin process, so that a fault does not end this one. With `progress` it is also lost when
    one queued operation has run for that many seconds. `options` has a dictionary of options for each backend. Devices
    that differ in any of the three are separate, as if they belonged to two programs.
    """

    cdef DeviceState state
    cdef object __weakref__

    def __init__(self, selector="", *, isolated=False, progress=None, options=None):
        if progress is not None and not isolated:
            raise BadValueError("only an isolated device can have a deadline for progress")
        cdef backplane_handle handle
        text, settings = text_of(selector, "a device"), Settings(bool(isolated), progress, flatten_options(options))
        lib.runtime_device(runtime(isolated, progress, settings.options)._handle, text, &handle)
        self.state = state_of(handle, settings)

    @property
    def _handle(self):
        return self.state.handle

    def __enter__(self):
        push_guard(self.state, None)
        return self

    def __exit__(self, *exception):
        pop_guard()

    def __eq__(self, other):
        return isinstance(other, Device) and self.state is (<Device>other).state

    def __hash__(self):
        return self.state.handle

    def __reduce__(self):
        isolated, progress, triples = self.state.settings
        options = {}
        for backend, name, value in triples:
            options.setdefault(backend, {})[name] = value
        return functools.partial(Device, isolated=isolated, progress=progress, options=options), (str(self),)

    def __str__(self):
        return self.state.info()["name"]

    def __repr__(self):
        return f"Device({str(self)!r})"

    def info(self):
        """What backplane.h lists for a device: its name, model, mode, capabilities and allocated bytes among them."""
        return self.state.info()

    @property
    def properties(self):
        """Facts by their names, such as "compute-units"."""
        return self.state.info()["properties"] or {}

    def synchronize(self):
        """Blocks until the work on all its streams has finished."""
        lib.synchronize(self.state.handle)

    def empty_cache(self):
        """Gives cached memory back to the backend. It blocks for the work that uses that memory."""
        lib.device_empty_cache(self.state.handle)

    @property
    def lost(self):
        """Whether it is known to be lost, or its backend closed. It calls no driver."""
        return not self.state.is_alive()

    def reset(self):
        """Kills the plugin of an isolated device, whatever that is doing. It does not block."""
        lib.device_reset(self.state.handle)

    def health(self):
        """Its backend's losses by cause, restarts and spares, and the seconds that the last recovery took."""
        cdef char *text
        lib.device_health(self.state.handle, &text)
        return take_json(text)

    @property
    def is_spare(self):
        """Whether it stands by for another. It cannot write durable memory until it takes over."""
        return self.health()["is_spare"]


cdef class OnDevice(Owned):
    # It is None until somebody asks, unless the device was at hand when the object was made.
    cdef DeviceState known_state

    cdef DeviceState state(self):
        cdef backplane_handle device
        if self.known_state is None:
            lib.device_of(self._handle, &device)
            self.known_state = state_of(device)
        return self.known_state

    @property
    def device(self):
        return self.state().public()

# What DLPack cannot carry of PyTorch's tensors: their lazy signs, and autograd's knowledge of their writes.
#
# None of this is Python code, whose frames torch.compile would try to trace.


@cython.final
@cython.internal
cdef class PyTorch:
    """The parts of PyTorch that a launch needs. It is made once a tensor of PyTorch's has been seen."""

    cdef object torch, increment_version, is_grad_enabled, forward_ad, overwritten

    def __init__(self, torch):
        self.torch, self.is_grad_enabled = torch, torch.is_grad_enabled
        self.increment_version, self.forward_ad = torch._C._increment_version, torch.autograd.forward_ad

        class OverwrittenByKernel(torch.autograd.Function):
            """Stands for a launch in autograd's graph, as an in-place operator with no derivative does."""

            @staticmethod
            def forward(context, written, *inputs):
                context.mark_dirty(written)
                return written

            @staticmethod
            def backward(context, gradient):
                raise RuntimeError("a Backplane kernel has written this tensor, and has no derivative. Launch the kernel in "
                                   "a torch.autograd.Function that gives one, or under torch.no_grad()")

        self.overwritten = OverwrittenByKernel

    cdef str hidden_sign(self, x, bint is_complex):
        """Says why the memory of x does not hold its values, or returns None if it does."""
        if x.is_neg():
            return "is a lazily negated view; call resolve_neg() on it"
        if is_complex and x.is_conj():
            return "is a lazily conjugated view; call resolve_conj() on it"
        return None

    cdef int refuse_if_bare(self, x, uintptr_t address) except -1:
        """Refuses a view whose storage has no memory, as after FSDP has freed it. Its address is then only its offset."""
        if 0 < address < (1LL << 40) and address == x.storage_offset() * x.element_size() and x.numel() > 0:
            raise DLPackError("a tensor of PyTorch's has elements, and its storage has no memory")
        return 0

    cdef object storage_around(self, x):
        """Returns the bytes of the storage of x as a tensor, or None if x has them all."""
        storage = x.untyped_storage()
        if storage.nbytes() == x.nbytes:
            return None
        return self.torch.empty(0, dtype=self.torch.uint8, device=x.device).set_(storage)

    cdef bint is_pooled(self, x, uintptr_t native) except -1:
        """Whether native, the current stream of x, is one of PyTorch's own, which it numbers and never destroys."""
        return self.torch.cuda.current_stream(x.device).stream_id != native

    cdef list tracked_among(self, list guests):
        """Returns the tensors whose gradients a launch affects. It refuses a launch that autograd could not learn of."""
        cdef Guest guest
        if self.forward_ad._current_level >= 0:
            for guest in guests:
                if guest.is_torch and self.forward_ad.unpack_dual(guest.source).tangent is not None:
                    raise BadValueError(f"argument {guest.index} has a tangent, and a kernel has no forward derivative")
        cdef list tracked = [guest.source for guest in guests if guest.is_torch and guest.source.requires_grad]
        if not tracked or not self.is_grad_enabled():
            return []
        for guest in guests:
            if guest.is_torch and guest.written and is_of_a_leaf(guest.source) and any([x is not guest.source for x in tracked]):
                raise BadValueError(f"argument {guest.index} is written, and is a leaf that requires a gradient, as another "
                                    "argument does. Launch under torch.no_grad()")
        return tracked

    cdef int note_write(self, x, list tracked) except -1:
        """Makes a backward pass raise if it would need the old value of x, or a derivative of the new one."""
        self.increment_version((x,))
        if tracked and not is_of_a_leaf(x) and (x.is_floating_point() or x.is_complex()):
            self.overwritten.apply(x, *[other for other in tracked if other is not x])
        return 0


cdef bint is_of_a_leaf(x) except -1:
    """Whether x is a leaf that requires a gradient, or a view of one. Its gradient is then for its new value."""
    return x.requires_grad and (x.is_leaf or (x._base is not None and x._base.is_leaf))


cdef PyTorch pytorch = None


cdef bint is_torch_type(type kind) except -1:
    global pytorch
    torch = sys.modules.get("torch")
    if torch is None or not issubclass(kind, getattr(torch, "Tensor", ())):
        return False
    if pytorch is None:
        pytorch = PyTorch(torch)
    return True

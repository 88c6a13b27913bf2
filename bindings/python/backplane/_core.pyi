from collections.abc import Callable
from typing import NoReturn, TypeVar

_H = TypeVar("_H", bound=Handle)

class Handle:
    """Closes its handle when it is collected."""

    _handle: int
    def __del__(self) -> None: ...

def bind(library: int, raise_error: Callable[[int], NoReturn], dlpack_error: type[Exception], main_thread: int, /) -> None:
    """Comes before any other function that calls the library."""

def name_callers(note: Callable[[], None], /) -> None:
    """From now on, note runs before each call."""

def begin() -> None:
    """Comes before a call that is made by other means."""

def check(code: int, /) -> None:
    """Comes after such a call. It raises its error, or what a signal's handler raised meanwhile."""

def alive(device: int, /) -> bool: ...
def default_selector() -> bytes:
    """BACKPLANE_DEVICE, sooner than os.environ gives it."""

def empty(kind: type[_H], stream: Handle, shape: object, dtype: str, /) -> _H | None:
    """None is for a shape that is not plain integers."""

def describe(tensor: Handle, /) -> tuple[tuple[int, ...], tuple[int, ...], str, int, bool, bool, tuple[int, int], int]: ...
def export(tensor: Handle, stream: object, legacy: bool, copy: int, device: object, /) -> object | None:
    """Returns a capsule. None is for a stream or a device that is not plain integers in range."""

def adopt(kind: type[_H], stream: Handle, capsule: object, copy: int, after: Handle | None, /) -> _H:
    """Consumes a capsule. The stream first waits for the one called after."""

def consume(capsule: object, /) -> tuple[int, int]:
    """Takes a capsule's struct, and says whether it is the legacy one."""

def peek(capsule: object, /) -> tuple[tuple[int, int], int, int] | None:
    """The DLPack device, the address and the size of an element, if the capsule has a struct of a known version."""

def take(table: object, x: object, /) -> tuple[object, int] | None:
    """A capsule of x and its framework's current stream, through the C exchange API. None leaves it to __dlpack__."""

def lend(owner: object, facts: tuple[int, ...], shape: object, strides: object, /) -> object:
    """A capsule that keeps owner. The facts are the address, the DLPack device, the type's code and bits, and read-only."""

def end_loans() -> None:
    """Comes before the interpreter ends."""

def exchange_table(
    allocate: Callable[..., object], export: Callable[..., object], adopt: Callable[..., object], stream: Callable[..., int], /
) -> object: ...
def launch(kernel: Handle, codes: bytes, stream: Handle, /, *geometry_and_arguments: object) -> bool:
    """Returns False, having queued nothing, if an argument or the geometry is unusual.

    Each parameter has a code: r or w for memory that is read or written, x for bytes, or else that of the module struct.
    The geometry is the grid, the block, the shared bytes, the cluster, cooperative and dependent.
    """

def shorten(name: str, text: str, function: Callable[..., object], facts: tuple[object, ...], owner: type | str, /) -> object:
    """Returns the builtin that stands for function, as a method of a type or in a module. The facts are, by name:

    launch       the thread's state, Stream, and the defaults of the geometry and the stream
    empty        the thread's state, Tensor, Device, the names of the types that have been seen, and the default type
    from_dlpack  the thread's state, Tensor, the exchange tables, and the devices that have shared through one
    """

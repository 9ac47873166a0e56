"""One description of an array, whichever library it comes from."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from p2ptree import _native
from p2ptree.errors import InputError
from p2ptree.runtime.tables import TYPE_NAMES

Library = Literal["numpy", "cupy", "torch"]

# The native builder reads these two. They grow as classes and types are first seen, since importing
# their libraries beforehand would take seconds.
ARRAY_CLASSES: dict[type, tuple[Library, Callable[[int], int] | None]] = {np.ndarray: ("numpy", None)}
TYPE_CODES: dict[Any, int] = {np.dtype(n): code for code, n in enumerate(TYPE_NAMES) if n != "bfloat16"}

_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_BOOL = 6
_DLPACK_HOSTS, _DLPACK_GPUS = (1, 3), (2, 13)  # pageable and pinned; device and managed


class View:
    """An array's memory. `gpu` is a CUDA ordinal, or None for host memory. Errors call it `name`.

    A type that cannot be reduced is `foreign`, and travels as bytes.
    """

    def __init__(
        self, array: Any, library: Library, address: int, type_name: str, gpu: int | None, contiguous: bool
    ) -> None:
        self.array, self.library, self.address, self.type_name = array, library, address, type_name
        self.gpu, self.contiguous, self.name = gpu, contiguous, ""
        self.foreign = type_name not in TYPE_NAMES
        self.type = TYPE_NAMES.index("uint8" if self.foreign else type_name)
        self.item_bytes: int = array.itemsize
        self.nbytes: int = array.nbytes
        self.writable: bool = library != "numpy" or array.flags.writeable

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.array.shape)

    @property
    def strides(self) -> tuple[int, ...]:
        """In bytes."""
        if self.library == "torch":
            return tuple(stride * self.item_bytes for stride in self.array.stride())
        return tuple(self.array.strides)

    @property
    def current_stream(self) -> int:
        """Of the array's own library, or 0 in host memory."""
        ask = _stream_reader(self.library)
        return 0 if self.gpu is None or ask is None else ask(self.gpu)

    def window(self) -> NDArray[Any]:
        """The elements as raw bits, in NumPy. For GPU memory it serves only to compare addresses."""
        return window(self.address, bits_of(self.item_bytes), self.shape, self.strides, self.array)


def bits_of(item_bytes: int) -> np.dtype[Any]:
    """A type of that size which is copied bit for bit."""
    return np.dtype({1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}.get(item_bytes, f"V{item_bytes}"))


@cache
def dtype_of(code: int) -> np.dtype[Any]:
    if TYPE_NAMES[code] != "bfloat16":
        return np.dtype(TYPE_NAMES[code])
    from ml_dtypes import bfloat16

    dtype: np.dtype[Any] = np.dtype(bfloat16)
    TYPE_CODES[dtype] = code
    return dtype


@cache
def _stream_reader(library: Library) -> Callable[[int], int] | None:
    """From a GPU to the handle of its current stream. A library that has no GPUs has none."""
    if library == "cupy":
        current_stream = sys.modules["cupy"].cuda.get_current_stream
        return lambda gpu: current_stream(gpu).ptr
    # torch.cuda.current_stream costs as much as a launch. Compiled torch code calls this one too.
    return getattr(sys.modules["torch"]._C, "_cuda_getCurrentRawStream", None) if library == "torch" else None


def window(
    address: int, dtype: np.dtype[Any], shape: Sequence[int], strides: Sequence[int] | None, owner: object
) -> NDArray[Any]:
    """A NumPy array over memory that stays valid while `owner` lives."""
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": bits_of(dtype.itemsize).str,
        "shape": tuple(shape),
        "strides": None if strides is None else tuple(strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


class _Unusable(Exception):
    """Completes a sentence that starts with the array's name."""


def view_of(array: Any, name: str, any_type: bool = False) -> View:
    """Describes the array, or raises InputError."""
    try:
        view = _READERS[_library_of(array)](array)
    except _Unusable as problem:
        raise InputError(f"{name} {problem}") from None
    if view.foreign and not any_type:
        raise InputError(f"{name} has type {view.type_name}; cast it to one of {', '.join(TYPE_NAMES)}")
    view.name = name
    return view


def type_code(dtype: Any, name: str) -> int:
    """The code of a NumPy or torch type, or of a type's name."""
    type_name = str(dtype).removeprefix("torch.")
    try:
        return TYPE_NAMES.index(type_name if type_name in TYPE_NAMES else _name_of(np.dtype(dtype)))
    except (TypeError, ValueError, _Unusable):
        raise InputError(f"{name} is {dtype!r}; choose one of {', '.join(TYPE_NAMES)}") from None


def _name_of(dtype: np.dtype[Any]) -> str:
    if (code := TYPE_CODES.get(dtype)) is not None:
        return TYPE_NAMES[code]
    if dtype.hasobject:
        raise _Unusable(f"has type {dtype}, whose values lie elsewhere; pass an array of numbers")
    if dtype.name == "bfloat16":
        dtype_of(TYPE_NAMES.index("bfloat16"))  # from now on the native builder knows it
    return str(dtype)


def _read_numpy(array: NDArray[Any]) -> View:
    if np.any(getattr(array, "mask", False)):
        raise _Unusable("has masked elements, whose hidden values would be summed; pass its filled()")
    return View(array, "numpy", array.ctypes.data, _name_of(array.dtype), None, array.flags.c_contiguous)


def _read_cupy(array: Any) -> View:
    # An empty array's pointer names no device.
    memory = array.data
    gpu = memory.device_id if memory.device_id >= 0 else array.device.id
    return View(array, "cupy", memory.ptr, _name_of(array.dtype), gpu, array.flags.c_contiguous)


def _read_torch(tensor: Any) -> View:
    if (type_name := str(tensor.dtype).removeprefix("torch.")) in TYPE_NAMES:
        TYPE_CODES[tensor.dtype] = TYPE_NAMES.index(type_name)
    on_gpu = tensor.is_cuda
    if not on_gpu and not tensor.is_cpu:
        raise _Unusable(f"is on the device {tensor.device}; move it to the CPU or a CUDA GPU")
    special = tensor.is_nested or tensor.is_quantized or tensor.is_neg() or tensor.is_conj()
    plain = tensor.layout is sys.modules["torch"].strided and not special
    address = tensor.data_ptr() if plain else 0
    if not address and (not plain or tensor.numel()):
        raise _Unusable("is not an ordinary dense tensor; pass its to_dense(), to_local() or clone()")
    gpu = tensor.get_device() if on_gpu else None
    return View(tensor, "torch", address, type_name, gpu, tensor.is_contiguous())


def _capsule(array: Any) -> object:
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:  # the protocol's way to say that the exporter predates versions
        return array.__dlpack__()


def _read_dlpack(array: Any) -> View:
    device_type, device = array.__dlpack_device__()
    if device_type in _DLPACK_GPUS:
        from p2ptree.runtime.gpu.current import import_dlpack

        return _read_cupy(import_dlpack(array, device))
    if device_type not in _DLPACK_HOSTS:
        raise _Unusable(f"is on DLPack device type {device_type}; move it to the CPU or a CUDA GPU")
    try:
        address, kind, bits, shape, strides, writable, owner = _native.describe_dlpack(_capsule(array))
    except (BufferError, RuntimeError):
        raise _Unusable("refuses to be exported by DLPack; pass a NumPy, CuPy or torch array") from None
    if bits % 8:
        raise _Unusable(f"has elements of {bits} bits; view it as uint8")
    type_name = "bool" if kind == _DLPACK_BOOL else f"{_DLPACK_KINDS.get(kind, f'kind{kind}_')}{bits}"
    dtype = dtype_of(TYPE_NAMES.index(type_name)) if type_name in TYPE_NAMES else bits_of(bits // 8)
    imported = window(address, dtype, shape, [stride * dtype.itemsize for stride in strides], owner)
    imported.flags.writeable = writable
    return View(imported, "numpy", address, type_name, None, imported.flags.c_contiguous)


_READERS = {"numpy": _read_numpy, "cupy": _read_cupy, "torch": _read_torch, None: _read_dlpack}
_BASE_CLASSES: dict[Library, str] = {"numpy": "ndarray", "cupy": "ndarray", "torch": "Tensor"}


def _library_of(array: object) -> Library | None:
    """None stands for any library with DLPack."""
    if known := ARRAY_CLASSES.get(type(array)):
        return known[0]
    # An array's library is loaded already, so none is imported to ask.
    for library, class_name in _BASE_CLASSES.items():
        if isinstance(array, getattr(sys.modules.get(library), class_name, ())):
            if not hasattr(array, "mask"):
                ARRAY_CLASSES[type(array)] = (library, _stream_reader(library))
            return library
    if hasattr(array, "__dlpack__") and hasattr(array, "__dlpack_device__"):
        return None
    raise _Unusable(f"is a {type(array).__name__}; pass a NumPy, CuPy or torch array, or one with DLPack")

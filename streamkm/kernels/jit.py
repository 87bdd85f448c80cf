"""Numba JIT decorators, and the location of the compilation cache."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, cast

import numba
import numpy as np
import platformdirs
from numpy import ndarray

#: The subpackages that define kernels, or constants that kernels inline.
_KERNEL_PACKAGES = ("anomaly", "cluster", "kernels")


def _compute_cache_directory() -> str:
    # Numba invalidates a cached kernel only when the kernel's source file changes. Naming the directory by a hash
    # of these packages also invalidates it when an inlined function or constant in another file changes.
    package_directory = Path(__file__).parents[1]
    paths = [path for name in _KERNEL_PACKAGES for path in sorted((package_directory / name).rglob("*.py"))]
    sources = b"".join(path.read_bytes() for path in paths)
    root = numba.config.CACHE_DIR or platformdirs.user_cache_dir("streamkm")
    return str(Path(root, hashlib.sha256(sources).hexdigest()[:16]))


_CACHE_DIRECTORY = _compute_cache_directory()
#: Names of the kernels that every process must recompile, because no cache directory is writable.
UNCACHED_KERNELS: list[str] = []


#: Converts to a 64-bit integer in a kernel, where `int` would keep the width of a narrower integer.
to_int = cast(Callable[[Any], int], np.int64)


class _Decorator(Protocol):
    def __call__[Function: Callable[..., Any]](self, function: Function) -> Function: ...


def _build_decorator(*, is_cached: bool, **options: bool | str) -> _Decorator:
    """Return a decorator that applies `numba.njit` with `options`, and caches the code on disk if `is_cached`."""

    def decorate[Function: Callable[..., Any]](function: Function) -> Function:
        dispatcher = numba.njit(error_model="numpy", no_cfunc_wrapper=True, **options)(function)
        if is_cached:
            previous_directory = numba.config.CACHE_DIR
            numba.config.CACHE_DIR = _CACHE_DIRECTORY
            try:
                dispatcher.enable_caching()
            except RuntimeError:
                UNCACHED_KERNELS.append(function.__name__)
            finally:
                numba.config.CACHE_DIR = previous_directory
        return cast(Function, dispatcher)

    return decorate


#: For a kernel that Python calls. It releases the GIL and may allocate arrays.
jit_kernel = _build_decorator(is_cached=True, nogil=True, _nrt=True)
#: For a kernel that Python or another kernel calls. It cannot allocate, so its loops have no reference counting.
jit_no_alloc = _build_decorator(is_cached=True, nogil=True, _nrt=False)
#: For a kernel that Python calls once per record. It holds the GIL, since releasing it would cost more than the call.
jit_per_record = _build_decorator(is_cached=True, _nrt=False)
#: For a function that only kernels call.
jit_internal = _build_decorator(is_cached=False, no_cpython_wrapper=True, _nrt=False)
#: For a small function that only kernels call. LLVM inlines it into each caller.
jit_inline = _build_decorator(is_cached=False, no_cpython_wrapper=True, _nrt=False, forceinline=True)
#: For a function with one or two call sites and many callees. Numba inlines it before type inference, because
#: compiling it separately would compile all of its callees again, which takes seconds.
jit_inline_always = _build_decorator(is_cached=False, no_cpython_wrapper=True, _nrt=False, inline="always")

_entry_points: dict[Any, Callable[..., Any]] = {}


def bind_arrays(function: Any, arrays: tuple[ndarray, ...], *example_args: Any) -> Callable[..., Any]:
    """Return the per-record kernel `function` with `arrays` bound as its first arguments.

    The result calls the compiled entry point directly, because Numba's type dispatch would cost more than processing
    a small record. The remaining arguments must therefore have exactly the types of `example_args`.
    """
    key = function, *[(array.dtype, array.ndim, array.flags.num) for array in arrays]
    if key not in _entry_points:
        _entry_points[key] = function.compile(tuple(map(numba.typeof, (*arrays, *example_args))))
    return functools.partial(_entry_points[key], *arrays)


def get_entry_point(function: Any, *arguments: Any) -> Callable[..., Any]:
    """Return the compiled code of `function`, which must always be called with the types of `arguments`.

    Numba's type dispatch takes far longer than a record if the arguments are tuples of structured arrays.
    """
    if function not in _entry_points:
        _entry_points[function] = function.compile(tuple(map(numba.typeof, arguments)))
    return _entry_points[function]

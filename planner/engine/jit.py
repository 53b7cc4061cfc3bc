"""Compiles kernels with Numba, and keeps the machine code in a folder that can be written."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np

F = TypeVar("F", bound=Callable[..., Any])

# An unsigned index spares the test for a negative one, which keeps a loop from being vectorized.
unsigned = np.uint64


def kernel(function: F) -> F:
    """Compile a function that Python calls. It releases the interpreter lock, so threads run side by side."""
    compiled = _compile(function, nogil=True)
    if folder := cache_folder():
        config: Any = numba.config
        previous, config.CACHE_DIR = config.CACHE_DIR, str(folder)
        try:
            compiled.enable_caching()
        finally:
            config.CACHE_DIR = previous
    return cast(F, compiled)


def subroutine(function: F) -> F:
    """Compile a function that only kernels call."""
    return cast(F, _compile(function, no_cpython_wrapper=True))


def inline(function: F) -> F:
    """Compile a small subroutine into its callers, which saves passing the problem's many arrays."""
    return cast(F, _compile(function, no_cpython_wrapper=True, forceinline=True))


def _compile(function: Callable[..., Any], **options: bool) -> Any:
    # Kernels allocate nothing, so reference counting (_nrt), which would dominate small calls, is off.
    njit: Any = numba.njit
    compiled = njit(
        function, _nrt=False, no_cfunc_wrapper=True, fastmath=True, error_model="numpy", **options
    )
    resolve = compiled.get_call_template
    compiled.get_call_template = lambda args, keywords: resolve(tuple(map(_widened, args)), keywords)
    return compiled


def _widened(kind: Any) -> Any:
    """Numba would compile a function again for each constant and each width of integer that it is passed."""
    types: Any = numba.types
    return types.int64 if isinstance(kind, types.Integer) else types.unliteral(kind)


@cache
def cache_folder() -> Path | None:
    """A folder named after all kernel sources: Numba alone notices changes only in a kernel's own file."""
    package = Path(__file__).parent
    sources = [package / "jit.py", package / "problem.py", *sorted(package.glob("kernels/*.py"))]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    for parent in (os.environ.get("NUMBA_CACHE_DIR"), package / "__pycache__", Path(user_cache, "gpuplan")):
        if parent:
            folder = Path(parent, f"kernels-{digest.hexdigest()[:16]}")
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError:
                continue
            if os.access(folder, os.W_OK):
                return folder
    return None

"""Compiling the kernels once for a machine, and calling them."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.utils import UserError, file_io, logger, torch_compat

_DIGEST_BYTES = 32
_FOLDER = Path(__file__).parent
_FLAGS = "-std=c++17 -O2 -fno-trapping-math -fopenmp -shared -fPIC -mfma"
# These follow torch's own choice for the processor, so a cache can serve a cluster of mixed nodes.
_INSTRUCTIONS = {
    "AVX2": "-mavx2",
    "AVX512": "-mavx512f -mavx512bw -mavx512dq -mavx512vl -mprefer-vector-width=512",
}


def obstacle() -> str | None:
    """Return the reason why this machine cannot use the kernels, or None if none is known."""
    if torch.backends.cpu.get_cpu_capability() not in _INSTRUCTIONS:
        return "the processor has neither AVX2 nor AVX-512"
    if not (shutil.which(_compiler()) or _read_cache()):
        return f"the C++ compiler {_compiler()} is not installed"
    return "they could not be built" if load.cache_info().currsize and not load() else None


@cache
def load() -> ctypes.CDLL | None:
    """Return the compiled kernels. If they cannot be built, warn once and return None."""
    cached = _read_cache()
    if cached:
        with suppress(OSError):  # It may have been built for another system.
            return _open(cached)
    try:
        return _open(_build())
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning(
            "The CPU kernels could not be built, so this run uses torch's slower ones. To stop "
            "trying, set MODEL.CPU_KERNELS false. The cause: %s",
            (getattr(error, "stderr", "") or str(error)).strip()[-500:],
        )
        return None


def has_amx_kernel() -> bool:
    """Whether both the processor and the compiled kernels have Intel's matrix instructions."""
    return has_amx() and hasattr(load(), "amx_filter_gradient")


@cache
def has_amx() -> bool:
    """Whether torch can use Intel's matrix instructions on this processor."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and torch_compat.enable_amx()


def call(kernel: str, *arguments: Tensor | float | None) -> None:
    """Run a kernel on torch's threads. Tensors are passed by address, and None as null."""
    getattr(load(), kernel)(*map(_to_c, (torch.get_num_threads(), *arguments)))


def _to_c(value: Tensor | float | None) -> Any:
    if isinstance(value, Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value or 0)


def _read_cache() -> bytes | None:
    """Return the cached library if it is whole. Loading a damaged one could crash the process."""
    with suppress(OSError, RuntimeError):
        if _cached_path().is_file():
            stored = _cached_path().read_bytes()
            library = stored[:-_DIGEST_BYTES]
            return library if stored == _with_digest(library) else None
    return None


def _with_digest(library: bytes) -> bytes:
    return library + hashlib.sha256(_cached_path().name.encode() + library).digest()


def _open(library: bytes) -> ctypes.CDLL:
    """Load a private copy, so that nothing which happens to the cache can reach a running job."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        copy = Path(folder, "kernels.so")
        copy.write_bytes(library)
        with suppress(OSError):
            return ctypes.CDLL(str(copy))
    return ctypes.CDLL(str(_cached_path()))  # The temporary folder may forbid running code.


def _build() -> bytes:
    logger.info("Compiling the CPU kernels, for all later runs.")
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, "kernels.so")
        try:
            _compile(built, _flags())
        except subprocess.CalledProcessError:  # GCC knows AMX only from version 11 on.
            _compile(built, [flag for flag in _flags() if "amx" not in flag])
        library = built.read_bytes()
    # With a cache that cannot be written, each run compiles its own copy.
    with suppress(OSError, RuntimeError, UserError):
        file_io.write_bytes(_cached_path(), _with_digest(library))
    return library


def _compile(output: Path, flags: list[str]) -> None:
    command = [_compiler(), *flags, *map(str, sorted(_FOLDER.glob("*.cpp"))), f"-o{output}"]
    subprocess.run(command, check=True, capture_output=True, text=True)


def _compiler() -> str:
    return os.getenv("CXX") or "g++"


def _flags() -> list[str]:
    vectors = _INSTRUCTIONS[torch.backends.cpu.get_cpu_capability()]
    return f"{_FLAGS} {vectors} {'-mamx-tile -mamx-bf16' if has_amx() else ''}".split()


def _cached_path() -> Path:
    sources = sorted([*_FOLDER.glob("*.cpp"), *_FOLDER.glob("*.h")])
    recipe = "".join([*_flags(), *(path.read_text("utf-8") for path in sources)])
    return (
        file_io.cache_dir() / "kernels" / f"{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    )

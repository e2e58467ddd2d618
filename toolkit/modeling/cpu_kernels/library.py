"""Compiling the kernels once for a machine, and calling them."""

import contextlib
import ctypes
import functools
import hashlib
import logging
import os
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch

from toolkit.utils import RunError, torch_compat
from toolkit.utils.errors import CAVEAT
from toolkit.utils.file_io import atomic_write, cache_dir

logger = logging.getLogger(__name__)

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
    if not (os.path.exists(_cached_path()) or shutil.which(_compiler())):
        return f"the C++ compiler {_compiler()} is not installed"
    return None


@functools.cache
def load() -> ctypes.CDLL | None:
    """Return the compiled kernels. If they cannot be built, warn once and return None."""
    with contextlib.suppress(OSError):  # A missing or damaged file is built again.
        return ctypes.CDLL(str(_cached_path()))
    try:
        return _build()
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning(
            "The CPU kernels could not be built, so torch's are used, which round differently. "
            "Set MODEL.CPU_KERNELS false to make that certain when the run resumes. The cause: %s",
            (getattr(error, "stderr", "") or str(error)).strip()[-500:],
            extra=CAVEAT,
        )
        return None


@functools.cache
def has_amx() -> bool:
    """Whether this process may use Intel's matrix instructions for bfloat16."""
    with_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return with_avx512 and torch_compat.enable_amx()


def call(kernel: str, *arguments: torch.Tensor | float | None) -> None:
    """Run a kernel on torch's threads. Tensors are passed by address, and None as null."""
    getattr(load(), kernel)(*map(_to_c, (torch.get_num_threads(), *arguments)))


def _to_c(value: torch.Tensor | float | None) -> Any:
    if isinstance(value, torch.Tensor):
        return ctypes.c_void_p(value.data_ptr())
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.c_int64(value or 0)


def _build() -> ctypes.CDLL:
    logger.info("Compiling the CPU kernels into %s, for all later runs.", _cached_path().parent)
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, _cached_path().name)
        command = [_compiler(), *_flags(), *map(str, sorted(_FOLDER.glob("*.cpp"))), f"-o{built}"]
        subprocess.run(command, check=True, capture_output=True, text=True)
        try:
            with atomic_write(_cached_path()) as file:
                file.write(built.read_bytes())
        except RunError:  # With a cache that cannot be written, each run compiles its own copy.
            return ctypes.CDLL(str(built))
    return ctypes.CDLL(str(_cached_path()))


def _compiler() -> str:
    return os.environ.get("CXX") or "g++"


def _flags() -> list[str]:
    vectors = _INSTRUCTIONS[torch.backends.cpu.get_cpu_capability()]
    return f"{_FLAGS} {vectors} {'-mamx-tile -mamx-bf16' if has_amx() else ''}".split()


def _cached_path() -> Path:
    sources = sorted([*_FOLDER.glob("*.cpp"), *_FOLDER.glob("*.h")])
    recipe = "".join([*_flags(), *(path.read_text("utf-8") for path in sources)])
    return cache_dir() / "kernels" / f"{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"

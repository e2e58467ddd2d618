"""Settings of glibc's memory allocator, which hold for the whole process."""

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_DEFAULT_MMAP_MAX = 65536

_settings: dict[int, int] = {}


def tune(keep_freed: bool = True) -> None:
    """With `keep_freed`, keep freed memory instead of returning it to the kernel.

    Otherwise every step pays page faults to get the memory for its activations back, which can be
    40% of its time. FSDP needs the opposite setting: its gathered buffers would fragment the heap
    until it used more memory than DDP.
    """
    if keep_freed:
        _set({_M_MMAP_THRESHOLD: 32 << 20, _M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})
    else:
        _set({_M_MMAP_THRESHOLD: 1 << 20, _M_MMAP_MAX: _DEFAULT_MMAP_MAX})


@contextmanager
def returning_large_blocks() -> Iterator[None]:
    """Return blocks of over 32 MiB when they are freed, for work that does not come again."""
    earlier = dict(_settings)
    if earlier:
        _set({_M_MMAP_MAX: _DEFAULT_MMAP_MAX})
    try:
        yield
    finally:
        _set(earlier)


def _set(settings: dict[int, int]) -> None:
    libc = ctypes.CDLL(None)
    is_tuned_by_user = any(name.startswith("MALLOC_") for name in os.environ)
    if sys.platform == "linux" and hasattr(libc, "mallopt") and not is_tuned_by_user:
        _settings.update(settings)
        for parameter, value in settings.items():
            libc.mallopt(parameter, value)

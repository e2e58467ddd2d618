"""Writing sharded tensors into one ordinary file, gathering only one whole tensor at a time."""

import collections
import mmap
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toolkit.utils import comm
from toolkit.utils.errors import RunError
from toolkit.utils.tree import map_tensors, tensors_in

from .archive import write_archive
from .shards import is_sharded

_SPACING = 64  # bytes, which keeps every type aligned


def write_gathered(path: Path, state: dict[str, Any]) -> None:
    """Write a state that contains sharded tensors. Every rank must call this; rank 0 writes.

    `torch.save` takes all tensors at once, but writes them one by one. So it is given placeholder
    tensors that overlap in one buffer. Each time a placeholder has been written, the next tensor is
    gathered into the buffer.
    """
    sharded: dict[int, Any] = {id(each): each for each in tensors_in(state) if is_sharded(each)}
    waiting = collections.deque(sharded.values())
    try:
        if comm.is_main_process():
            _write(path, state, waiting)
    finally:
        # If the write failed, rank 0 must still join the gathers that the other ranks wait in.
        while waiting:
            waiting.popleft().full_tensor()
    comm.wait_for_all()  # Syncing a large file to disk may outlast the hang timeout.


def _write(path: Path, state: dict[str, Any], waiting: collections.deque[Any]) -> None:
    size = max((tensor.nbytes for tensor in waiting), default=1) + _SPACING * len(waiting)
    window = mmap.mmap(-1, size)
    # Each placeholder starts at its own address, by which `after_write` recognises it.
    stand_ins = {
        id(tensor): torch.frombuffer(
            window, dtype=tensor.dtype, count=tensor.numel(), offset=_SPACING * place
        ).view(tensor.shape)
        for place, tensor in enumerate(waiting)
    }
    unwritten = collections.deque(stand_ins.values())

    def gather_next() -> None:
        if waiting:
            unwritten[0].copy_(waiting.popleft().full_tensor())

    def after_write(data: bytes) -> None:
        written = np.frombuffer(data, np.uint8).ctypes.data, len(data)
        if unwritten and written == (unwritten[0].data_ptr(), unwritten[0].nbytes):
            unwritten.popleft()
            gather_next()

    def before_commit() -> None:
        if unwritten:
            raise RunError(
                f"Cannot write {path}: torch {torch.__version__} does not save tensors one by one "
                "and in order. Earlier files are intact."
            )

    gather_next()
    replaced = map_tensors(lambda tensor: stand_ins.get(id(tensor), tensor), state)
    write_archive(path, replaced, after_write, before_commit)

"""Writing sharded tensors into one ordinary file, gathering only one whole tensor at a time."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
import torch

from toolkit.utils import RunError, comm
from toolkit.utils.tree import map_tensors, tensors_in

from .archive import END, write_archive
from .shards import is_sharded
from .snapshot import snapshot

_SPACING = 64  # This many bytes keep every type aligned.


def write_gathered(path: Path, state: object) -> None:
    """Write live state that may have sharded tensors. Every rank must call this; rank 0 writes.

    `torch.save` takes all tensors at once, but writes them one by one. So it is given placeholder
    tensors that overlap in one buffer. Each time a placeholder has been written, the next tensor is
    gathered into the buffer.
    """
    state = snapshot(state, lambda tensor, name: tensor)
    waiting: list[Any] = list(dict.fromkeys(filter(is_sharded, tensors_in(state))))
    size = max((tensor.nbytes for tensor in waiting), default=1) + _SPACING * len(waiting)
    window = mmap.mmap(-1, size)
    # Each placeholder starts at its own address, by which `after_write` recognises it.
    placeholders = {
        tensor: torch.frombuffer(
            window, dtype=tensor.dtype, count=tensor.numel(), offset=_SPACING * place
        ).view(tensor.shape)
        for place, tensor in enumerate(waiting)
    }
    # The address and size of the placeholder that holds values. The first is filled once the
    # archive's header, which precedes all tensors, has been written.
    filled: tuple[int, int] | None = None

    def after_write(data: bytes) -> None:
        nonlocal filled
        written = np.frombuffer(data, np.uint8).ctypes.data, len(data)
        if filled == written:
            filled = None
        if waiting and not filled:
            tensor = waiting.pop(0)
            whole = placeholders[tensor].copy_(tensor.full_tensor())
            filled = whole.data_ptr(), whole.nbytes
        if filled and data is END:
            raise RunError(
                f"Cannot write {path}: torch {torch.__version__} does not save tensors one by one "
                "and in order. Earlier files are intact."
            )

    try:
        if comm.is_main_process():
            write_archive(path, map_tensors(lambda t: placeholders.get(t, t), state), after_write)
    finally:
        # If the write failed, rank 0 must still join the gathers that the other ranks wait in.
        for tensor in waiting:
            tensor.full_tensor()
    comm.wait_for_all()  # Syncing a large file to disk may outlast the hang timeout.

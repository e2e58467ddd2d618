"""Context managers that run a module and then restore its state."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from toolkit.utils import seeding, torch_compat


@contextlib.contextmanager
def evaluation_mode(module: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Put a module in eval mode and turn gradients off, for the length of a `with` block.

    On exit, each submodule returns to the mode that it had, and the global random generators return
    to their earlier state. Evaluating therefore does not change the course of training.

    Args:
        module: the module to evaluate.
        seed: if given, the global random generators are seeded with it inside the block.
    """
    modes = [(child, child.training) for child in module.modules()]
    try:
        with seeding.isolated_rng(seed), torch.no_grad():
            module.eval()
            yield
    finally:
        for child, training in modes:
            child.training = training


@contextlib.contextmanager
def scratch_buffers(module: nn.Module) -> Iterator[None]:
    """Replace the module's buffers by copies inside the block, and restore the originals after it.

    Use this around a repeated forward pass, in which BatchNorm would count the batch a second time.
    """
    tables = [torch_compat.buffer_table(child) for child in module.modules()]
    originals = [(table, dict(table)) for table in tables if table]
    for table, buffers in originals:
        table.update({k: v.clone() for k, v in buffers.items() if v is not None})
    try:
        yield
    finally:
        for table, buffers in originals:
            table.update(buffers)

"""Running a module without leaving a trace in it."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from toolkit.utils import seeding, torch_compat


@contextlib.contextmanager
def evaluation_mode(module: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Eval mode without gradients, with the global generators seeded if `seed` is given.

    Afterwards each submodule has its earlier mode again, and the generators their earlier state.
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
    """Let a repeated forward pass update copies, or BatchNorm would count each batch twice."""
    tables = [torch_compat.buffer_table(child) for child in module.modules()]
    originals = [(table, dict(table)) for table in tables if table]
    for table, buffers in originals:
        table.update({k: v.clone() for k, v in buffers.items() if v is not None})
    try:
        yield
    finally:
        for table, buffers in originals:
            table.update(buffers)

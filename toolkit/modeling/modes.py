"""Using a module in eval mode for a while."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from toolkit.utils import seeding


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

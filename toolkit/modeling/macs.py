"""Counting a model's multiply-accumulate operations (MACs)."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy
from torch.utils.flop_counter import FlopCounterMode

from toolkit.utils import seeding


def count_macs(model: nn.Module, inputs: Tensor | Sequence[Any]) -> int:
    """The MACs of `model(*inputs)` in eval mode: pass a batch of one for a figure per sample.

    Convolutions and matrix products count, those inside attention and recurrent layers too.
    Normalisation, pooling and element-wise operations do not. The model and torch's random
    state are left as they were.
    """
    arguments = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    # The copy has its own buffers and modes, but shares the weights to spare their memory.
    shared = {id(weight): weight for weight in model.parameters() if not is_lazy(weight)}
    stand_in = copy.deepcopy(model, shared).eval()
    with (
        torch.no_grad(),
        seeding.isolated_rng(),
        _unfused_kernels(),
        FlopCounterMode(display=False) as counter,
    ):
        stand_in(*arguments)
    return counter.get_total_flops() // 2


@contextmanager
def _unfused_kernels() -> Iterator[None]:
    """Turn off the fused attention and RNN kernels, which the counter takes to be free."""
    backends: Any = torch.backends
    before = backends.mha.get_fastpath_enabled(), backends.mkldnn.enabled, backends.cudnn.enabled
    backends.mha.set_fastpath_enabled(False)
    backends.mkldnn.enabled = backends.cudnn.enabled = False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        backends.mha.set_fastpath_enabled(before[0])
        backends.mkldnn.enabled, backends.cudnn.enabled = before[1:]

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
    """Count the multiply-accumulate operations (MACs) of one forward pass in eval mode.

    Convolutions and matrix products are counted, including those inside attention and recurrent
    layers. Normalisation, pooling and element-wise operations are not. The model and torch's random
    state are left unchanged.

    Args:
        model: the model, which must support `copy.deepcopy`.
        inputs: one tensor, or the sequence of the model's positional arguments. Pass a batch of one
            sample to get a figure per sample.

    Returns:
        The number of MACs for the whole batch. One MAC is two floating-point operations.
    """
    arguments = (inputs,) if isinstance(inputs, Tensor) else tuple(inputs)
    # The copy has its own buffers and modes, but shares the weights to save memory.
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
    """Turn off the fused attention and RNN kernels, whose operations torch's counter misses."""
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

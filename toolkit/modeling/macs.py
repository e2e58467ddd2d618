"""Counting a model's multiply-accumulate operations (MACs)."""

import copy
from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.backends import cudnn, mha, mkldnn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parameter import is_lazy
from torch.utils.flop_counter import FlopCounterMode

from toolkit.utils import seeding


def count_macs(model: nn.Module, inputs: Tensor | Sequence[object]) -> int:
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
    arguments = [inputs] if isinstance(inputs, Tensor) else inputs
    # The copy has its own buffers and modes, but shares the weights to save memory.
    shared = {id(weight): weight for weight in model.parameters() if not is_lazy(weight)}
    stand_in = copy.deepcopy(model, shared).eval()
    # torch's counter misses the operations of the fused attention and RNN kernels.
    with ExitStack() as undo, torch.no_grad(), seeding.isolated_rng(), sdpa_kernel(SDPBackend.MATH):
        undo.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        for backend in mkldnn, cudnn:
            undo.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False  # type: ignore[attr-defined]
        with FlopCounterMode(display=False) as counter:
            stand_in(*arguments)
    return counter.get_total_flops() // 2

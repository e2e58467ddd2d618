"""Registering the stand-in as a device of torch."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from toolkit.utils import map_tensors, torch_compat

from . import kernels
from .memory import DEVICE_TYPE, is_on_device
from .rules import ledger

# The operators of CUDA's autocast policy that ordinary models use.
_IN_HALF = (
    "conv1d",
    "conv2d",
    "conv3d",
    "linear",
    "matmul",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "einsum",
    "scaled_dot_product_attention",
)
_IN_FLOAT32 = (
    "exp",
    "log",
    "rsqrt",
    "reciprocal",
    "softplus",
    "layer_norm",
    "group_norm",
    "mse_loss",
    "l1_loss",
    "nll_loss",
    "nll_loss2d",
)

# A library's kernels are removed when it is garbage-collected, so the libraries are global.
_aten = torch.library.Library("aten", "IMPL")
_others = torch.library.Library("_", "IMPL")


class _Module(torch_compat.BackendModule):
    """`torch.standin`, with the functions of `torch.cuda` that torch and the toolkit call."""

    has_fused_optimizers = True

    def manual_seed(self, seed: int) -> None:
        kernels.generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device: object = None) -> Tensor:
        return kernels.generator.get_state()

    def set_rng_state(self, state: Tensor, device: object = None) -> None:
        kernels.generator.set_state(state)

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def synchronize(self, device: object = None) -> None:
        ledger.note_wait("synchronize")

    def device(self, device: object) -> AbstractContextManager[None]:
        return nullcontext()


def install() -> None:
    torch_compat.register_backend(DEVICE_TYPE, _Module())
    for name in torch_compat.operator_names():
        if name.startswith("aten::") and kernels.needs_kernel(name):
            _aten.impl(name.removeprefix("aten::"), partial(kernels.run, name), "PrivateUse1")
    _aten.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    _aten.impl("_thnn_fused_gru_cell", _gru_cell, "AutogradPrivateUse1")
    for key in "PrivateUse1", "AutogradPrivateUse1":
        _aten.impl("_has_compatible_shallow_copy_type", _can_share_data, key)
    _others.fallback(_run_extension, "PrivateUse1")
    _others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _IN_HALF + _IN_FLOAT32:
        _aten.impl(name, partial(_run_autocast, name), "AutocastPrivateUse1")
    # The backward pass then stays in the caller's thread, whose stack names the source line.
    torch.autograd.set_multithreading_enabled(False)


def _can_share_data(first: Tensor, second: Tensor) -> bool:
    """Allow `parameter.data = ...` across devices, so that `Module.to` keeps its parameters."""
    return all(each.layout == torch.strided and not each.is_meta for each in (first, second))


def _run_extension(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run an operator of another library, such as torchvision's `nms`, whenever it was imported."""
    return kernels.run(operator.name(), *args, **kwargs)


def _run_autocast(name: str, /, *args: object, **kwargs: object) -> Any:
    dtype = torch.get_autocast_dtype(DEVICE_TYPE) if name in _IN_HALF else torch.float32

    def cast(value: Tensor) -> Tensor:
        eligible = is_on_device(value) and value.is_floating_point()
        return value.to(dtype) if eligible and value.dtype != torch.float64 else value

    with torch_compat.below_backend_autocast():
        return getattr(torch.ops.aten, name).default(*map_tensors(cast, args), **kwargs)


# On any device but the CPU, torch's recurrent layers call these two kernels, which the CPU lacks.


def _lstm_cell(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, *biases: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    gates = from_input + from_hidden + sum(bias for bias in biases if bias is not None)
    enter, forget, candidate, leave = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if input_bias is not None and hidden_bias is not None:
        from_input = from_input + input_bias
        from_hidden = from_hidden + hidden_bias
    reset, keep, new = from_input.chunk(3, 1)
    old_reset, old_keep, old = from_hidden.chunk(3, 1)
    candidate = (new + (reset + old_reset).sigmoid() * old).tanh()
    return candidate.lerp(hidden, (keep + old_keep).sigmoid()), from_input

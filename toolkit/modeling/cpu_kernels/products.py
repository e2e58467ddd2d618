"""Float32 matrix products through oneDNN, on processors where it is faster than torch's choice.

torch sends them to Intel's MKL, which leaves AVX-512 unused on AMD's processors. Linear layers,
`addmm` and `matmul` with a matrix all end in the two operators that are replaced here.
"""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.utils import torch_compat

# With fewer multiplications or a shorter side, the call costs about as much as it saves.
_MIN_MULTIPLICATIONS = 1 << 23
_MIN_SIDE = 8
_MIN_WEIGHTS = 1 << 16
_MIN_ROWS_TO_COPY = 128


@cache
def suits_processor() -> bool:
    """Whether oneDNN multiplies faster here than torch's default library does."""
    backends = torch.backends
    description = Path("/proc/cpuinfo")
    return (
        backends.cpu.get_cpu_capability() == "AVX512"
        and backends.mkl.is_available()
        and backends.mkldnn.is_available()
        and description.exists()
        and "AuthenticAMD" in description.read_text()
    )


def can_profit(model: nn.Module) -> bool:
    """Whether this processor gains, and the model has a matrix that is large enough to gain."""
    sizes = (weight.numel() for weight in model.parameters() if weight.ndim == 2)
    return suits_processor() and any(size >= _MIN_WEIGHTS for size in sizes)


def _addmm(bias: Tensor | None, a: Tensor, b: Tensor, **factors: Any) -> Tensor | None:
    suitable = (
        a.ndim == b.ndim == 2
        and a.numel() * b.shape[1] >= _MIN_MULTIPLICATIONS
        and a.shape[1] == b.shape[0]
        and min(*a.shape, b.shape[1]) >= _MIN_SIDE
        and is_plain(a)
        and is_plain(b)
        and (bias is None or (is_plain(bias) and bias.shape == b.shape[1:] and not factors))
        and may_replace()
    )
    return Product.apply(bias, a, b) if suitable else None


def may_replace() -> bool:
    """Whether an operator that is called now would run as it is: eagerly, and without autocast."""
    return torch_compat.runs_eagerly() and not torch.is_autocast_enabled("cpu")


def is_plain(x: Tensor) -> bool:
    """Whether `x` is an ordinary float32 tensor on the CPU."""
    is_dense = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested
    return is_dense and x.is_cpu and x.dtype is torch.float32


HANDLERS: dict[str, Callable[..., Tensor | None]] = {
    "addmm": _addmm,
    "mm": partial(_addmm, None),
}
"""For `torch_compat.intercepting`, whose block should hold the backward pass too."""


class Product(torch.autograd.Function):
    """`bias + a @ b`. It counts its `calls`, so that a trial can tell whether it was used."""

    calls = 0

    @staticmethod
    def forward(ctx: Any, bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
        Product.calls += 1
        _, needs_a, needs_b = ctx.needs_input_grad
        ctx.save_for_backward(a if needs_b else None, b if needs_a else None)
        ctx.is_transposed = b.T.is_contiguous()
        if bias is None and a.T.is_contiguous() and len(b) >= _MIN_ROWS_TO_COPY:
            # This is a weight's gradient. The other operator would transpose `a` on one thread.
            of_outputs = a.T.to_mkldnn()
            inputs = b.contiguous().to_mkldnn()
            return torch.mkldnn_linear_backward_weights(of_outputs, inputs, b, False)[0]
        # oneDNN is a thousand times slower on a matrix with gaps between its rows.
        weight = b.T if ctx.is_transposed else b.contiguous().T
        return torch_compat.onednn_linear(a, weight, None if bias is None else bias.contiguous())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        needs_bias, needs_a, needs_b = ctx.needs_input_grad
        db = None
        if needs_b:  # In the layout of `b`, the gradient need not be copied into `.grad`.
            db = (dy.T @ a).T if ctx.is_transposed else a.T @ dy
        return dy.sum(0) if needs_bias else None, dy @ b.T if needs_a else None, db

"""Using the kernels in place of torch's functions, without changing the model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from toolkit.utils import torch_compat

from . import library
from .operators import (
    AmxConvolution,
    BatchNorm,
    Bfloat16Convolution,
    Bfloat16Gelu,
    Bfloat16Relu,
    Convolution,
    FirstConvolution,
    Graph,
    MaxPool,
    ReluAfterNorm,
)

_MIN_VALUES = 1 << 17  # For smaller activations, calling a kernel costs more than it saves.
_CHANNEL_GROUP = 16
_MAX_CONVOLVED_CHANNELS = 256  # The transformed filters of wider layers overflow the cache.
_MIN_TILED_SIDE = 6  # In smaller images, too much of each tile is padding.

# After one of these calls, the code may read a gradient that `ReluAfterNorm` would skip, or change
# an activation without autograd's knowledge.
_OBSERVERS = {
    Tensor.data.__get__,  # type: ignore[attr-defined]
    Tensor.grad_fn.__get__,  # type: ignore[union-attr]
    Tensor.register_hook,
    Tensor.retain_grad,
}
# These start a backward pass of an unknown kind, or may give a saved tensor another layout.
_BEYOND_THE_KERNELS = {
    Tensor.backward,
    Tensor.data.__set__,  # type: ignore[attr-defined]
    torch.autograd.backward,
    torch.autograd.grad,
}


def can_profit(model: nn.Module) -> bool:
    """Whether the model has layers that the kernels are for."""
    return any(isinstance(module, nn.Conv2d) for module in model.modules())


class CpuKernels(TorchFunctionMode):
    """A context for one forward pass, in which suitable calls to torch go to the kernels.

    Whether a call is suitable depends only on its arguments and the thread count, never on earlier
    steps or on timing, so a resumed run makes the same choices.
    """

    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling():
            if (substitute := _SUBSTITUTES.get(func)) is None:
                self.graph.observed |= func in _OBSERVERS
                self.graph.left_to_torch |= func in _BEYOND_THE_KERNELS
            elif args and not self.graph.left_to_torch and _is_plain_batch(args[0]):
                result = substitute(self.graph, *args, **kwargs)
                if result is not None:
                    return result
        return func(*args, **kwargs)


def _is_plain_batch(x: Any) -> bool:
    return (
        type(x) is Tensor
        and x.ndim == 4
        and x.is_cpu
        and x.dtype in (torch.float32, torch.bfloat16)
        and torch_compat.records_plain_autograd()
        and x.layout is torch.strided
        and not x.is_nested
        and x.is_contiguous(memory_format=torch.channels_last)
    )


def _is_large(x: Tensor) -> bool:
    # With one channel or one pixel both layouts fit, and torch chooses the result's layout.
    return x.numel() >= _MIN_VALUES and not x.is_contiguous()


def _is_float32(value: Any, *shape: int) -> bool:
    plain = type(value) in (Tensor, nn.Parameter)
    return plain and value.is_cpu and value.dtype is torch.float32 and value.shape == shape


def _is_vector_or_none(value: Any, length: int) -> bool:
    return value is None or (_is_float32(value, length) and value.is_contiguous())


def _is(setting: Any, value: int) -> bool:
    """Whether a stride, padding or the like is `value` along both axes."""
    return setting in (value, (value,), [value], (value, value), [value, value])


# Each function below takes the arguments of the torch function that it replaces. It returns None to
# leave the call to torch, which is also how wrong arguments get torch's error messages.


def _conv2d(
    graph: Graph,
    x: Tensor,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    inputs, outputs = x.shape[1], len(weight)
    suitable = (
        _is_float32(weight, outputs, inputs, 3, 3)
        and _is_vector_or_none(bias, outputs)
        and (_is(stride, 1) and _is(dilation, 1) and groups == 1)
        and (padding == "same" or _is(padding, 1))
        and outputs % _CHANNEL_GROUP == 0
    )
    operator = _convolution_for(x, outputs) if suitable else None
    return operator.apply(x, weight, bias, graph) if operator and library.load() else None


def _convolution_for(x: Tensor, outputs: int) -> Any:
    count, inputs, height, width = x.shape
    pixels, widest = count * height * width, max(inputs, outputs)
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    in_float32 = x.dtype is torch.float32 and not autocast
    if inputs in (1, 3):
        # With one channel, only the strides say that the caller wants a channels-last result.
        is_worth_it = (
            x.stride(1) == 1 and min(height, width) > 1 and pixels * outputs >= _MIN_VALUES
        )
        return FirstConvolution if in_float32 and is_worth_it and not x.requires_grad else None
    # Each thread needs enough pixels to repay the cost of rearranging the filters.
    is_worth_it = _is_large(x) and pixels >= 4 * widest * torch.get_num_threads()
    if not is_worth_it or inputs % _CHANNEL_GROUP or widest > _MAX_CONVOLVED_CHANNELS:
        return None
    in_bfloat16 = x.dtype is autocast is torch.bfloat16
    if in_bfloat16 and library.has_amx():
        return AmxConvolution if library.has_amx_kernel() else None
    if not (in_float32 or in_bfloat16) or min(height, width) < _MIN_TILED_SIDE:
        return None
    return Bfloat16Convolution if in_bfloat16 else Convolution


def _max_pool2d(
    graph: Graph,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    suitable = (
        _is_large(x)
        and (_is(kernel_size, 2) and _is(stride or 2, 2) and _is(padding, 0) and _is(dilation, 1))
        and not (ceil_mode or return_indices)
        and x.shape[1] % _CHANNEL_GROUP == 0
        and min(x.shape[2:]) >= 2
    )
    return MaxPool.apply(x, graph) if suitable and library.load() else None


def _batch_norm(
    graph: Graph,
    x: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: Any,
    eps: Any,
) -> Tensor | None:
    channels = x.shape[1]
    suitable = (
        training
        and _is_large(x)
        and eps > 0
        and all(_is_vector_or_none(v, channels) for v in (running_mean, running_var, weight, bias))
        and (running_mean is None) == (running_var is None)
    )
    if not (suitable and library.load()):
        return None
    statistics = x.new_empty(3, channels, dtype=torch.float32)
    weight = statistics.new_ones(channels) if weight is None else weight
    bias = statistics.new_zeros(channels) if bias is None else bias
    y: Tensor = BatchNorm.apply(x, weight, bias, statistics, float(eps), graph)
    if running_mean is not None:
        # Like torch's kernel, this leaves the buffers' version counters alone.
        running_mean.data.lerp_(statistics[0], momentum)
        running_var.data.lerp_(statistics[1], momentum)
    return y


def _relu(graph: Graph, y: Tensor, inplace: bool = False) -> Tensor | None:
    if not _is_large(y):
        return None
    norm: Any = y.grad_fn  # Of our nodes, only BatchNorm's has an `eps`.
    follows_norm = hasattr(norm, "eps") and getattr(norm, "graph", None) is graph
    if follows_norm and not (graph.observed or torch_compat.times_written(y)):
        return ReluAfterNorm.apply(y, *norm.saved_tensors, norm, inplace)
    suitable = y.dtype is torch.bfloat16 and not y.is_leaf
    return Bfloat16Relu.apply(y, inplace, graph) if suitable and library.load() else None


def _relu_in_place(graph: Graph, y: Tensor) -> Tensor | None:
    return _relu(graph, y, inplace=True)


def _gelu(graph: Graph, x: Tensor, approximate: str = "none") -> Tensor | None:
    suitable = x.dtype is torch.bfloat16 and _is_large(x)
    return Bfloat16Gelu.apply(x, approximate, graph) if suitable and library.load() else None


_SUBSTITUTES: dict[Any, Callable[..., Tensor | None]] = {
    functional.conv2d: _conv2d,
    functional.max_pool2d: _max_pool2d,
    torch.max_pool2d: _max_pool2d,
    functional.batch_norm: _batch_norm,
    functional.gelu: _gelu,
    functional.relu: _relu,
    torch.relu: _relu,
    Tensor.relu: _relu,
    torch.relu_: _relu_in_place,
    Tensor.relu_: _relu_in_place,
}

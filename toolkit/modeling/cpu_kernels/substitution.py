"""Using the kernels in place of torch's operators, without changing the model.

To speed up another operator, write a function like those below, and list it in `_SUBSTITUTES`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.utils import torch_compat
from toolkit.utils.torch_compat import WatchedTensor

from . import library
from .operators import (
    AmxConvolution,
    BatchNorm,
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
_MAX_CONVOLVED_CHANNELS = 512  # The transformed filters of wider layers take too much memory.
_ENOUGH_PIXELS = 768
_MIN_TILED_SIDE = 6  # In smaller images, too much of each tile is padding.


def can_profit(model: nn.Module) -> bool:
    """Whether the model has layers that the kernels are for."""
    return any(isinstance(module, nn.Conv2d) for module in model.modules())


@contextmanager
def cpu_kernels() -> Iterator[Graph]:
    """Return a context for one forward pass, in which suitable calls go to the kernels.

    Whether a call is suitable depends only on its arguments and the thread count, never on earlier
    steps or on timing, so a resumed run makes the same choices. All other calls stay torch's.
    """
    graph = Graph()
    handlers = {name: partial(_offer, each, graph) for name, each in _SUBSTITUTES.items()}
    with torch_compat.intercepting(handlers, often=True):
        yield graph
    graph.finished = True


def _offer(
    substitute: Callable[..., Tensor | None], graph: Graph, x: Tensor, *args: Any, **kwargs: Any
) -> Tensor | None:
    is_plain = (
        type(x) in (Tensor, WatchedTensor)
        and x.is_cpu
        and x.dtype in (torch.float32, torch.bfloat16)
        and x.layout is torch.strided
        and not x.is_nested
        and torch_compat.records_plain_autograd()
    )
    result = substitute(graph, x, *args, **kwargs) if is_plain else None
    graph.used |= result is not None
    return result


def _is_channels_last(x: Tensor) -> bool:
    """Whether torch would take `x` as channels-last, and so give its results that layout.

    With a side of one pixel, or with one channel, both layouts fit, and the strides decide.
    """
    if x.ndim != 4:
        return False
    _, channels, height, width = x.shape
    strides = height * width * channels, 1, width * channels, channels
    return min(height, width) > 1 and x.stride() == strides


def _is_large(x: Tensor) -> bool:
    return x.numel() >= _MIN_VALUES and _is_channels_last(x) and x.shape[1] > 1


def _is_float32(value: Any, *shape: int) -> bool:
    plain = type(value) in (Tensor, nn.Parameter)
    return plain and value.is_cpu and value.dtype is torch.float32 and value.shape == shape


def _is_vector_or_none(value: Any, length: int) -> bool:
    return value is None or (_is_float32(value, length) and value.is_contiguous())


def _is(setting: Any, value: int) -> bool:
    """Whether a stride, padding or the like is `value` along both axes."""
    return setting in (value, [value], [value, value])


# Each function below takes the arguments of the aten operator that it replaces. It returns None to
# leave the call to torch, which is also how wrong arguments get torch's error messages.


def conv2d(
    graph: Graph,
    x: Tensor,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Tensor | None:
    # Winograd's method rounds even a sum of zeros and ones. A filter that is not learned, such as
    # one that counts the valid pixels of a mask, is often expected to be exact.
    is_learned = weight.requires_grad or (x.requires_grad and isinstance(weight, nn.Parameter))
    if not (is_learned and weight.ndim == 4 and _is_channels_last(x)):
        return None
    inputs = x.shape[1]
    outputs = len(weight)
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
    pixels = count * height * width
    widest = max(inputs, outputs)
    autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    in_float32 = x.dtype is torch.float32 and not autocast
    if inputs in (1, 3):
        is_worth_it = pixels * outputs >= _MIN_VALUES
        return FirstConvolution if in_float32 and is_worth_it and not x.requires_grad else None
    # Each thread needs enough pixels to repay the cost of rearranging the filters.
    least_pixels = min(4 * widest, _ENOUGH_PIXELS) * torch.get_num_threads()
    is_worth_it = _is_large(x) and pixels >= least_pixels
    if not is_worth_it or inputs % _CHANNEL_GROUP or widest > _MAX_CONVOLVED_CHANNELS:
        return None
    in_bfloat16 = x.dtype is autocast is torch.bfloat16
    if in_bfloat16 and library.has_amx():
        return AmxConvolution if library.has_amx_kernel() else None
    if not (in_float32 or in_bfloat16) or min(height, width) < _MIN_TILED_SIDE:
        return None
    return Convolution


def _max_pool2d(
    graph: Graph,
    x: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Tensor | None:
    suitable = (
        _is_large(x)
        and (_is(kernel_size, 2) and _is(stride or 2, 2) and _is(padding, 0) and _is(dilation, 1))
        and not ceil_mode
        and x.shape[1] % _CHANNEL_GROUP == 0
    )
    return MaxPool.apply(x, graph) if suitable and library.load() else None


def _batch_norm(
    graph: Graph,
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor | None:
    if not (training and _is_large(x)):
        return None
    channels = x.shape[1]
    suitable = (
        eps > 0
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
    y.__class__ = WatchedTensor
    y.on_access = graph.observe  # type: ignore[attr-defined]
    return y


def _relu(graph: Graph, y: Tensor, inplace: bool = False) -> Tensor | None:
    if not _is_large(y):
        return None
    if type(y) is WatchedTensor and not torch_compat.times_written(y):
        norm = object.__getattribute__(y, "grad_fn")  # This does not count as an access.
        if getattr(norm, "graph", None) is graph and not graph.observed:
            if inplace:  # It will no longer be the norm's output.
                y.__class__ = Tensor  # type: ignore[assignment]
            return ReluAfterNorm.apply(y, *norm.saved_tensors, norm, inplace)
    suitable = y.dtype is torch.bfloat16 and not y.is_leaf
    return Bfloat16Relu.apply(y, inplace, graph) if suitable and library.load() else None


def _gelu(graph: Graph, x: Tensor, approximate: str = "none") -> Tensor | None:
    suitable = x.dtype is torch.bfloat16 and _is_large(x)
    return Bfloat16Gelu.apply(x, approximate, graph) if suitable and library.load() else None


_SUBSTITUTES: dict[str, Callable[..., Tensor | None]] = {
    "conv2d": conv2d,
    "conv2d.padding": conv2d,
    "max_pool2d": _max_pool2d,
    "batch_norm": _batch_norm,
    "gelu": _gelu,
    "relu": _relu,
    "relu_": partial(_relu, inplace=True),
}

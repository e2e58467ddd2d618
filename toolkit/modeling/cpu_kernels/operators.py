"""The kernels as differentiable operators on channels-last images (N, C, H, W).

The backward kernels serve one ordinary backward pass. For anything more, such as a gradient
penalty, an operator gets its gradients from torch's own backward functions instead.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from .library import call

aten = torch.ops.aten

Gradients = tuple[Tensor | None, ...]


@dataclass
class Graph:
    """What the operators of one forward pass share.

    Attributes:
        used: whether any kernel has run.
        observed: whether the model or the loss may read or change a norm's output or its gradient
            behind autograd's back. A ReLU's backward pass is then kept apart from its norm's.
        finished: whether the forward pass has ended. An earlier backward pass is the model's own.
    """

    used: bool = False
    observed: bool = False
    finished: bool = False

    def observe(self) -> None:
        self.observed = True

    def needs_torch(self, saved: Tensor) -> bool:
        """Whether the backward pass that is running may need more than the kernels give.

        The model may also have given the `saved` activation another layout, through its `data`.
        """
        is_dense = saved.is_contiguous(memory_format=torch.channels_last)
        return torch.is_grad_enabled() or not (self.finished and is_dense)


class Convolution(Function):
    """A 3×3 convolution of stride 1 and padding 1, in float32 or under bfloat16 autocast.

    In bfloat16, its operands and its output are rounded as torch rounds them, but it computes in
    float32. Without AMX, Winograd's method in float32 is faster than the direct one in bfloat16.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, graph: Graph) -> Tensor:
        rounded = weight.to(x.dtype).float()
        # As under torch's autocast, the weight may change in place before the backward pass.
        ctx.graph = graph
        ctx.weight = weight
        ctx.save_for_backward(x, rounded)
        return _convolve(x, rounded, None if bias is None else bias.to(x.dtype).float())

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, rounded = ctx.saved_tensors
        if ctx.graph.needs_torch(x):
            return _convolution_gradients_from_torch(ctx, x, ctx.weight.to(x.dtype), dy)
        return _winograd_gradients(ctx, x, rounded, _dense(dy))


class FirstConvolution(Function):
    """Like `Convolution`, for images of one or three channels that need no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, graph: Graph) -> Tensor:
        ctx.graph = graph
        ctx.save_for_backward(x, weight)
        y = _empty(x, len(x), len(weight), *x.shape[2:])
        call("first_convolve", *_sizes(x, weight), x, _filters(weight), bias, y)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        if ctx.graph.needs_torch(x):
            return _convolution_gradients_from_torch(ctx, x, weight, dy)
        dbias = x.new_zeros(torch.get_num_threads(), len(weight))
        by_thread = x.new_zeros(torch.get_num_threads(), 3, 3, x.shape[1], len(weight))
        call("first_filter_gradient", *_sizes(x, weight), x, _dense(dy), by_thread, dbias)
        dweight = torch.empty_like(weight).copy_(_summed_filters(by_thread))
        return None, dweight, dbias.sum(0) if ctx.needs_input_grad[2] else None, None


def _reversed(weight: Tensor) -> Tensor:
    """Return the filters whose convolution with the output's gradient is the input's gradient."""
    return weight.flip(2, 3).transpose(0, 1)


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = _empty(x, len(x), len(weight), *x.shape[2:])
    call("convolve", _is_bfloat16(x), *_sizes(x, weight), x, _filters(weight), bias, y)
    return y


def _winograd_gradients(ctx: Any, x: Tensor, weight: Tensor, dy: Tensor) -> Gradients:
    needs_x, needs_weight, _, _ = ctx.needs_input_grad
    if not needs_weight:
        dx = _convolve(dy, _reversed(weight), None) if needs_x else None
        return dx, None, _bias_gradient(ctx, dy), None
    dx = torch.empty_like(x) if needs_x else None
    filters = _filters(_reversed(weight))
    by_thread = weight.new_zeros(torch.get_num_threads(), *filters.shape)
    call("convolve_backward", _is_bfloat16(x), *_sizes(x, weight), x, dy, filters, dx, by_thread)
    dweight = torch.empty_like(weight).copy_(_reversed(_summed_filters(by_thread)))
    return dx, dweight, _bias_gradient(ctx, dy), None


def _sizes(x: Tensor, weight: Tensor) -> tuple[int, ...]:
    count, inputs, height, width = x.shape
    return count, height, width, inputs, len(weight)


def _filters(weight: Tensor) -> Tensor:
    """Return a weight in the kernels' layout, which is (3, 3, inputs, outputs)."""
    return weight.permute(2, 3, 1, 0).contiguous()


def _summed_filters(by_thread: Tensor) -> Tensor:
    """Add up the threads' filters, and return the sum in a weight's shape."""
    return by_thread.sum(0).permute(3, 2, 0, 1)


class AmxConvolution(Function):
    """Like `Convolution` in bfloat16, with AMX. Only the filters' gradient is not torch's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, graph: Graph) -> Tensor:
        rounded = weight.to(x.dtype, memory_format=torch.channels_last)
        # As under torch's autocast, the weight may change in place before the backward pass.
        ctx.graph = graph
        ctx.weight = weight
        ctx.save_for_backward(x, rounded)
        return functional.conv2d(x, rounded, bias, padding=1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, rounded = ctx.saved_tensors
        weight = ctx.weight
        needs_x, needs_weight, _, _ = ctx.needs_input_grad
        if ctx.graph.needs_torch(x):
            return _convolution_gradients_from_torch(ctx, x, weight.to(x.dtype), dy)
        dy = _dense(dy)
        dweight = _amx_filter_gradient(x, dy, weight) if needs_weight else None
        # torch's forward convolution is faster than its function for the input's gradient.
        dx = functional.conv2d(dy, _dense(_reversed(rounded)), padding=1) if needs_x else None
        return dx, dweight, _bias_gradient(ctx, dy), None


def _amx_filter_gradient(x: Tensor, dy: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape[:2]
    by_thread = weight.new_zeros(torch.get_num_threads(), inputs // 16, outputs // 16, 9, 16, 16)
    call("amx_filter_gradient", *_sizes(x, weight), x, dy, by_thread)
    return by_thread.sum(0).permute(1, 3, 0, 4, 2).reshape(weight.shape)


def _convolution_gradients_from_torch(ctx: Any, x: Tensor, weight: Tensor, dy: Tensor) -> Gradients:
    ones = [1, 1]
    wanted = [*ctx.needs_input_grad[:2], False]
    dx, dweight, _ = aten.convolution_backward(
        dy, x, weight, None, ones, ones, ones, False, [0, 0], 1, wanted
    )
    return dx, dweight, _bias_gradient(ctx, dy), None


def _bias_gradient(ctx: Any, dy: Tensor) -> Tensor | None:
    return dy.sum((0, 2, 3), dtype=torch.float32) if ctx.needs_input_grad[2] else None


class MaxPool(Function):
    """Max-pooling over 2×2 windows with a stride of 2."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, graph: Graph) -> Tensor:
        count, channels, height, width = x.shape
        y = _empty(x, count, channels, height // 2, width // 2)
        places = torch.empty_like(y, dtype=torch.uint8)
        call("max_pool_forward", _is_bfloat16(x), count, height, width, channels, x, y, places)
        ctx.graph = graph
        ctx.save_for_backward(x, places)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        x, places = ctx.saved_tensors
        if ctx.graph.needs_torch(x):
            _, indices = functional.max_pool2d(x.detach(), 2, return_indices=True)
            return aten.max_pool2d_with_indices_backward(dy, x, 2, 2, 0, 1, False, indices), None
        count, channels, height, width = x.shape
        dx = torch.empty_like(x)
        shape = count, height, width, channels
        call("max_pool_backward", _is_bfloat16(x), *shape, _dense(dy), places, dx)
        return dx, None


class BatchNorm(Function):
    """BatchNorm with the batch's own statistics.

    `statistics` (3, C) receives the mean, the unbiased variance and 1 / sqrt(variance + eps).
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        statistics: Tensor,
        eps: float,
        graph: Graph,
    ) -> Tensor:
        y = torch.empty_like(x)
        call("batch_norm_forward", *_norm_layout(x), eps, x, weight, bias, y, statistics)
        ctx.graph = graph
        ctx.statistics = statistics
        ctx.eps = eps
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Gradients:
        if dy is None:  # The output was used only by a ReluAfterNorm, which has done this work.
            return (None,) * 6
        x, weight, bias = ctx.saved_tensors
        if ctx.graph.needs_torch(x):
            mean, _, inverse_std = ctx.statistics
            gradients = aten.native_batch_norm_backward(
                dy, x, weight, None, None, mean, inverse_std, True, ctx.eps, [True] * 3
            )
        else:
            gradients = _norm_gradients(x, weight, bias, ctx.statistics, dy, through_relu=False)
        return *gradients, None, None, None


class ReluAfterNorm(Function):
    """The ReLU of `y`, which is the output of `BatchNorm` for `x`, `weight` and `bias`.

    The backward pass goes through both layers at once, and so gives its gradients straight to the
    norm's inputs. Any other use of `y` still sends a gradient through the norm's own node, and
    autograd adds the two.
    """

    @staticmethod
    def forward(
        ctx: Any, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, inplace: bool
    ) -> Tensor:
        result = _relu(ctx, y, inplace)
        ctx.graph = norm.graph
        ctx.statistics = norm.statistics
        ctx.save_for_backward(result, x, weight, bias)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        result, x, weight, bias = ctx.saved_tensors
        if ctx.graph.observed or ctx.graph.needs_torch(x):
            return aten.threshold_backward(dy, result, 0), None, None, None, None, None
        gradients = _norm_gradients(x, weight, bias, ctx.statistics, dy, through_relu=True)
        return None, *gradients, None, None


class Bfloat16Relu(Function):
    """ReLU in bfloat16."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inplace: bool, graph: Graph) -> Tensor:
        result = _relu(ctx, x, inplace)
        ctx.graph = graph
        ctx.save_for_backward(result)
        return result

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        (result,) = ctx.saved_tensors
        if ctx.graph.needs_torch(result):
            return aten.threshold_backward(dy, result, 0), None, None
        dx = torch.empty_like(result)
        call("gate_bfloat16", dx.numel(), result, _dense(dy), dx)
        return dx, None, None


class Bfloat16Gelu(Function):
    """GELU in bfloat16, looked up in tables of torch's own results."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, approximate: str, graph: Graph) -> Tensor:
        y = torch.empty_like(x)
        call("look_up", x.numel(), _gelu_tables(approximate)[0], x, y)
        ctx.graph = graph
        ctx.approximate = approximate
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Gradients:
        (x,) = ctx.saved_tensors
        if ctx.graph.needs_torch(x):
            return aten.gelu_backward(dy, x, approximate=ctx.approximate), None, None
        dx = torch.empty_like(x)
        call("multiply_by_table", x.numel(), _gelu_tables(ctx.approximate)[1], x, _dense(dy), dx)
        return dx, None, None


@cache
def _gelu_tables(approximate: str) -> tuple[Tensor, Tensor]:
    """Return GELU's value and its float32 slope at each bfloat16 number, indexed by its bits."""
    numbers = torch.arange(1 << 16, device="cpu").to(torch.uint16).view(torch.bfloat16)
    wide = numbers.float()
    slopes = aten.gelu_backward(torch.ones_like(wide), wide, approximate=approximate)
    return functional.gelu(numbers, approximate=approximate), slopes


def _relu(ctx: Any, x: Tensor, inplace: bool) -> Tensor:
    if inplace:
        ctx.mark_dirty(x)
    if not _is_bfloat16(x):
        return functional.relu(x, inplace)
    result = x if inplace else torch.empty_like(x)
    call("gate_bfloat16", x.numel(), x, x, result)
    return result


def _norm_gradients(
    x: Tensor, weight: Tensor, bias: Tensor, statistics: Tensor, dy: Tensor, through_relu: bool
) -> Gradients:
    gradients = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(bias)
    inputs = x, _dense(dy), weight, bias, statistics
    call("batch_norm_backward", *_norm_layout(x), through_relu, *inputs, *gradients)
    return gradients


def _norm_layout(x: Tensor) -> tuple[bool, int, int]:
    return _is_bfloat16(x), x.numel() // x.shape[1], x.shape[1]


def _is_bfloat16(images: Tensor) -> bool:
    return images.dtype is torch.bfloat16


def _dense(images: Tensor) -> Tensor:
    # Autograd can pass a tensor of zeros that has no memory, and a copy of it has.
    stored = images if images.data_ptr() else images.clone()
    return stored.contiguous(memory_format=torch.channels_last)


def _empty(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device="cpu", memory_format=torch.channels_last)

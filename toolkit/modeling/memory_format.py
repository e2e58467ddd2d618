"""Detecting convolutions that are unsafe in the channels-last memory format."""

from collections.abc import Sequence

from torch import nn

_SAFE_WIDTH = 16


def is_narrow_shortcut(inputs: int, kernel: Sequence[int], stride: Sequence[int]) -> bool:
    """Return whether a convolution is a strided 1×1 one with 2 to 15 input channels.

    On AVX-512 CPUs, torch 2.14 can corrupt the heap in the backward pass of such a layer, if its
    input is channels-last. The crash was observed with 2 to 8 channels at 64×64 pixels.
    """
    return list(kernel) == [1, 1] and max(stride) > 1 and 1 < inputs < _SAFE_WIDTH


def crashes_in_channels_last(model: nn.Module) -> bool:
    """Return whether `model`, which is not run, has an `nn.Conv2d` that `is_narrow_shortcut`."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
    return any(
        is_narrow_shortcut(each.in_channels, each.kernel_size, each.stride) for each in layers
    )

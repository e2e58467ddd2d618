"""Detecting models that are unsafe in the channels-last memory format."""

from torch import nn

_SAFE_WIDTH = 16


def crashes_in_channels_last(model: nn.Module) -> bool:
    """Check whether a model has a layer that can crash torch in the channels-last format.

    On AVX-512 CPUs, torch 2.14 can corrupt the heap in the backward pass of a strided 1×1
    convolution with few input channels, if the input is channels-last. The crash was observed with
    2 to 8 channels at 64×64 pixels.

    Args:
        model: the model to inspect. It is not run.

    Returns:
        True if the model has a strided 1×1 `nn.Conv2d` with 2 to 15 input channels, whatever the
        device.
    """
    return any(
        layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        and 1 < layer.in_channels < _SAFE_WIDTH
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    )

"""Which models must not run channels-last."""

from torch import nn

_SAFE_WIDTH = 16


def crashes_in_channels_last(model: nn.Module) -> bool:
    """Whether it has a strided 1×1 convolution of 2 to 15 input channels.

    On AVX-512 CPUs, torch 2.14's backward pass of such a layer can corrupt the heap if its input is
    channels-last. It was seen with 2 to 8 channels, at 64×64 pixels.
    """
    return any(
        layer.kernel_size == (1, 1)
        and layer.stride != (1, 1)
        and 1 < layer.in_channels < _SAFE_WIDTH
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d)
    )

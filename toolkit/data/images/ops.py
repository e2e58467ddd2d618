"""Deterministic operations on image tensors: resizing, fitting and channel conversion.

Images are (N, C, H, W) and masks are (N, H, W). Images are kept channels-last in memory, because
decoders produce that layout and the fast resize and convolution kernels need it.
"""

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from toolkit.utils import Size, UserError

from .decoding import ImageFile


def size_of(images: Tensor | ImageFile) -> Size:
    return images.size if isinstance(images, ImageFile) else (images.shape[-2], images.shape[-1])


def to_nhwc(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1)


def to_nchw(pixels: Tensor) -> Tensor:
    return pixels.permute(0, 3, 1, 2)


def channels_last(images: Tensor) -> Tensor:
    """Make images contiguous in the order N, H, W, C. They are copied only if they are not."""
    return to_nchw(to_nhwc(images).contiguous())


def in_layout(images: Tensor, last: bool) -> Tensor:
    """Make images channels-last if `last`, else contiguous, with that layout's exact strides."""
    pixels = to_nhwc(images) if last else images
    # With one channel, both layouts have the same bytes, so kernels can tell them apart only by the
    # strides. Reshaping a flat tensor gives the exact ones.
    pixels = pixels.contiguous().view(-1).view(pixels.shape)
    return to_nchw(pixels) if last else pixels


def _with_padding(images: Tensor) -> Tensor:
    """Show an RGB image whose pixels have a fourth, unused byte as four channels.

    Copying and resizing four adjacent channels is much faster than three with gaps. Other images
    are returned as they are.
    """
    n, c, h, w = images.shape
    _, channel, row, pixel = images.stride()
    if (
        (n, c, channel, pixel, images.dtype) == (1, 3, 1, 4, torch.uint8)
        and images.is_cpu
        and images.storage_offset() % 4 == images.untyped_storage().nbytes() % 4 == 0
    ):
        return images.as_strided((1, 4, h, w), (h * row, 1, row, 4))
    return images


def resize(images: Tensor, size: Size, interpolation: str = "bilinear") -> Tensor:
    """Resize images with antialiasing, or masks by their nearest pixels, keeping the dtype."""
    if size_of(images) == size:
        return images
    if images.ndim == 3:
        return resize(images[:, None].float(), size, "nearest")[:, 0].to(images.dtype)
    if interpolation == "nearest":
        return F.interpolate(images, size, mode="nearest-exact")
    # Only the CPU has a uint8 kernel for resizing.
    if images.dtype == torch.uint8 and not images.is_cpu:
        return resize(images.float(), size, interpolation).round_().clamp_(0, 255).byte()
    source = channels_last(_with_padding(images))
    resized = F.interpolate(source, size, mode=interpolation, antialias=True)
    if source.shape == images.shape:
        return resized
    # Pillow drops the padding several times faster than torch does.
    pixels = to_nhwc(resized).contiguous().numpy()
    packed = Image.frombuffer("RGBX", size[::-1], pixels, "raw", "RGBX", 0, 1).tobytes("raw", "RGB")
    return to_nchw(torch.frombuffer(bytearray(packed), dtype=torch.uint8).view(1, *size, 3))


def center_crop(images: Tensor, size: Size) -> Tensor:
    top, left = (round((have - want) / 2) for have, want in zip(size_of(images), size, strict=True))
    return images[..., top : top + size[0], left : left + size[1]]


def to_channels(images: Tensor, channels: int) -> Tensor:
    """Convert between grey and RGB, as needed."""
    have = images.shape[1]
    if have == channels:
        return images
    if have == 1:
        return images.expand(-1, channels, -1, -1)
    if (have, channels) != (3, 1):
        raise UserError(f"An image has {have} channels, but the model takes {channels}.")
    red, green, blue = images.split(1, dim=1)
    grey = 0.299 * red + 0.587 * green + 0.114 * blue
    return grey if images.is_floating_point() else grey.round_().to(images.dtype)


def to_floats(images: Tensor) -> Tensor:
    return images if images.is_floating_point() else images / 255


def stack(images: list[Tensor]) -> Tensor:
    """Join batches of one image, channels-last. If some hold floats, uint8 is scaled to 0 to 1."""
    if len({image.dtype for image in images}) > 1:
        images = list(map(to_floats, images))
    # In a worker, default_collate writes straight into shared memory.
    return to_nchw(default_collate([to_nhwc(image)[0] for image in images]))

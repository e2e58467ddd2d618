"""Deterministic operations on image tensors: resizing, fitting and channel conversion.

Images are (N, C, H, W) and masks are (N, H, W). Images are kept channels-last in memory, because
decoders produce that layout and the fast resize and convolution kernels need it.
"""

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor
from torch.utils.data import default_collate

from toolkit.utils import UserError

Size = tuple[int, int]

INTERPOLATIONS = ("bilinear", "bicubic", "nearest")


def size_of(images: Tensor) -> Size:
    return images.shape[-2], images.shape[-1]


def channels_last(images: Tensor) -> Tensor:
    """`images` contiguous in the order N, H, W, C. They are not copied if they already are."""
    return images.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


def in_layout(images: Tensor, last: bool) -> Tensor:
    """`images` channels-last if `last`, else contiguous, with that layout's exact strides."""
    images = channels_last(images) if last else images.contiguous()
    n, c, h, w = images.shape
    # With one channel, both layouts have the same bytes, so kernels can tell them apart only by the
    # strides.
    strides = (h * w * c, 1, w * c, c) if last else (c * h * w, h * w, w, 1)
    return images.as_strided((n, c, h, w), strides)


def _with_padding(images: Tensor) -> Tensor:
    """An RGB image whose pixels have a fourth, unused byte, as four channels; or else `images`.

    Copying and resizing four adjacent channels is much faster than three with gaps.
    """
    n, c, h, w = images.shape
    strides = images.stride()
    is_padded = (n, c, strides[1], strides[3]) == (1, 3, 1, 4) and images.dtype == torch.uint8
    if (
        is_padded
        and images.is_cpu
        and images.storage_offset() % 4 == images.untyped_storage().nbytes() % 4 == 0
    ):
        return images.as_strided((1, 4, h, w), (h * strides[2], *strides[1:]))
    return images


def resize(images: Tensor, size: Size, interpolation: str = "bilinear") -> Tensor:
    """Resize with antialiasing, keeping the dtype."""
    if size_of(images) == size:
        return images
    if interpolation == "nearest":
        return F.interpolate(images, size, mode="nearest-exact")
    # Only the CPU has a uint8 kernel for resizing.
    if images.dtype == torch.uint8 and not images.is_cpu:
        resized = resize(images.float(), size, interpolation)
        return resized.round_().clamp_(0, 255).to(torch.uint8)
    source = channels_last(_with_padding(images))
    resized = F.interpolate(source, size, mode=interpolation, antialias=True)
    if source.shape == images.shape:
        return resized
    # Pillow drops the padding several times faster than torch does.
    pixels = channels_last(resized).permute(0, 2, 3, 1).numpy()
    packed = Image.frombuffer("RGBX", size[::-1], pixels, "raw", "RGBX", 0, 1).tobytes("raw", "RGB")
    return (
        torch.frombuffer(bytearray(packed), dtype=torch.uint8).view(1, *size, 3).permute(0, 3, 1, 2)
    )


def resize_masks(masks: Tensor, size: Size) -> Tensor:
    if size_of(masks) == size:
        return masks
    return resize(masks[:, None].float(), size, "nearest")[:, 0].to(masks.dtype)


def cut(images: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    """Copy a box out of CPU images. NumPy copies the rows several times faster than torch."""
    box = (
        _with_padding(images)
        .permute(0, 2, 3, 1)
        .numpy()[:, top : top + height, left : left + width]
    )
    return torch.from_numpy(box.copy()).permute(0, 3, 1, 2)[:, : images.shape[1]]


def center_crop(images: Tensor, size: Size) -> Tensor:
    top, left = (round((have - want) / 2) for have, want in zip(size_of(images), size, strict=True))
    return images[..., top : top + size[0], left : left + size[1]]


def trim_strip(images: Tensor, size: Size) -> Tensor:
    """Cut the ends off a very long image, so that scaling it to cover `size` fits in memory."""
    height, width = size_of(images)
    longest = 8 * -(-max(size) // min(size)) * min(height, width)
    return center_crop(images, (min(height, longest), min(width, longest)))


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


def stack(images: list[Tensor]) -> Tensor:
    """Join batches of one image, channels-last. If some hold floats, uint8 is scaled to 0 to 1."""
    if len({image.dtype for image in images}) > 1:
        images = [image if image.is_floating_point() else image / 255 for image in images]
    # In a worker, default_collate writes straight into shared memory.
    return default_collate([image[0].permute(1, 2, 0) for image in images]).permute(0, 3, 1, 2)

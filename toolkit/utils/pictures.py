"""Making pictures of tensors: grids, captions, and PNG and GIF files.

In this module, "pixels" means a tensor (C, H, W) on any device, of uint8 or of floats from 0 to 1.
"""

import io
import math
from collections.abc import Iterable, Sequence

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from .aliases import StrPath
from .chart import font
from .file_io import atomic_write

__all__ = ["captioned_grid", "gif_bytes", "grid", "thumbnail", "to_rgb", "write_png"]

TILE = 112
LINE = 15
GAP = 8


def to_rgb(pixels: Tensor) -> Tensor:
    """Convert pixels, or a batch of them, to uint8 RGB on the CPU.

    The first three channels are used. If there are fewer than three, the first is shown in grey.

    Args:
        pixels: A tensor (C, H, W) or (N, C, H, W), of uint8 or of floats from 0 to 1.
    """
    pixels = pixels.detach().cpu()
    if pixels.dtype != torch.uint8:
        pixels = pixels.float().nan_to_num().clamp(0, 1).mul(255).round().byte()
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    return pixels[..., [0, 1, 2] if pixels.shape[-3] >= 3 else [0, 0, 0], :, :]


def to_pil(pixels: Tensor) -> Image.Image:
    picture = Image.fromarray(to_rgb(pixels).permute(1, 2, 0).numpy())
    return picture.convert("L") if len(pixels) == 1 else picture


def grid(images: Tensor | Sequence[Tensor], columns: int = 8, background: int = 0) -> Tensor:
    """Arrange images in rows, as one picture.

    Args:
        images: A batch (N, C, H, W), or a list of images (C, H, W) of any sizes. Values are uint8,
            or floats from 0 to 1.
        columns: The number of images in a row.
        background: The grey level between the images, from 0 to 255.

    Returns:
        A uint8 RGB tensor (3, H, W) on the CPU.
    """
    from torchvision.utils import make_grid

    if not isinstance(images, Tensor):
        height, width = (max(image.shape[side] for image in images) for side in (-2, -1))
        cells = torch.full((len(images), 3, height, width), background, dtype=torch.uint8)
        for cell, image in zip(cells, images, strict=True):
            cell[:, : image.shape[-2], : image.shape[-1]] = to_rgb(image)
        images = cells
    return make_grid(to_rgb(images), columns, pad_value=background)


def thumbnail(
    image: Tensor, mean: Sequence[float] | None = (0.0,), std: Sequence[float] | None = (1.0,)
) -> Image.Image:
    """Make a tile for `captioned_grid` from an image, and undo the image's normalisation.

    Args:
        image: A tensor (C, H, W). One of uint8 is shown as it is.
        mean: The mean that was subtracted from a float image, for all channels or for each. If
            `mean` or `std` is None, the values are stretched to full contrast instead.
        std: The standard deviation that a float image was divided by.

    Returns:
        An RGB picture whose longer side is 112 pixels.
    """
    pixels = image.detach().cpu()
    if pixels.is_floating_point() and mean is not None and std is not None:
        pixels = pixels * torch.tensor(std).view(-1, 1, 1) + torch.tensor(mean).view(-1, 1, 1)
    elif pixels.dtype != torch.uint8:
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).float().clamp_min(1e-12)
    picture = to_pil(pixels).convert("RGB")
    scale = TILE / max(picture.size)
    size = [max(round(side * scale), 1) for side in picture.size]
    return picture.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BICUBIC)


def captioned_grid(
    tiles: Sequence[Image.Image],
    captions: Sequence[Sequence[str]],
    columns: int = 8,
    colours: Sequence[str] | None = None,
) -> Image.Image:
    """Arrange thumbnails in rows, each with lines of text below it.

    Args:
        tiles: One or more pictures from `thumbnail`.
        captions: The lines of text for each tile. A line that is too wide is shortened.
        columns: The number of tiles in a row.
        colours: The colour of each tile's text, as a name that PIL knows. None means black.

    Returns:
        An RGB picture with a white background.

    Raises:
        ValueError: If there are no tiles, or `tiles` and `captions` differ in length.
    """
    tile_height = max(tile.height for tile in tiles)
    across, down = TILE + GAP, tile_height + LINE * max(map(len, captions)) + 2 * GAP
    size = GAP + min(len(tiles), columns) * across, GAP + math.ceil(len(tiles) / columns) * down
    sheet = Image.new("RGB", size, "white")
    for number, (tile, lines) in enumerate(zip(tiles, captions, strict=True)):
        x, y = GAP + number % columns * across, GAP + number // columns * down
        sheet.paste(tile, (x, y))
        for row, line in enumerate(lines):
            place = x, y + tile_height + 3 + row * LINE
            draw_text(
                sheet, place, fitted(line, TILE), "la", colours[number] if colours else "black"
            )
    return sheet


def write_png(path: StrPath, picture: Tensor | Image.Image) -> None:
    """Write a PNG file atomically.

    Args:
        path: The file to write. Missing folders are created.
        picture: A PIL image, or a tensor (C, H, W) of uint8 or of floats from 0 to 1.

    Raises:
        RunError: If the file cannot be written.
    """
    with atomic_write(path) as file:
        (to_pil(picture) if isinstance(picture, Tensor) else picture).save(file, "PNG")


def gif_bytes(frames: Iterable[Tensor], fps: float = 8) -> bytes:
    """Encode frames as a looping GIF.

    Args:
        frames: Tensors (C, H, W) of uint8 or of floats from 0 to 1. A frame may also be a batch (N,
            C, H, W), which is shown as a grid.
        fps: Frames per second.

    Returns:
        The contents of the GIF file.
    """
    first, *rest = (to_pil(grid(frame)) for frame in frames)
    buffer = io.BytesIO()
    first.save(buffer, "GIF", save_all=True, append_images=rest, duration=1000 / fps, loop=0)
    return buffer.getvalue()


def draw_text(
    picture: Image.Image, place: tuple[float, float], text: str, anchor: str, colour: str = "black"
) -> None:
    ImageDraw.Draw(picture).text(place, text, colour, font(), anchor)


def fitted(text: str, width: int) -> str:
    """Shorten `text` to one line that is at most `width` pixels wide."""
    text = "".join(letter if letter.isprintable() else " " for letter in text[:width])
    while font().getlength(text) > width:
        text = text[:-2] + "…"
    return text

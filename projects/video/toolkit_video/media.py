"""Writing clips, uint8 (F, C, H, W), as GIF or MP4."""

from fractions import Fraction
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from toolkit.utils import UserError, file_io, pictures, require

_SMALLEST_SIDE = 64


def tile(clips: Tensor, columns: int) -> Tensor:
    """Arrange clips (N, F, C, H, W) in a grid, as one RGB clip. Tiny frames are enlarged."""
    zoom = max(_SMALLEST_SIDE // min(clips.shape[-2:]), 1)
    clips = clips.repeat_interleave(zoom, dim=3).repeat_interleave(zoom, dim=4)
    return torch.stack([pictures.grid(frame, columns, 96) for frame in clips.unbind(1)])


def check_format(suffix: str) -> None:
    """Raise a UserError unless `write_clip` can write a file with this suffix."""
    if suffix.lower() == ".mp4":
        require("av", extra="video")
    elif suffix.lower() != ".gif":
        raise UserError(f"Clips cannot be {suffix} files. Give a folder, or a .gif or .mp4 file.")


def write_clip(path: Path, clip: Tensor, fps: float) -> None:
    """Write an RGB clip atomically, in the format that the suffix names."""
    with file_io.atomic_write(path) as file:
        if path.suffix.lower() == ".gif":
            file.write(pictures.gif_bytes(clip, fps))
            return
        av = require("av", extra="video")
        clip = F.pad(clip, (0, clip.shape[3] % 2, 0, clip.shape[2] % 2))  # 4:2:0 needs even sides
        with av.open(file, "w", format="mp4") as container:
            stream = container.add_stream(
                "h264", Fraction(fps).limit_denominator(1001), {"crf": "18"}
            )
            stream.height, stream.width = clip.shape[2:]
            for frame in clip.movedim(1, 3).contiguous():
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.numpy(), "rgb24")))
            container.mux(stream.encode())

"""What a cache of encoded clips and another program's stored latents have in common."""

import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.utils import CAVEAT, UserError

logger = logging.getLogger(f"toolkit.{__name__}")

_NAMES_SHOWN = 20


class LatentClips(Dataset[dict[str, Tensor]]):
    """The base class of datasets of encoded clips, which leaves out the clips that are too short.

    An item has `latents` (frames, C, h, w), a random run of consecutive frames that is drawn on
    each read, and the caption's states as `text` (tokens, width).

    Args:
        root: The data's folder.
        frames: The number of frames in an item.
        lengths: The number of frames of each clip, by its name.

    Attributes:
        image_size: The height and width of the frames in pixels.
        rows: The positions in `lengths` of the clips that are long enough.
    """

    image_size: tuple[int, ...]

    def __init__(self, root: Path, frames: int, lengths: dict[str, int]) -> None:
        self.root, self.frames, self._lengths = root, frames, list(lengths.values())
        self.rows = [row for row, length in enumerate(self._lengths) if length >= frames]
        if not self.rows:
            raise UserError(
                f"VIDEO.FRAMES is {frames}, but the longest clip in {root} has "
                f"{max(self._lengths, default=0)}. Lower it, or encode longer clips."
            )
        self.report_left_out("too short", [name for name in lengths if lengths[name] < frames])

    def report_left_out(self, reason: str, names: Sequence[str]) -> None:
        if names:
            shown = ", ".join(names[:_NAMES_SHOWN])
            logger.warning(
                "%s: %d left out as %s: %s", self.root, len(names), reason, shown, extra=CAVEAT
            )

    def read(self, row: int, frames: slice) -> dict[str, Tensor]:
        """Return the item that has these frames of the clip at the position `row`."""
        raise NotImplementedError

    def sample_input(self, index: int) -> Tensor:
        """Return a clip's first frames, by which it can be compared with other clips."""
        return self.read(self.rows[index], slice(self.frames))["latents"]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        row = self.rows[index]
        start = int(torch.randint(self._lengths[row] - self.frames + 1, ()))
        return self.read(row, slice(start, start + self.frames))

"""Training from stored latents and prompt embeddings, the data of makeavid-sd."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from toolkit.config import CfgNode
from toolkit.data import DATASET_REGISTRY, load_split
from toolkit.utils import UserError, digest

from .base import Base
from .codec import LatentCodec
from .latents import LatentClips
from .records import LAYOUT, Array, FileRecords, TableRecords, folder_of_files, holds_records

# Correctly scaled latents have a standard deviation near 1. Omitting Stable Diffusion's scaling
# factor, or applying it twice, changes that by a factor of 5.5.
_USUAL_DEVIATION = (0.4, 2.5)
_CLIPS_MEASURED = 32


@DATASET_REGISTRY.register(name="stored_latents")
class StoredLatents(LatentClips):
    """VAE latents and text states that another program stored.

    An item has `latents` (frames, C, h, w), a random run of consecutive frames that is drawn on
    each read, and `text` (tokens, width).

    Args:
        cfg: The run's config. `VIDEO.BASE` must be the model whose VAE made the latents.
        root: A folder with `videos/` and `prompts/`, or with a Hugging Face dataset.
        frames: The number of frames in an item. The task supplies `VIDEO.FRAMES`. Shorter clips are
            left out, with a warning.
        split: The split to read from a Hugging Face dataset that has several.
        scaled: Whether the latents are already multiplied by the VAE's scaling factor. If it is not
            given, they must not be, and latents that look scaled are refused.
        default_split: The task supplies `train` for training data. A test set must name its split.

    Attributes:
        fingerprint: A hash of each clip's name, length and last values.

    Raises:
        UserError: If `VIDEO.BASE` is not a latent model, if a record is unreadable or has the wrong
            shape, or if no clip is long enough.
    """

    def __init__(
        self,
        cfg: CfgNode,
        root: Path,
        frames: int,
        split: str | None = None,
        scaled: bool | None = None,
        default_split: str | None = None,
    ) -> None:
        base = Base.read(Path(cfg.VIDEO.BASE)) if cfg.VIDEO.BASE else None
        if base is None or base.pixels:
            raise UserError(f"{root}: set VIDEO.BASE to the model whose VAE made these latents.")
        codec = LatentCodec(base, torch.device("cpu"), Path(cfg.VIDEO.BASE))
        self.root, self._scale = root, 1.0 if scaled else codec.scale
        self._records: FileRecords | TableRecords
        if not holds_records(root):
            raise UserError(f"{root} is not a folder of stored latents. {LAYOUT}")
        if folder := folder_of_files(root):
            if split:
                raise UserError(f"{root} has no splits. Remove ARGS.split.")
            self._records = FileRecords(folder)
        else:
            self._records = TableRecords(
                root, load_split(cfg, str(root), split, default=default_split)
            )
        if not self._records.names:
            raise UserError(f"{root} holds no clips. {LAYOUT}")
        size = tuple(self._records[0][0].shape[-2:])
        lengths = self._survey((base.channels, *size), (codec.tokens, base.text_width))
        super().__init__(root, frames, lengths)
        self.image_size = tuple(side * codec.stride for side in size)
        if isinstance(self._records, FileRecords):
            self.paths = [self._records.videos[row] for row in self.rows]
        if scaled is None:
            self._refuse_scaled_latents()

    def _survey(self, frame: tuple[int, ...], text: tuple[int, int]) -> dict[str, int]:
        """Return each clip's length, checking every record now so that none fails mid-run."""
        lengths, self.fingerprint = {}, ""
        for row, name in enumerate(self._records.names):
            video, prompt = self._records[row]
            if (
                video.ndim != 4
                or video.shape[1:] != frame
                or prompt.shape not in (text, (1, *text))
            ):
                raise UserError(
                    f"{self.root}: {name} has a video of {tuple(video.shape)} and a prompt of "
                    f"{tuple(prompt.shape)}, but VIDEO.BASE and the first clip call for frames of "
                    f"{frame} and a prompt of {(1, *text)}. Use clips of one size, encoded for "
                    "this base."
                )
            if "float" not in str(video.dtype) or "float" not in str(prompt.dtype):
                raise UserError(f"{self.root}: {name} does not hold floats. {LAYOUT}")
            lengths[name] = len(video)
            endings = map(_floats, (video[-1:, -1, -1], prompt[..., -1, :]))
            self.fingerprint = digest(self.fingerprint, name, len(video), *endings)
        return lengths

    def _refuse_scaled_latents(self) -> None:
        rows = self.rows[:: -(-len(self.rows) // _CLIPS_MEASURED)]
        videos = [self._records[row][0] for row in rows]
        middles = torch.stack([_floats(video[len(video) // 2]) for video in videos])
        deviation, (lowest, highest) = float(middles.std()), _USUAL_DEVIATION
        if deviation * self._scale < lowest < deviation < highest:
            raise UserError(
                f"{self.root}: the latents have a deviation of {deviation:.2f}, as if they were "
                "stored times the VAE's scaling factor. Set ARGS.scaled to true or false."
            )

    def read(self, row: int, frames: slice) -> dict[str, Tensor]:
        video, prompt = self._records[row]
        text = _floats(prompt).reshape(prompt.shape[-2:])
        return {"latents": _floats(video[frames]) * self._scale, "text": text}


def _floats(array: Array) -> Tensor:
    """A float32 copy, which keeps no file open."""
    if isinstance(array, Tensor):
        return array.detach().to(torch.float32, copy=True)
    return torch.from_numpy(np.array(array, np.float32, order="C"))

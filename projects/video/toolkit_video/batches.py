"""One form of batch for cached clips and clips of pixels."""

import copy
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.data import DatasetLike, index_of
from toolkit.utils import UserError, seeding

from .cache import EncodedClips, LatentClips
from .codec import Codec

Items = dict[str, Any]
"""A clip, or a batch of clips: `pixels` and `caption`, or `latents` and `text`, with a `seed`."""


class SeededClips(Dataset):
    """A dataset of clips that adds a seed for each clip's noise, level, mask and caption dropout.

    The loader seeds each read of an item, so these draws do not depend on the number of processes
    or accumulation steps.

    Attributes:
        form: Whether the clips are encoded, their channels, and their height and width in pixels.
    """

    def __init__(self, source: Any, frames: int, key: str) -> None:
        index = index_of(source)
        if not index.size:
            raise UserError(f"{key} is empty or a stream. The video task needs clips by index.")
        self.source = source
        self.key = key
        self.groups = index.groups
        self.is_sequence = index.fact("is_sequence")
        self.sample_input = index.fact("sample_input", source.__getitem__)
        with seeding.isolated_rng(0):
            first = source[0]
        match first:
            case {"latents": latents} if isinstance(source, LatentClips):
                # A resumed run uses these two attributes to notice that the data has changed.
                self.paths = index.paths
                self.fingerprint = index.fact("fingerprint")
                self.form = True, latents.shape[1], *source.image_size
            case (Tensor(dtype=torch.uint8, ndim=4) as pixels, str()) if len(pixels) == frames:
                self.form = False, *pixels.shape[1:]
            case _:
                raise UserError(
                    f"{key} does not hold clips. Give an encoded cache, stored latents, or a "
                    f"dataset whose items are (uint8 tensor of {frames}×C×H×W, caption). "
                    "`moving_images` animates pictures."
                )

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> Items:
        item = self.source[index]
        if not isinstance(self.source, LatentClips):
            item = {"pixels": item[0], "caption": item[1]}
        # The seed is a string so that it is not moved to the device. Reading it back from there
        # would make the host wait.
        return item | {"seed": str(int(torch.randint(2**32, ())))}

    def for_evaluation(self) -> Self:
        """Return the clips without their augmentation, if they can. Seeds are no augmentation."""
        clips = copy.copy(self)
        clips.source = index_of(self.source).fact("for_evaluation", lambda: self.source)()
        return clips

    def check(self, codec: Codec) -> None:
        """Raise a UserError if the clips were encoded by another codec, or do not fit this one."""
        encoded, channels, *size = self.form
        codec.latent_size(size, f"the frames in {self.key}")
        if isinstance(self.source, EncodedClips):
            self.source.supply(codec)
        if not encoded and channels != codec.colors:
            raise UserError(
                f"{self.key} has frames of {channels} channels, but the model needs {codec.colors}."
            )


def parts_of(dataset: DatasetLike) -> list[SeededClips]:
    return index_of(dataset).fact("datasets", [dataset])


class Batch(NamedTuple):
    """A batch of B encoded clips, each of F frames.

    Attributes:
        latents: The frames' latents (B, C, F, h, w).
        text: The captions' states (B, tokens, width).
        seeds: Each clip's seed.
        codec: The codec that suits the clips.
        hidden: A mask (B, h, w) that is true where the hints are hidden. By default none are.
    """

    latents: Tensor
    text: Tensor
    seeds: list[int]
    codec: Codec
    hidden: Tensor = torch.tensor([[[False]]])

    def generators(self, purpose: str) -> list[torch.Generator]:
        return [seeding.generator(seed, purpose) for seed in self.seeds]

    def noise(self, purpose: str) -> Tensor:
        """Noise like `latents`, independent for each frame, and the same on any device."""
        shape = self.latents.shape[1:]
        rows = [torch.randn(shape, generator=source) for source in self.generators(purpose)]
        return torch.stack(rows).to(self.codec.device, non_blocking=True)

    def hints(self, spacing: int) -> Tensor:
        """Return the U-Net's last C + 1 inputs: the mask, and the hints, grey where masked."""
        frames = self.latents.shape[2]
        device = self.codec.device
        spacing = spacing or frames
        hints = self.latents[:, :, torch.arange(frames, device=device) // spacing * spacing]
        hidden = self.hidden.to(device, non_blocking=True)[:, None, None].expand_as(hints[:, :1])
        blank = self.codec.blank(hints.shape[-2:])[:, None]
        return torch.cat([hidden, torch.where(hidden, blank, hints)], dim=1)


def encode_batch(items: Items, codec: Codec) -> Batch:
    """Build a batch from the collated items of `SeededClips`."""
    if "pixels" in items:
        pixels = items["pixels"]
        text = codec.encode_text(items["caption"])
        latents = codec.encode(pixels.flatten(0, 1)).unflatten(0, pixels.shape[:2])
    else:
        latents = items["latents"].to(codec.device)
        text = items["text"].to(codec.device)
    return Batch(latents.transpose(1, 2), text, list(map(int, items["seed"])), codec)

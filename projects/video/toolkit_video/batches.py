"""One form of batch for cached clips and clips of pixels."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

from toolkit.data import index_of
from toolkit.utils import UserError, seeding

from .cache import EncodedClips
from .codec import Codec
from .diffusion import Condition, hint_sources
from .latents import LatentClips


class SeededClips(Dataset[dict[str, Any]]):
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
        self.source, self.key = source, key
        self.groups, self.is_sequence = index.groups, index.fact("is_sequence")
        self.sample_input = index.fact("sample_input", source.__getitem__)
        with seeding.isolated_rng(0):
            first = source[0]
        if isinstance(source, LatentClips):
            # A resumed run uses these two attributes to notice that the data has changed.
            self.paths, self.fingerprint = index.paths, index.fact("fingerprint")
            self.form = (True, first["latents"].shape[1], *source.image_size)
        elif _is_clip(first, frames):
            self.form = (False, *first[0].shape[1:])
        else:
            raise UserError(
                f"{key} does not hold clips. Give an encoded cache, stored latents, or a dataset "
                f"whose items are (uint8 tensor of {frames}×C×H×W, caption). `moving_images` "
                "animates pictures."
            )

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> dict[str, Any]:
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
        encoded, channels, height, width = self.form
        if isinstance(self.source, EncodedClips):
            self.source.supply(codec)
        if not encoded and (
            channels != codec.colors or height % codec.stride or width % codec.stride
        ):
            raise UserError(
                f"{self.key} has frames of {channels}×{height}×{width}, but the model needs "
                f"{codec.colors} channels, and sides that are multiples of {codec.stride}."
            )


def _is_clip(item: Any, frames: int) -> bool:
    match item:
        case (Tensor(dtype=torch.uint8, ndim=4) as pixels, str()):
            return len(pixels) == frames
    return False


def parts_of(dataset: Any) -> list[SeededClips]:
    return list(index_of(dataset).fact("datasets", [dataset]))


@dataclasses.dataclass(frozen=True)
class Batch:
    """A batch of B encoded clips, each of F frames.

    Attributes:
        latents: The frames' latents (B, C, F, h, w).
        text: The captions' states (B, tokens, width).
        seeds: Each clip's seed (B,), on the CPU.
        codec: The codec that suits the clips.
    """

    latents: Tensor
    text: Tensor
    seeds: Tensor
    codec: Codec

    def __getitem__(self, rows: Any) -> Self:
        """Select clips by a mask or an index tensor, which must be on the CPU."""
        return type(self)(self.latents[rows], self.text[rows], self.seeds[rows], self.codec)

    def generators(self, purpose: str) -> list[torch.Generator]:
        return [seeding.generator(seed, purpose) for seed in self.seeds.tolist()]

    def noise(self, purpose: str) -> Tensor:
        """Noise like `latents`, independent for each frame, and the same on any device."""
        shape = self.latents.shape[1:]
        rows = [torch.randn(shape, generator=source) for source in self.generators(purpose)]
        return torch.stack(rows).to(self.latents.device, non_blocking=True)

    def condition(self, spacing: int, mask: Tensor | None = None) -> Condition:
        """Return the captions and clean hint frames. `mask` (B, h, w) is true where hidden."""
        device = self.latents.device
        hints = self.latents[:, :, hint_sources(self.latents.shape[2], spacing, device)]
        if mask is None:
            mask = torch.zeros_like(hints[:, 0, 0], dtype=torch.bool)
        # The U-Net's last C + 1 input channels are the mask, and the hints, grey where masked.
        hidden = mask.to(device, non_blocking=True)[:, None, None].expand_as(hints[:, :1])
        hints = torch.where(hidden, self.codec.blank(hints.shape[-2:])[:, None], hints)
        return Condition(torch.cat([hidden.to(hints.dtype), hints], dim=1), self.text)

    @classmethod
    def from_items(cls, items: Mapping[str, Any], codec: Codec) -> Self:
        """Build a batch from the collated items of `SeededClips`."""
        seeds = torch.tensor([int(seed) for seed in items["seed"]])
        if "pixels" in items:
            pixels, text = items["pixels"], codec.encode_text(items["caption"])
            latents = codec.encode(pixels.flatten(0, 1)).unflatten(0, pixels.shape[:2])
        else:
            latents, text = items["latents"].to(codec.device), items["text"].to(codec.device)
        return cls(latents.transpose(1, 2), text, seeds, codec)
